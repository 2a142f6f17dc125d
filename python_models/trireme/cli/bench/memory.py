"""How much memory the server behind a local port takes, with all of its processes."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path


def processes_behind(port: int) -> list[int]:
    """The one that listens, and its descendants. None if it is another user's."""
    rows = [line.split() for name in ("tcp", "tcp6") for line in _read(f"net/{name}").splitlines()[1:]]
    sockets = {f"socket:[{row[9]}]" for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A"}
    found, children = [], defaultdict(list)
    for process in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError, IndexError):
            parent = int(_read(f"{process}/stat").rpartition(")")[2].split()[1])
            children[parent].append(process)
            if any(os.readlink(link) in sockets for link in Path(f"/proc/{process}/fd").iterdir()):
                found.append(parent if "trireme\0serve" in _read(f"{parent}/cmdline") else process)
    for process in found:
        found += [child for child in children[process] if child not in found]
    return found


def resident_bytes(processes: list[int]) -> int:
    """Pages that several processes map are counted once."""
    sizes = (re.findall(r"^Pss:\s+(\d+)", _read(f"{process}/smaps_rollup"), re.MULTILINE) for process in processes)
    return 1024 * sum(int(size) for own in sizes for size in own)


def _read(name: str) -> str:
    try:
        return Path("/proc", name).read_text(errors="replace")
    except OSError:
        return ""

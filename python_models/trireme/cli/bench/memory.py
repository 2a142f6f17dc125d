"""Measures the memory and the CPU time of a server on this machine, with all of its processes."""

from contextlib import suppress

import psutil


def processes_behind(port: int) -> list[int]:
    """The ids of the process that listens on this port, and of its descendants. Empty if it is another user's."""
    found: list[int] = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            sockets = process.net_connections("tcp")
            if any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in sockets):
                root = _launcher_of(process) or process
                found += [each.pid for each in (root, *root.children(recursive=True))]
    return list(dict.fromkeys(found))


def resident_bytes(processes: list[int]) -> int:
    """The sum of their proportional set sizes, in which a page that several of them map counts once."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += psutil.Process(process).memory_full_info().pss
    return total


def cpu_seconds(processes: list[int]) -> float:
    """That they have used since they started."""
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            times = psutil.Process(process).cpu_times()
            total += times.user + times.system
    return total


def _launcher_of(process: psutil.Process) -> psutil.Process | None:
    """The `trireme serve` that started this tritonserver. It runs the gateway, so it counts too."""
    with suppress(psutil.Error):
        parent = process.parent()
        if parent and "trireme serve" in " ".join(parent.cmdline()):
            return parent
    return None

"""Ends tritonserver's processes and removes their shared memory, if the process that started them dies.

This file is also the watchdog's program. It imports only the standard library, so that it starts at once.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

_DYING_SECONDS = 1  # Killed processes stay in their group for as long as no one collects their exit codes.


class Watchdog:
    """A process that waits for the end of its standard input, which comes when this process dies in any way."""

    def __init__(self, group: int, shared_memory: str) -> None:
        """`group` is the process group to kill, and `shared_memory` the prefix of its regions' names."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-S", __file__, str(group), shared_memory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # A signal to our whole group must not reach it.
        )

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()


def remove_shared_memory(prefix: str) -> None:
    """Removes the regions of models that never started. A model that has started has removed its own."""
    for region in Path("/dev/shm").glob(f"{prefix}*"):
        region.unlink(missing_ok=True)


def _watch(group: int, shared_memory: str) -> None:
    sys.stdin.buffer.read()
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
        deadline = time.monotonic() + _DYING_SECONDS
        while time.monotonic() < deadline:  # Until Triton is gone, it may yet create a region.
            os.killpg(group, 0)  # Raises once the group is empty.
            time.sleep(0.02)
    remove_shared_memory(shared_memory)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2])

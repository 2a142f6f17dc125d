"""The memory, cores, GPUs and folders that this process may use, within its container's limits.

It reads /proc and /sys itself: psutil knows nothing of control groups, and the engine does not depend on it.
A `root` parameter lets tests put a folder in place of the file system.
"""

import ctypes
import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trireme.config.errors import LoadError

PYTHON_VARIABLE = "TRIREME_PYTHON"
MORE_SHARED_MEMORY = "In Docker pass --shm-size 1g; in Kubernetes mount an emptyDir with medium Memory at /dev/shm."
MORE_MEMORY = "Give the server more, lower --max-batch-total-tokens or --max-batch-prefill-tokens, or use --quantize."


def python() -> str:
    """The interpreter for child processes. Inside Triton, sys.executable is only a guess from PATH."""
    return os.environ.get(PYTHON_VARIABLE) or sys.executable


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be used without swapping or meeting a control group's limit."""
    meminfo = _read(root / "proc/meminfo").split()
    available = int(meminfo[meminfo.index("MemAvailable:") + 1]) * 1024
    for group in _control_groups("memory", root):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
        if limit and used:
            stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            # The page cache, which holds the checkpoint just read, counts as used but is given back on demand.
            cached = sum(int(stats.get(f"total_{key}", stats.get(key, 0))) for key in ("inactive_file", "active_file"))
            available = min(available, limit[0] - used[0] + cached)
    return max(available, 0)


def memory_kills(root: Path = Path("/")) -> int | None:
    """How many processes the OOM killer has ended: in this control group if it counts them, else on the machine."""
    groups = _control_groups("memory", root)
    files = [group / name for group in groups for name in ("memory.events", "memory.oom_control")]
    for file in (*files, root / "proc/vmstat"):
        if found := re.search(r"^oom_kill (\d+)", _read(file), re.MULTILINE):
            return int(found[1])
    return None


def available_cores(root: Path = Path("/")) -> int:
    """Physical cores that this process may keep busy, given its affinity and its CPU quota."""
    topology = root / "sys/devices/system/cpu"
    cpus = os.sched_getaffinity(0)
    cores = len({_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})
    for group in _control_groups("cpu", root):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def has_gpu(root: Path = Path("/")) -> bool:
    """Whether there is a GPU that the user has not hidden, even one whose driver does not work."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and (visible_gpus() > 0 or any((root / "dev").glob("nvidia[0-9]*")))


def too_few_gpus(shards: int, gpus: int) -> LoadError:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    more = f"add to CUDA_VISIBLE_DEVICES, which is {chosen}" if chosen else "in Docker pass --gpus all"
    return LoadError(f"--num-shard is {shards}, but only {gpus} GPUs are visible. Use at most {gpus}, or {more}.")


def require_shared_memory(size: int, user: str, folder: Path = Path("/dev/shm")) -> None:
    """Raises LoadError unless so many bytes are free. `user` says what needs them."""
    free = shutil.disk_usage(folder).free if folder.is_dir() else 0
    if free < size:
        raise LoadError(
            f"{user} needs {size >> 20} MB of shared memory, and {folder} has {free >> 20} MB. {MORE_SHARED_MEMORY}"
        )


def visible_gpus() -> int:
    """Counts the GPUs in CUDA_VISIBLE_DEVICES. It asks the driver, so that the caller need not import torch."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def free_gpu_memory(gpu: int) -> int:
    """Free bytes on one of the GPUs that visible_gpus() counted, or 0 if it cannot be used."""
    driver = ctypes.CDLL("libcuda.so.1")
    context = ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu) == 0:
        driver.cuCtxSetCurrent(context)
        driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        driver.cuDevicePrimaryCtxRelease_v2(gpu)
    return free.value


def cache_folder(name: str) -> Path:
    """A folder for files that can be made again: in the user's cache, else in the temporary folder."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "trireme"
    for base in (home, Path(tempfile.gettempdir()) / f"trireme-{os.getuid()}"):
        try:
            base.mkdir(mode=0o700, parents=True, exist_ok=True)
            if base.stat().st_uid == os.getuid() and os.access(base, os.W_OK):
                (base / name).mkdir(exist_ok=True)
                return base / name
        except OSError:
            continue
    raise LoadError(f"Cannot write to {home}. Set XDG_CACHE_HOME to a folder that you own.")


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's groups, of either cgroup version, and their ancestors, whose limits bind too."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """The file's numbers, without the "max" and "-1" that stand for no limit."""
    return [int(word) for word in _read(path).split() if word.isdigit()]

"""Finds a tritonserver: the one on PATH, else the one embedded in NVIDIA's nvidia-pytriton wheel."""

import hashlib
import os
import resource
import shutil
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from trireme import host
from trireme.config.errors import LoadError

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_STACK_BYTES = 256 << 20
_OTHER_PYTHON = "Use Python 3.11 or 3.12 (`uv python install 3.12` fetches one), or put a tritonserver on PATH."


@dataclass(frozen=True)
class Command:
    arguments: list[str]
    environment: dict[str, str]


def tritonserver_command(arguments: Sequence[str]) -> Command:
    """How to run tritonserver with these arguments. Also raises this process's stack limit, for it to inherit."""
    _raise_stack_limit()
    # Triton's Python takes its packages from the environment of the first python3 on PATH.
    environment = prepend(os.environ, "PATH", [Path(sys.executable).parent])
    environment[host.PYTHON_VARIABLE] = sys.executable
    if installed := shutil.which("tritonserver"):
        return Command([installed, *arguments], environment)
    root = embedded_root() / "pytriton/tritonserver"
    _check_numpy()
    backends = [f"--backend-directory={_backend_folder(root)}"]
    if any(argument.startswith("--backend-directory") for argument in arguments):
        backends = []
    environment = prepend(environment, "LD_LIBRARY_PATH", [_libpython_folder()])
    return Command([str(root / "bin/tritonserver"), *backends, *arguments], environment)


def embedded_root() -> Path:
    """The folder that holds pytriton/ and nvidia_pytriton.libs/."""
    try:
        return Path(str(metadata.distribution("nvidia-pytriton").locate_file("")))
    except metadata.PackageNotFoundError:
        fix = _OTHER_PYTHON if sys.version_info >= (3, 13) else "Run: pip install nvidia-pytriton==0.7.0"
        raise LoadError(f"There is no tritonserver on PATH, and the embedded one is not installed. {fix}") from None


def prepend(environment: Mapping[str, str], variable: str, folders: Sequence[Path]) -> dict[str, str]:
    """A copy of the environment, with these folders first in a search path."""
    paths = [*map(str, folders), environment.get(variable, "")]
    return {**environment, variable: os.pathsep.join(filter(None, paths))}


def link_farm(kind: str, targets: Mapping[str, Path]) -> Path:
    """A folder of symbolic links, by name. It is in the cache, as exec() leaves no one to remove a temporary one."""
    folder = host.cache_folder(kind) / hashlib.sha256(repr(targets).encode()).hexdigest()[:16]
    for name, target in targets.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (folder / name).symlink_to(target)
    return folder


def _raise_stack_limit() -> None:
    """Triton parses a form-encoded body, which plain `curl -d` sends, on its stack. One of 4 MB would crash it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if soft == resource.RLIM_INFINITY or soft < _STACK_BYTES:  # With no limit, threads get the smallest stack.
        wanted = _STACK_BYTES if hard == resource.RLIM_INFINITY else min(_STACK_BYTES, hard)
        resource.setrlimit(resource.RLIMIT_STACK, (wanted, hard))


def _backend_folder(root: Path) -> Path:
    """Puts this Python's stub beside the Python backend, which looks for it there. The wheel keeps them apart."""
    stub = root / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub"
    if not stub.exists():
        raise LoadError(f"The embedded tritonserver does not support Python {_PYTHON}. {_OTHER_PYTHON}")
    files = [
        stub,
        root / "backends/python/libtriton_python.so",
        root / "backends/python/triton_python_backend_utils.py",
    ]
    return link_farm("backends", {f"python/{file.name}": file for file in files})


def _check_numpy() -> None:
    if not (version := metadata.version("numpy")).startswith("1."):
        fix = _OTHER_PYTHON if sys.version_info >= (3, 13) else "Run: pip install 'numpy<2'"
        raise LoadError(f"The embedded tritonserver misreads tensors with NumPy {version}. {fix}")


def _libpython_folder() -> Path:
    library = f"libpython{_PYTHON}.so.1.0"
    libdir = Path(sysconfig.get_config_var("LIBDIR") or "")
    for folder in (
        Path(sys.base_prefix, "lib"),
        libdir,
        libdir / (sysconfig.get_config_var("MULTIARCH") or ""),
    ):
        if (folder / library).exists():
            return folder
    raise LoadError(
        f"The embedded tritonserver needs {library}, which this Python lacks. On Debian or Ubuntu, run "
        f"`apt-get install libpython{_PYTHON}`; elsewhere use a Python built with --enable-shared, such as uv's."
    )

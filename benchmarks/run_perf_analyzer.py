"""Finds or fetches NVIDIA's perf_analyzer, and runs it with the flags that a decoupled model needs."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from trireme import host
from trireme.config.errors import LoadError
from trireme.repository.tritonserver import embedded_root, link_farm, prepend

# The perf-analyzer package needs glibc 2.38. This earlier home of the same tool runs on older systems.
WHEEL = "tritonclient==2.51.0"
LIBRARIES = {"libb64.so.0d": "libb64-*", "libcudart.so.12": "libcudart-*"}


def find() -> tuple[str, dict[str, str]]:
    if installed := shutil.which("perf_analyzer"):
        return installed, dict(os.environ)
    program = host.cache_folder("perf_analyzer") / WHEEL.replace("==", "-")
    if not program.exists():
        fetch(program)
    # The embedded server's wheel has the libraries that it needs, under other names.
    bundled = embedded_root() / "nvidia_pytriton.libs"
    libraries = link_farm("libraries", {name: next(bundled.glob(pattern)) for name, pattern in LIBRARIES.items()})
    return str(program), prepend(os.environ, "LD_LIBRARY_PATH", [libraries])


def fetch(program: Path) -> None:
    print(f"Fetching perf_analyzer from NVIDIA's {WHEEL} wheel", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=program.parent) as folder:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder, WHEEL]
        if subprocess.run(download).returncode:
            raise LoadError(f"pip could not download {WHEEL}. Check the network, or put perf_analyzer on PATH.")
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            names = [name for name in wheel.namelist() if name.endswith("/bin/perf_analyzer")]
            if not names:
                raise LoadError(f"{WHEEL} has no perf_analyzer for this platform. Put one on PATH.")
            extracted = Path(wheel.extract(names[0], folder))
        extracted.chmod(0o755)
        extracted.replace(program)


def with_defaults(arguments: list[str]) -> list[str]:
    given = {argument.partition("=")[0] for argument in arguments}
    defaults = {
        "-m": "ensemble",
        "-i": "grpc",
        "--input-data": str(Path(__file__).with_name("perf_input.json")),
        # A language model's requests are too long and too few for the default windows of time.
        "--measurement-mode": "count_windows",
        "--measurement-request-count": "32",
        "--stability-percentage": "25",
    }
    if not given & {"--request-rate-range", "--request-intervals", "--periodic-concurrency-range"}:
        defaults["--concurrency-range"] = "1:16:5"
    if given & {"--request-count", "--measurement-mode", "--measurement-interval", "-p"}:
        del defaults["--measurement-mode"], defaults["--measurement-request-count"]
    if "-s" in given:
        del defaults["--stability-percentage"]
    words = [word for flag, value in defaults.items() if flag not in given for word in (flag, value)]
    return [*words, *([] if "http" in arguments else ["--async", "--streaming"]), *arguments]


if __name__ == "__main__":
    try:
        path, environment = find()
    except LoadError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    os.execve(path, [path, *with_defaults(sys.argv[1:])], environment)

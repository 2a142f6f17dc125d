"""Runs tritonserver as a child, and turns its log into what a user needs to see."""

import ctypes
import logging
import os
import re
import signal
import subprocess
import threading
import time
from collections import deque
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from trireme.config.errors import EngineError, LoadError, TriremeError
from trireme.config.options import DRAIN_FILE, LOG_MARK, MODEL_PROCESS, model_name
from trireme.repository.address import Address
from trireme.repository.tritonserver import tritonserver_command

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_EXIT_SECONDS = 2  # For Triton itself, which would wait on every idle connection.
_BUSY = re.compile(r"^trireme_requests_(running|waiting){.*} [1-9]", re.MULTILINE)
_MODEL_PROCESS = re.compile(MODEL_PROCESS % (r"(\S+)", r"(\d+)"))
_ROUTINE = re.compile(r"I\d{4} [\d:.]+ |\+-|\| ")  # Triton's information, and its tables.
# Triton's own use of GPUs, which none of our models needs.
_NO_GPU_NOISE = re.compile(r"^(?=[WE]\d{4} |Error: ).*(cuda|nvml|dcgm|pinned.*memory|GPU metrics)", re.IGNORECASE)


class Server:
    def __init__(self, repository: Path, name: str, addresses: dict[str, Address], verbose: bool) -> None:
        """The addresses are those for http, grpc and metrics."""
        arguments = [f"--model-repository={repository}", f"--exit-timeout-secs={_EXIT_SECONDS}"]
        # Without this Triton starts a further Python for each model, only to ask it nothing.
        arguments += ["--disable-auto-complete-config"]
        # This keeps Triton from taking memory on every GPU for tensors that our models never put there.
        arguments += ["--pinned-memory-pool-byte-size=0"]
        self._shared_memory = f"trireme_{os.getpid()}_{os.urandom(4).hex()}_"
        arguments += [f"--backend-config=python,shm-region-prefix-name={self._shared_memory}"]
        for kind, address in addresses.items():
            arguments += [f"--{kind}-address={address.hostname}", f"--{kind}-port={address.port}"]
        command = tritonserver_command(arguments)
        prctl = ctypes.CDLL(None).prctl
        self._process = subprocess.Popen(
            command.arguments,
            env=command.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
            restore_signals=False,  # If we are killed, logging to our pipe must not end its shutdown.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        self._metrics = str(addresses["metrics"].reachable)
        self._drain_file = repository / model_name(name, "llm") / DRAIN_FILE
        self._models: dict[str, int] = {}  # Their processes.
        self._verbose = verbose
        self._stopping = False
        self._failure: TriremeError | None = None
        self._recent: deque[str] = deque(maxlen=15)
        self._ready = threading.Event()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def wait_until_ready(self) -> None:
        while not self._ready.wait(0.05):
            self._check()

    def watch(self) -> None:
        """Waits a moment. Raises if the server or one of its models' processes has ended, or its engine for good."""
        time.sleep(0.5)
        self._check()

    def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives live ones so long to finish before it fails them.

        Once Triton is told to stop, it runs no further step of an ensemble, and gRPC streams fall silent.
        """
        if self._process.poll() is not None:
            return
        deadline = time.monotonic() + seconds + _EXIT_SECONDS
        with suppress(OSError, HTTPException, TriremeError):
            self._drain_file.write_text(str(time.time() + seconds))
            while time.monotonic() < deadline:
                time.sleep(0.1)
                self._check()
                with closing(HTTPConnection(self._metrics, timeout=10)) as connection:
                    connection.request("GET", "/metrics")
                    if not _BUSY.search(connection.getresponse().read().decode()):
                        break
        time.sleep(0.1)  # For the last responses to get out.

    def stop(self) -> None:
        """Ends every process."""
        self._stopping = True
        try:
            if self._ready.is_set():
                self._process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_EXIT_SECONDS + 2)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._reader.join(5)  # Its pipe closes when the last of them is gone.
            for region in Path("/dev/shm").glob(f"{self._shared_memory}*"):  # Of a model that never started.
                region.unlink(missing_ok=True)

    def _check(self) -> None:
        if self._process.poll() is not None:
            self._reader.join(1)
            lines = "\n".join(self._recent)
            raise self._failure or EngineError(f"tritonserver exited with code {self._process.returncode}.\n{lines}")
        for model, process in list(self._models.items()):  # Triton would go on calling such a model ready.
            if self._ready.is_set() and not self._failure and not _alive(process):
                self._failure = EngineError(f"The Python process of Triton's model {model} died.")
        if self._failure:
            raise self._failure

    def _read(self) -> None:
        assert self._process.stdout
        for line in map(str.rstrip, self._process.stdout):
            if line.startswith(LOG_MARK):
                level, _, text = line.removeprefix(LOG_MARK).strip().partition(" ")
                if match := _MODEL_PROCESS.fullmatch(text):
                    self._models[match[1]] = int(match[2])
                elif level in ("ERROR", "CRITICAL"):
                    self._failure = self._failure or (LoadError if level == "ERROR" else EngineError)(text)
                else:
                    log.log(logging.getLevelNamesMapping().get(level, logging.INFO), "%s", text)
                continue
            noise = not line or _NO_GPU_NOISE.search(line)
            if self._verbose or not (_ROUTINE.match(line) or noise or self._failure or self._stopping):
                log.info("%s", line)
            if not noise:
                self._recent.append(line)
            if "Started Metrics Service" in line:  # The last of the three.
                self._ready.set()


def _alive(process: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    return False

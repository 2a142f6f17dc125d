"""Runs tritonserver as a child, and turns its log into what a user needs to see."""

import ctypes
import logging
import os
import re
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from trireme.errors import EngineError, LoadError, TriremeError
from trireme.options import LOG_MARK
from trireme.repository.tritonserver import tritonserver_command

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 10
_EXIT_SECONDS = 2  # For Triton itself, which would wait on every idle connection.
_BUSY = re.compile(r"^trireme_requests_(running|waiting){.*} [1-9]", re.MULTILINE)
_TRITON_LINE = re.compile(r"([IWEF])\d{4} [\d:.]+ ")
# Triton's own use of GPUs, which none of our models needs.
_NO_GPU_NOISE = re.compile(r"^(?=[WE]\d{4} |Error: ).*(cuda|nvml|dcgm|pinned.*memory|GPU metrics)", re.IGNORECASE)


@dataclass(frozen=True)
class Address:
    hostname: str
    http_port: int
    grpc_port: int
    metrics_port: int

    @property
    def ports(self) -> dict[str, int]:
        return {"http": self.http_port, "grpc": self.grpc_port, "metrics": self.metrics_port}

    def check(self) -> None:
        """Triton only binds after the model has loaded, which may take minutes."""
        if len(set(self.ports.values())) < len(self.ports):
            raise LoadError("--http-port, --grpc-port and --metrics-port must differ.")
        for name, port in self.ports.items():
            family = socket.AF_INET6 if ":" in self.hostname else socket.AF_INET
            try:
                socket.create_server((self.hostname, port), family=family).close()
            except (OSError, TypeError) as error:
                raise LoadError(
                    f"Cannot listen on {self.hostname}:{port} ({error}). Choose another --{name}-port or --hostname."
                ) from None

    def reachable(self, port: int) -> str:
        """How a client on this machine reaches it."""
        hostname = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.hostname, self.hostname)
        return f"[{hostname}]:{port}" if ":" in hostname else f"{hostname}:{port}"


class Server:
    def __init__(self, repository: Path, address: Address, verbose: bool) -> None:
        arguments = [f"--model-repository={repository}", f"--exit-timeout-secs={_EXIT_SECONDS}"]
        # Without this Triton starts a further Python for each model, only to ask it nothing.
        arguments += ["--disable-auto-complete-config"]
        # This keeps Triton from taking memory on every GPU for tensors that our models never put there.
        arguments += ["--pinned-memory-pool-byte-size=0"]
        self._shared_memory = f"trireme_{os.getpid()}_{os.urandom(4).hex()}_"
        arguments += [f"--backend-config=python,shm-region-prefix-name={self._shared_memory}"]
        for name, port in address.ports.items():
            arguments += [f"--{name}-address={address.hostname}", f"--{name}-port={port}"]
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
        self._metrics = address.reachable(address.metrics_port)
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

    def wait(self) -> None:
        """Raises when the server ends or its engine is down for good."""
        while True:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5)
            self._check()

    def stop(self) -> None:
        """Lets live requests finish for a while, unless interrupted again, then ends every process."""
        self._stopping = True
        try:
            if self._ready.is_set():
                log.info("Stopping")
                self._drain()
                self._process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_EXIT_SECONDS + 2)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._reader.join(5)  # Its pipe closes when the last of them is gone.
            for region in Path("/dev/shm").glob(f"{self._shared_memory}*"):
                region.unlink(missing_ok=True)

    def _drain(self) -> None:
        """Once Triton is told to stop, it runs no further step of an ensemble, and gRPC streams fall silent."""
        deadline = time.monotonic() + _GRACE_SECONDS
        with suppress(OSError, HTTPException):
            while time.monotonic() < deadline and not self._failure:
                with closing(HTTPConnection(self._metrics, timeout=1)) as connection:
                    connection.request("GET", "/metrics")
                    busy = _BUSY.search(connection.getresponse().read().decode())
                time.sleep(0.1)  # When it is idle, for the last responses to get out.
                if not busy:
                    return

    def _check(self) -> None:
        if self._process.poll() is not None:
            self._reader.join(1)
            lines = "\n".join(self._recent)
            raise self._failure or EngineError(f"tritonserver exited with code {self._process.returncode}.\n{lines}")
        if self._failure:
            raise self._failure

    def _read(self) -> None:
        assert self._process.stdout
        showing = True  # Whether the last line with a level was shown; lines without one continue it.
        for line in map(str.rstrip, self._process.stdout):
            if line.startswith(LOG_MARK):
                level, _, text = line.removeprefix(LOG_MARK).strip().partition(" ")
                if level in ("ERROR", "CRITICAL"):
                    self._failure = self._failure or (LoadError if level == "ERROR" else EngineError)(text)
                else:
                    log.log(logging.getLevelNamesMapping().get(level, logging.INFO), "%s", text)
                showing = True
                continue
            if match := _TRITON_LINE.match(line):
                showing = match[1] != "I"
            noise = not line or _NO_GPU_NOISE.search(line)
            if self._verbose or (showing and not (noise or self._failure or self._stopping)):
                log.info("%s", line)
            if not noise:
                self._recent.append(line)
            if "Started Metrics Service" in line:  # The last of the three.
                self._ready.set()

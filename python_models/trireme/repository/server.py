"""Runs tritonserver as a child process, watches it, and filters its log down to what a user needs."""

import ctypes
import logging
import os
import re
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import urllib3

from trireme import host
from trireme.config.errors import EngineError, LoadError, TriremeError
from trireme.config.options import DRAIN_FILE, LOG_MARK, MODEL_PROCESS, model_name
from trireme.repository.address import TritonAddresses
from trireme.repository.tritonserver import tritonserver_command
from trireme.repository.watchdog import Watchdog, remove_shared_memory

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_EXIT_SECONDS = 2  # Triton's own grace time. It would wait that long for every idle connection.
_BUSY = re.compile(r"^trireme_requests_(running|waiting){.*} [1-9]", re.MULTILINE)
_MODEL_PROCESS = re.compile(MODEL_PROCESS % (r"(\S+)", r"(\d+)"))
_ROUTINE = re.compile(r"I\d{4} [\d:.]+ |\+-|\| ")  # Triton's INFO lines and its tables.
# Triton complains when it finds no GPU for itself, though none of our models needs it to have one.
_NO_GPU_NOISE = re.compile(r"^(?=[WE]\d{4} |Error: ).*(cuda|nvml|dcgm|pinned.*memory|GPU metrics)", re.IGNORECASE)


class Server:
    """A tritonserver that serves one generated repository, whose ensemble is called `name`."""

    def __init__(
        self, repository: Path, name: str, addresses: TritonAddresses, verbose: bool, tracing: Sequence[str] = ()
    ) -> None:
        """`tracing` holds Triton's arguments for it."""
        arguments = [f"--model-repository={repository}", f"--exit-timeout-secs={_EXIT_SECONDS}", *tracing]
        # Without this Triton starts a further Python for each model, to complete configs that are complete.
        arguments += ["--disable-auto-complete-config"]
        # Our models put no tensor in pinned memory or on a GPU, where Triton would reserve a pool of each kind.
        arguments += ["--pinned-memory-pool-byte-size=0"]
        arguments += [f"--cuda-memory-pool-byte-size={gpu}:0" for gpu in range(host.visible_gpus())]
        self._shared_memory = f"trireme_{os.getpid()}_{os.urandom(4).hex()}_"
        arguments += [f"--backend-config=python,shm-region-prefix-name={self._shared_memory}"]
        for service, address in addresses.by_service():
            arguments += [f"--{service}-address={address.hostname}", f"--{service}-port={address.port}"]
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
            restore_signals=False,  # SIGPIPE stays ignored: a write to a closed connection must not end it.
            # For when we die with no watchdog. SIGTERM would start Triton's orderly shutdown, which can hang.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        self._watchdog = Watchdog(self._process.pid, self._shared_memory)
        self._metrics_url = f"http://{addresses.metrics.reachable}/metrics"
        self._drain_file = repository / model_name(name, "llm") / DRAIN_FILE
        self._models: dict[int, str] = {}  # The Python model that each process runs, by its id.
        self._verbose = verbose
        self._stopping = False
        self._failure: TriremeError | None = None
        self._recent: deque[str] = deque(maxlen=15)  # Log lines to show if it exits.
        self._ready = threading.Event()
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def wait_until_ready(self) -> None:
        while not self._ready.wait(0.05):
            self._check()

    def watch(self) -> None:
        """Waits half a second. Raises if Triton or a model's process has died, or the engine cannot be restarted."""
        time.sleep(0.5)
        self._check()

    def drain(self, seconds: float) -> None:
        """Makes the `llm` model refuse new requests, and fail those that are still live after so many seconds.

        Triton's own shutdown cannot do this: it runs no further step of an ensemble, and gRPC streams fall silent.
        """
        if self._process.poll() is not None:
            return
        deadline = time.monotonic() + seconds + _EXIT_SECONDS
        with suppress(OSError, urllib3.exceptions.HTTPError, TriremeError):
            self._drain_file.write_text(str(time.time() + seconds))
            while time.monotonic() < deadline:
                time.sleep(0.1)
                self._check()
                if not self._has_requests():
                    break
        time.sleep(0.1)  # For the last responses to get out.

    def stop(self) -> None:
        """Ends Triton, its models' processes and the engine's, and removes their shared memory."""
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
            remove_shared_memory(self._shared_memory)
            self._watchdog.dismiss()

    def _has_requests(self) -> bool:
        # An idle connection would delay Triton's exit.
        response = urllib3.request("GET", self._metrics_url, headers={"Connection": "close"}, timeout=10, retries=False)
        return bool(_BUSY.search(response.data.decode()))

    def _check(self) -> None:
        if self._process.poll() is not None:
            self._reader.join(1)
            lines = "\n".join(self._recent)
            raise self._failure or EngineError(f"tritonserver exited with code {self._process.returncode}.\n{lines}")
        for process, model in list(self._models.items()):  # Triton would go on calling such a model ready.
            if self._ready.is_set() and not self._failure and not _alive(process):
                self._failure = EngineError(f"The Python process of Triton's model {model} died.")
        if self._failure:
            raise self._failure

    def _read_log(self) -> None:
        assert self._process.stdout
        for line in map(str.rstrip, self._process.stdout):
            if line.startswith(LOG_MARK):
                self._on_model_line(line.removeprefix(LOG_MARK).strip())
                continue
            noise = not line or _NO_GPU_NOISE.search(line)
            if self._verbose or not (_ROUTINE.match(line) or noise or self._failure or self._stopping):
                log.info("%s", line)
            if not noise:
                self._recent.append(line)
            if "Started Metrics Service" in line:  # The last of its three services to start.
                self._ready.set()

    def _on_model_line(self, line: str) -> None:
        """Handles a line that one of our models logged. ERROR is a user's mistake, and CRITICAL the engine's fault."""
        level, _, text = line.partition(" ")
        if match := _MODEL_PROCESS.fullmatch(text):
            self._models[int(match[2])] = match[1]
        elif level in ("ERROR", "CRITICAL"):
            self._failure = self._failure or (LoadError if level == "ERROR" else EngineError)(text)
        else:
            log.log(logging.getLevelNamesMapping().get(level, logging.INFO), "%s", text)


def _alive(process: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(process).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    return False

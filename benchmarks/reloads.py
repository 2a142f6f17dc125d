"""Rebuilds and reloads a model again and again in a Triton that it shares with an unrelated model, under traffic.

Each build has another --max-total-tokens. Clients call the ensemble over gRPC, over HTTP, through `ensemble_unary` and
through a gateway, and every answer is compared with the undisturbed server's. It exits 1 if any request fails, a new
limit does not take effect, or a process, a socket, a temporary file or shared memory is left behind.
"""

import argparse
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import servers
import tritonclient.grpc as grpc

from trireme.cli.bench.memory import resident_bytes

TRIREME = str(Path(sys.executable).with_name("trireme"))
PROMPT, TOKENS = [5, 6, 7], 24
FIRST_LIMIT = 200
PATIENCE = 300  # Seconds.
NEIGHBOUR = "neighbour"
_PAUSE_SECONDS = 0.05  # Between a client's requests, so that loading gets some of the CPU.
_NEIGHBOUR_CONFIG = """backend: "python"
input { name: "text" data_type: TYPE_STRING dims: 1 }
output { name: "text" data_type: TYPE_STRING dims: 1 }
instance_group { kind: KIND_CPU }
"""
_NEIGHBOUR_MODEL = """import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse(request.inputs()) for request in requests]
"""


@dataclass(frozen=True)
class Footprint:
    """What tritonserver and its descendants hold."""

    processes: int
    sockets: int  # Those of Trireme's links.
    shared_memory: int  # Regions that tritonserver has mapped, and names in /dev/shm.
    temporary_files: int
    memory: int
    triton_memory: int

    def counts(self) -> tuple[int, ...]:
        return self.processes, self.sockets, self.shared_memory, self.temporary_files

    def __str__(self) -> str:
        return (
            f"{self.memory / 1e6:.0f} MB ({self.triton_memory / 1e6:.1f} in tritonserver), {self.processes} processes, "
            f"{self.sockets} link sockets, {self.shared_memory} shared regions, {self.temporary_files} temporary files"
        )


class SharedTriton:
    """A tritonserver with Trireme's models and the neighbour, and a gateway in front of it."""

    def __init__(self, stack: ExitStack, model: str, polls: bool) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._model, self._polls = model, polls
        self._repository, self._temporary = folder / "repository", folder / "temporary"
        self._prefix = f"reloads_{os.getpid()}_"
        self._temporary.mkdir()
        (self._repository / NEIGHBOUR / "1").mkdir(parents=True)
        (self._repository / NEIGHBOUR / "config.pbtxt").write_text(_NEIGHBOUR_CONFIG)
        (self._repository / NEIGHBOUR / "1/model.py").write_text(_NEIGHBOUR_MODEL)
        (self._repository / NEIGHBOUR / "1/__pycache__").touch()  # Or poll mode would reload it once.
        self.build(FIRST_LIMIT)
        ports = dict(zip(("http", "grpc", "metrics", "gateway"), servers.free_ports(4), strict=True))
        command = [TRIREME, "tritonserver", f"--model-repository={self._repository}", "--exit-timeout-secs=5"]
        command += ["--disable-auto-complete-config", "--pinned-memory-pool-byte-size=0"]
        command += [f"--backend-config=python,shm-region-prefix-name={self._prefix}"]
        for service in ("http", "grpc", "metrics"):
            command += [f"--{service}-address=127.0.0.1", f"--{service}-port={ports[service]}"]
        if polls:
            command += ["--model-control-mode=poll", "--repository-poll-secs=1"]
        else:
            command += ["--model-control-mode=explicit"]
            command += [f"--load-model={name}" for name in ("ensemble", "ensemble_unary", NEIGHBOUR)]
        environment = os.environ | {"TMPDIR": str(self._temporary)}
        triton = stack.enter_context(
            servers.running(command, ports["grpc"], lambda log: "Started Metrics Service" in log, environment)
        )
        command = [TRIREME, "gateway", "--triton", triton.address, "--port", str(ports["gateway"])]
        stack.enter_context(servers.running(command, ports["gateway"], lambda log: "Ready:" in log))
        self._process = psutil.Process(triton.process.pid)
        self._models = f"http://127.0.0.1:{ports['http']}/v2/models"
        self._gateway = f"http://127.0.0.1:{ports['gateway']}"
        self._control = stack.enter_context(grpc.InferenceServerClient(triton.address))
        # One stream for all its requests, as a client that stays connected has.
        self._streaming = stack.enter_context(grpc.InferenceServerClient(triton.address))
        self._responses: queue.Queue[Any] = queue.Queue()
        self._streaming.start_stream(lambda result, error: self._responses.put(error or result))
        stack.callback(self._streaming.stop_stream, cancel_requests=True)

    def build(self, limit: int) -> None:
        flags = [f"--model-id={self._model}", f"--output={self._repository}", f"--max-total-tokens={limit}"]
        flags += ["--max-batch-total-tokens=2048", "--disable-log-requests"]
        subprocess.run([TRIREME, "build", *flags], check=True, stdout=subprocess.DEVNULL)

    def reload(self, limit: int) -> None:
        """Returns when the new limit holds. It is higher than the last, so each step must have been replaced."""
        self.build(limit)
        if not self._polls:
            self._control.load_model("ensemble")
        wait_until(lambda: self._accepts(limit), f"the limit {limit} did not take effect")
        if self._accepts(limit + 1):
            raise SystemExit(f"A request of over {limit} tokens was accepted.")

    def unload(self) -> None:
        for model in ("ensemble", "ensemble_unary"):
            if self._polls:
                (self._repository / model).rename(self._repository.with_name(model))
            else:
                self._control.unload_model(model, unload_dependents=True)
        for model in ("tokenizer", "llm", "detokenizer") if self._polls else ():
            (self._repository / model).rename(self._repository.with_name(model))

    def footprint(self) -> Footprint:
        family = [self._process, *self._process.children(recursive=True)]
        sockets = 0
        for process in family:
            with suppress(psutil.NoSuchProcess):
                sockets += sum("trireme-llm" in str(each.laddr) for each in process.net_connections("unix"))
        regions = {each.path.split()[0] for each in self._process.memory_maps() if self._prefix in each.path}
        regions |= {str(path) for path in Path("/dev/shm").glob(f"{self._prefix}*")}
        files = len(list(self._temporary.iterdir()))
        memory = resident_bytes([process.pid for process in family])
        return Footprint(len(family), sockets, len(regions), files, memory, resident_bytes([self._process.pid]))

    def clients(self) -> dict[str, Callable[[], str]]:
        """Each makes one request and returns its text."""
        fields = {"input_ids": PROMPT, "max_tokens": TOKENS, "ignore_eos": True}
        completion = {"prompt": PROMPT, "max_tokens": TOKENS, "ignore_eos": True, "stream": True, "temperature": 0}

        def ask(model: str, route: str, body: dict[str, Any], key: str) -> str:
            return "".join(event[key] for event in post(f"{self._models}/{model}/{route}", body))

        def through_gateway() -> str:
            return "".join(event["choices"][0]["text"] for event in post(f"{self._gateway}/v1/completions", completion))

        return {
            NEIGHBOUR: lambda: ask(NEIGHBOUR, "generate", {"text": "Still here"}, "text"),
            "gRPC stream": self._over_grpc,
            "HTTP stream": lambda: ask("ensemble", "generate_stream", fields | {"stream": True}, "text_output"),
            "ensemble_unary": lambda: ask("ensemble_unary", "generate", fields, "text_output"),
            "gateway": through_gateway,
        }

    def _over_grpc(self) -> str:
        inputs = []
        for name, datatype, array in (
            ("input_ids", "INT32", np.array([PROMPT], np.int32)),
            ("max_tokens", "INT32", np.array([[TOKENS]], np.int32)),
            ("ignore_eos", "BOOL", np.array([[True]])),
            ("stream", "BOOL", np.array([[True]])),
        ):
            inputs.append(grpc.InferInput(name, array.shape, datatype).set_data_from_numpy(array))
        self._streaming.async_stream_infer("ensemble", inputs)
        text = ""
        while True:
            response = self._responses.get(timeout=PATIENCE)
            if isinstance(response, Exception):
                raise response
            text += response.as_numpy("text_output").item().decode()
            if response.as_numpy("finish_reason").item():
                return str(text)

    def _accepts(self, total: int) -> bool:
        try:
            post(f"{self._models}/ensemble/generate", {"input_ids": [5] * (total - 2), "max_tokens": 2})
        except Refused as refusal:
            if "max_total_tokens" in str(refusal) or "max_input_tokens" in str(refusal):
                return False
            raise
        return True


class Refused(Exception):
    pass


def post(url: str, body: dict[str, Any]) -> list[Any]:
    """The one JSON answer, or a stream's events."""
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=PATIENCE) as response:
            lines = [line.removeprefix(b"data: ") for line in response]
    except urllib.error.HTTPError as error:
        raise Refused(error.read().decode()) from None
    events = [json.loads(line) for line in lines if line.startswith(b"{")]
    for event in events:
        if "error" in event:
            raise Refused(event["error"])
    return events


def wait_until(condition: Callable[[], bool], failure: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"After {PATIENCE} s, {failure}.")
        time.sleep(0.1)


@contextmanager
def traffic(name: str, call: Callable[[], str], outcomes: dict[str, Counter[str]]) -> Iterator[None]:
    """Repeats the call until the block ends, and prints how the calls went."""
    expected = call()
    counts = outcomes[name] = Counter()
    stopping = threading.Event()

    def repeat() -> None:
        while not stopping.wait(_PAUSE_SECONDS):
            try:
                counts["right" if call() == expected else "WRONG"] += 1
            except Exception as error:
                counts[f"FAILED: {error!r}"] += 1

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
        print(f"{name}: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()), flush=True)


def run(triton: SharedTriton, reloads: int) -> bool:
    outcomes: dict[str, Counter[str]] = {}
    clients = triton.clients()
    with traffic(NEIGHBOUR, clients.pop(NEIGHBOUR), outcomes):
        with ExitStack() as stack:
            for name, call in clients.items():
                stack.enter_context(traffic(name, call, outcomes))
            first = triton.footprint()
            print(f"At the start: {first}", flush=True)
            for count in range(1, reloads + 1):
                triton.reload(FIRST_LIMIT + count)
                wait_until(lambda: triton.footprint().counts() == first.counts(), "the old model has left something")
                print(f"After reload {count}: {triton.footprint()}", flush=True)
        triton.unload()
        # What remains is tritonserver, and the neighbour's process with its region.
        wait_until(lambda: triton.footprint().counts() == (2, 0, 1, 0), "unloading has left something")
        print(f"Unloaded: {triton.footprint()}")
    return all(counts.keys() == {"right"} for counts in outcomes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reloads", type=int, default=20)
    parser.add_argument("--poll", action="store_true", help="Use Triton's poll mode, and not its explicit one.")
    parser.add_argument("--model-id", help="Default: a tiny random Llama, so that the server is all that takes time.")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        if not (model := arguments.model_id):
            from tiny_models import save_tokenizer, tiny_model

            tiny_model("llama").save_pretrained(model := stack.enter_context(tempfile.TemporaryDirectory()))
            save_tokenizer(Path(model))
        raise SystemExit(not run(SharedTriton(stack, model, arguments.poll), arguments.reloads))


if __name__ == "__main__":
    main()

"""A real tritonserver, started as a user would start it, and real clients of it."""

import ctypes
import json
import queue
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import tritonclient.grpc
from tritonclient.utils import np_to_triton_dtype

from trireme.config.options import ModelOptions
from trireme.preflight.setup import prepare
from trireme.repository.configs import write_repository

ROOT = Path(__file__).parents[2]
TRIREME = str(Path(sys.executable).with_name("trireme"))
DTYPES = {str: np.object_, bytes: np.object_, bool: np.bool_, int: np.int32, float: np.float32}


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def port_flags():
    return [
        f"--{kind}port={port}" for kind, port in zip(("", "http-", "grpc-", "metrics-"), free_ports(4), strict=True)
    ]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def obey_modes():
    """Takes from a child of root the right to ignore file modes."""
    for capability in (1, 2):
        ctypes.CDLL(None).prctl(24, capability)  # PR_CAPBSET_DROP


def run(*arguments, **options):
    return subprocess.run([TRIREME, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def tensors(module, fields):
    """Built from the documented shapes and types, not by the product's own client."""
    inputs = []
    for name, value in fields.items():
        values = value if isinstance(value, list) else [value]
        array = np.array([values], np.uint64 if name == "seed" else DTYPES[type(values[0])])
        inputs.append(module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


class Stream:
    """One request over a gRPC stream."""

    def __init__(self, port, fields, model="ensemble"):
        self._results = queue.Queue()
        self._client = tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{port}")
        self._client.start_stream(lambda result, error: self._results.put(error or result))
        self._client.async_stream_infer(model, tensors(tritonclient.grpc, fields))
        self.responses = []

    def next(self):
        result = self._results.get(timeout=120)
        if isinstance(result, Exception):
            self.cancel()
            raise result
        self.responses.append(result)
        return result

    def finish(self):
        while not self.finish_reason:
            self.next()
        self._client.close()
        assert self._results.empty(), "a response came after the last"
        return self

    def cancel(self):
        self._client.stop_stream(cancel_requests=True)
        self._client.close()

    def joined(self, name):
        return [value for response in self.responses for value in response.as_numpy(name)[0].tolist()]

    @property
    def finish_reason(self):
        return b"".join(self.joined("finish_reason")).decode()

    @property
    def text(self):
        return "".join(piece.decode() for piece in self.joined("text_output"))


class Server:
    """A running command, on free ports, and helpers that call it."""

    def __init__(self, command, **options):
        self.http_port, self.grpc_port, self.metrics_port, self.port = free_ports(4)
        self.url = f"http://127.0.0.1:{self.port}"
        ports = [f"--{name}-port={getattr(self, name + '_port')}" for name in ("http", "grpc", "metrics")]
        ports = [] if {"gateway", "worker"} & set(command) else ports
        ports += [f"--port={self.port}"] * bool({"serve", "gateway"} & set(command))
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        with open(self._log.name, "a") as log:
            self.process = subprocess.Popen([*map(str, command), *ports], stdout=log, stderr=log, **options)

    @classmethod
    def serve(cls, *flags, **options):
        return cls.start([TRIREME, "serve", *flags], "Ready:", **options)

    @classmethod
    def repository(cls, folder, *arguments, **options):
        addresses = [f"--{name}-address=127.0.0.1" for name in ("http", "grpc", "metrics")]
        command = [TRIREME, "tritonserver", "--model-repository", folder, *addresses, *arguments]
        return cls.start(command, "Started Metrics Service", **options)

    @classmethod
    @contextmanager
    def start(cls, command, ready, **options):
        server = cls(command, **options)
        try:
            wait_for(lambda: ready in server.log or server.process.poll() is not None, 600)
            assert server.process.poll() is None, server.log
            yield server
        finally:
            server.process.terminate()
            server.process.wait(60)
            print(server.log)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def ranks(self):
        commands = {}
        for process in self.descendants():
            with suppress(psutil.NoSuchProcess):  # Helpers come and go while it starts.
                commands[process] = process.cmdline()
        return sorted((process for process in commands if "--rank" in commands[process]), key=commands.get)

    def open(self, path, body):
        url = f"http://127.0.0.1:{self.http_port}/v2/models/{path}"
        try:
            return urllib.request.urlopen(url, json.dumps(body).encode(), timeout=120)
        except urllib.error.HTTPError as error:
            return error

    def post(self, path, body):
        with self.open(path, body) as response:
            return response.status, json.loads(response.read().removeprefix(b"data: "))

    def generate(self, **fields):
        status, body = self.post("ensemble/generate", fields)
        assert status == 200, body
        return body

    def events(self, **fields):
        with self.open("ensemble/generate_stream", fields) as response:
            return [json.loads(line.removeprefix(b"data: ")) for line in response if line.strip()]

    def stream(self, **fields):
        return Stream(self.grpc_port, fields)

    def call(self, path, body=None, **headers):
        """The gateway's status, and its JSON or else its text."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            response = urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers), timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.headers.get("content-type", "") else text

    def metric(self, name, model=""):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.metrics_port}/metrics", timeout=10) as response:
            text = response.read().decode()
        return float(re.search(rf"^trireme_{name}{{.*{model}.*}} (\S+)", text, re.MULTILINE)[1])


class SharedTriton:
    """A tritonserver that loads one checkpoint after another, in half the time of a `trireme serve` for each."""

    def __init__(self, server, repository):
        self._server = server
        self._repository = repository

    @classmethod
    @contextmanager
    def running(cls, repository):
        flags = ["--model-control-mode=explicit", "--disable-auto-complete-config", "--pinned-memory-pool-byte-size=0"]
        with Server.repository(repository, *flags) as server:
            yield cls(server, repository)

    @contextmanager
    def serve(self, model_id, **flags):
        """Yields the Server, with this model as its `ensemble`. It has no gateway and no `ensemble_unary`."""
        write_repository(prepare(ModelOptions.parse({"model_id": model_id, **flags})), self._repository)
        logged = len(self._server.log)
        with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{self._server.grpc_port}") as client:
            try:
                client.load_model("ensemble")
                yield self._server
            finally:
                print(self._server.log[logged:])
                client.unload_model("ensemble", unload_dependents=True)
                wait_for(lambda: not any(m.state in ("READY", "UNLOADING") for m in _models(client)))


def _models(client):
    return client.get_model_repository_index().models


class Faults:
    """Switches for tests/support/faults/sitecustomize.py."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {"FAULTS": str(folder), "PYTHONPATH": str(ROOT / "tests/support/faults")}

    @contextmanager
    def __call__(self, name):
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink(missing_ok=True)

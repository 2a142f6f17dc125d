"""Starts servers for the benchmark scripts, each on free loopback ports."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Running:
    address: str
    process: "subprocess.Popen[bytes]"


@dataclass(frozen=True)
class Served(Running):
    gateway: str


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def running(
    command: Sequence[str], port: int, ready: Callable[[str], bool], environment: Mapping[str, str] | None = None
) -> Iterator[Running]:
    """`ready` is given the log so far."""
    with tempfile.NamedTemporaryFile("a") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        try:
            while not ready(text := Path(log.name).read_text(errors="replace")):
                if process.poll() is not None:
                    raise SystemExit(f"{' '.join(command)} failed:\n{text}")
                time.sleep(0.02)
            yield Running(f"127.0.0.1:{port}", process)
        finally:
            process.terminate()
            process.wait()


def peer(command: Sequence[str], **environment: str) -> AbstractContextManager[Running]:
    """Runs a server that takes --host and --port, and is ready once /health answers."""
    [port] = free_ports(1)

    def ready(_: str) -> bool:
        time.sleep(0.2)
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True
        return False

    return running([*command, "--host", "127.0.0.1", "--port", str(port)], port, ready, os.environ | environment)


@contextmanager
def trireme(*flags: str, checkout: Path | None = None) -> Iterator[Served]:
    """Runs `trireme serve`, from this environment or from another checkout's. The address is the gRPC one."""
    ports = dict(zip(("port", "http-port", "grpc-port", "metrics-port"), free_ports(4), strict=True))
    program = checkout / ".venv/bin/trireme" if checkout else Path(sys.executable).with_name("trireme")
    command = [str(program), "serve", *flags]
    command += [f"--{name}={port}" for name, port in ports.items()]
    with running(command, ports["grpc-port"], lambda log: "Ready:" in log) as server:
        yield Served(server.address, server.process, f"http://127.0.0.1:{ports['port']}")

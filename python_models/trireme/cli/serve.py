"""The commands that run until they are stopped: trireme serve, gateway and worker."""

import json
import logging
import re
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from trireme import host
from trireme.cli import logs
from trireme.cli.flags import GrpcPort, JsonOutput, Name, with_model_flags
from trireme.cli.front import Front, with_front_flags
from trireme.cli.launcher import with_launcher_flags
from trireme.config.errors import LoadError
from trireme.config.options import DEFAULT_NAME, ModelOptions, model_name
from trireme.repository.address import Address, give_way, require_free

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 2


def _show_version(asked: bool) -> None:
    if asked:
        print(f"trireme {version('trireme-llm')}")
        raise typer.Exit


@with_launcher_flags
@with_front_flags
@with_model_flags
def serve(
    options: ModelOptions,
    front: Front,
    settle_launcher_flags: Callable[[], None],
    http_port: Annotated[int, typer.Option(min=1, max=65535, help="Triton's HTTP port.")] = 8000,
    grpc_port: GrpcPort = 8001,
    metrics_port: Annotated[int, typer.Option(min=1, max=65535, help="Triton's metrics port.")] = 8002,
    expose_triton: Annotated[
        bool, typer.Option("--expose-triton", help="Open Triton's ports on --hostname even with --api-key.")
    ] = False,
    name: Name = DEFAULT_NAME,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show all of Triton's log.")] = False,
    _version: Annotated[
        bool, typer.Option("--version", "-V", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Serve a model through tritonserver, with TGI's and OpenAI's routes before it."""
    settle_launcher_flags()
    from trireme.preflight.check import fetch
    from trireme.repository.configs import write_repository
    from trireme.repository.health import address_file
    from trireme.repository.server import Server
    from trireme.repository.tritonserver import tritonserver_command

    _stop_on_signals()
    hostname = "127.0.0.1" if front.guarded and not expose_triton else front.address.hostname
    ports = give_way({"http": http_port, "grpc": grpc_port, "metrics": metrics_port}, front.address.port)
    triton = {kind: Address(hostname, port) for kind, port in ports.items()}
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        # What can be refused is refused before a download.
        require_free({"--port": front.address, **{f"--{kind}-port": address for kind, address in triton.items()}})
        model_name(name, "llm")
        tritonserver_command([])
        host.require_shared_memory(16 << 20, "Triton's Python backend")
        setup = fetch(options, refresh=True)
        repository = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trireme-")))
        write_repository(setup, repository, name)
        log.info("Starting tritonserver")
        server = Server(repository, name, triton, verbose)
        stack.callback(server.stop)
        from trireme.gateway.server import Gateway  # While the model loads.

        gateway = Gateway(front.settings(str(triton["grpc"].reachable), name, str(triton["metrics"].reachable)))
        server.wait_until_ready()
        stack.callback(gateway.stop, _FLUSH_SECONDS)
        gateway.start(front.address.listen("--port"))
        with suppress(KeyboardInterrupt):
            address_file().write_text(str(front.address.reachable))
            _announce(front, triton, name)
            while True:
                server.watch()
                gateway.check()
        log.info("Stopping")
        deadline = time.monotonic() + front.grace
        server.drain(front.grace)
        gateway.stop(deadline - time.monotonic())  # Slow readers have what is left.


@with_front_flags
def gateway(
    front: Front,
    triton: Annotated[str, typer.Option(help="HOST:PORT of a running Triton's gRPC service.")] = "127.0.0.1:8001",
    triton_metrics: Annotated[str | None, typer.Option(help="HOST:PORT of its metrics, to add to /metrics.")] = None,
    name: Name = DEFAULT_NAME,
) -> None:
    """Serve TGI's and OpenAI's routes before a Triton that is already running."""
    from trireme.gateway.server import Gateway

    for flag, address in (("--triton", triton), ("--triton-metrics", triton_metrics)):
        if address is not None and not re.fullmatch(r"[^/\s]+:\d{1,5}", address):
            raise LoadError(f"{flag} cannot be {address!r}. Give HOST:PORT, such as 127.0.0.1:8001.")
    _stop_on_signals()
    server = Gateway(front.settings(triton, name, triton_metrics))
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        stack.callback(server.stop, front.grace)
        server.start(front.address.listen("--port"))
        log.info("Ready: TGI's and OpenAI's routes on http://%s, before %s at %s", front.address, name, triton)
        while True:
            time.sleep(0.5)
            server.check()


@with_model_flags
def worker(
    options: ModelOptions,
    node_rank: Annotated[int, typer.Option(min=1, envvar="NODE_RANK", help="This host's number; the head is 0.")] = 1,
    json_output: JsonOutput = False,
) -> None:
    """Run this host's shards for a `trireme serve --nnodes N` on another. Give both the same model flags."""
    logs.set_up(json_output)
    if node_rank >= options.nnodes:
        raise LoadError(f"--node-rank {node_rank} needs --nnodes {node_rank + 1} or more, as the head has it.")
    _stop_on_signals()
    with suppress(KeyboardInterrupt):
        from trireme.preflight.check import fetch
        from trireme.runtime.node import follow

        follow(fetch(options, refresh=True), node_rank)


def _stop_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it is.
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def _announce(front: Front, triton: dict[str, Address], name: str) -> None:
    ready = (
        f"Ready: TGI's and OpenAI's routes on {front.address}. Triton's HTTP on {triton['http']}, gRPC on port "
        f"{triton['grpc'].port}, metrics on port {triton['metrics'].port}."
    )
    if front.json_output:
        return log.info("%s", ready)
    body = json.dumps({"text_input": "Once upon a time", "max_tokens": 20, "stream": True})
    print(
        f"{ready} Open http://{front.address.reachable}/playground, or try:\n\n  curl -N {triton['http'].reachable}"
        f"/v2/models/{name}/generate_stream -H 'Content-Type: application/json' -d '{body}'\n",
        flush=True,
    )

"""trireme serve, build and tritonserver."""

import json
import logging
import os
import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from trireme import host
from trireme.cli.flags import GrpcPort, endpoint, with_model_flags
from trireme.options import ModelOptions

log = logging.getLogger(__name__)


@with_model_flags
def serve(
    options: ModelOptions,
    hostname: Annotated[str, typer.Option(envvar="TRIREME_HOSTNAME", help="The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[int, typer.Option(min=1, max=65535, help="Triton's HTTP port.")] = 8000,
    grpc_port: GrpcPort = 8001,
    metrics_port: Annotated[int, typer.Option(min=1, max=65535, help="Triton's metrics port.")] = 8002,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show all of Triton's log.")] = False,
) -> None:
    """Serve a model through tritonserver."""
    from trireme.engine.check import fetch
    from trireme.repository.configs import write_repository
    from trireme.repository.health import address_file
    from trireme.repository.server import Address, Server
    from trireme.repository.tritonserver import tritonserver_command

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it is.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    address = Address(hostname, http_port, grpc_port, metrics_port)
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(prefix="trireme-") as repository:
        # What can be refused is refused before a download.
        address.check()
        tritonserver_command([])
        host.require_shared_memory(16 << 20, "Triton's Python backend")
        setup = fetch(options, refresh=True)
        write_repository(setup, Path(repository))
        log.info("Starting tritonserver")
        server = Server(Path(repository), address, verbose)
        try:
            server.wait_until_ready()
            address_file().write_text(address.reachable(http_port))
            body = json.dumps({"text_input": "Once upon a time", "max_tokens": 20, "stream": True})
            print(
                f"Ready: HTTP on {endpoint(hostname, http_port)}, gRPC on port {grpc_port}, metrics on port "
                f"{metrics_port}. Try:\n\n  curl -N {address.reachable(http_port)}"
                f"/v2/models/ensemble/generate_stream -H 'Content-Type: application/json' -d '{body}'\n",
                flush=True,
            )
            server.wait()
        finally:
            server.stop()


@with_model_flags
def build(
    options: ModelOptions,
    output: Annotated[Path, typer.Option(help="The model repository's folder.")] = Path("model_repository"),
) -> None:
    """Write a model repository, for `tritonserver --model-repository`."""
    from trireme.engine.setup import prepare
    from trireme.repository.configs import write_repository

    write_repository(prepare(options, refresh=True), output)
    print(f"Wrote {output}. Serve it with: trireme tritonserver --model-repository {output}")


def tritonserver(context: typer.Context) -> None:
    """Run the tritonserver on PATH, else the embedded one, with these arguments."""
    from trireme.repository.tritonserver import tritonserver_command

    command = tritonserver_command(context.args)
    os.execve(command.arguments[0], command.arguments, command.environment)

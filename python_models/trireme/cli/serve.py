"""The commands that run until they are stopped: trireme serve, gateway and worker."""

import json
import logging
import re
import time
from contextlib import ExitStack, suppress
from typing import Annotated

import typer

from trireme.cli import logs
from trireme.cli.flags import GrpcPort, JsonOutput, Name, with_model_flags
from trireme.cli.gateway_flags import GatewayFlags, with_gateway_flags
from trireme.cli.launcher import LauncherFlags, with_launcher_flags
from trireme.cli.servers import FLUSH_SECONDS, make_gateway, start_servers, stop_on_signals
from trireme.cli.version import Version
from trireme.config.errors import LoadError
from trireme.config.options import DEFAULT_NAME, ModelOptions, model_name
from trireme.gateway.settings import RequestLog
from trireme.repository.address import Address, TritonAddresses, give_way, require_free

log = logging.getLogger(__name__)


@with_launcher_flags
@with_gateway_flags
@with_model_flags
def serve(
    options: ModelOptions,
    flags: GatewayFlags,
    launcher: LauncherFlags,
    http_port: Annotated[int, typer.Option(min=1, max=65535, help="Triton's HTTP port.")] = 8000,
    grpc_port: GrpcPort = 8001,
    metrics_port: Annotated[int, typer.Option(min=1, max=65535, help="Triton's metrics port.")] = 8002,
    expose_triton: Annotated[
        bool, typer.Option("--expose-triton", help="Open Triton's ports on --hostname even with --api-key.")
    ] = False,
    name: Name = DEFAULT_NAME,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show all of Triton's log.")] = False,
    _version: Version = False,
) -> None:
    """Serve a model through tritonserver, with TGI's and OpenAI's routes in front of it."""
    launcher.apply()
    from trireme.repository.health import address_file

    stop_on_signals()
    # Triton's own ports cannot check a key, so with --api-key they stay on loopback.
    hostname = "127.0.0.1" if flags.api_key and not expose_triton else flags.hostname
    ports = give_way({"http": http_port, "grpc": grpc_port, "metrics": metrics_port}, flags.port)
    triton = TritonAddresses(**{service: Address(hostname, port) for service, port in ports.items()})
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        # These raise for a mistake, before the download that may take minutes.
        request_log = RequestLog(not options.disable_log_requests, options.max_log_len or 0)
        settings = flags.settings(str(triton.grpc.reachable), [name], str(triton.metrics.reachable), request_log)
        require_free(flags.address, triton)
        model_name(name, "llm")
        server, gateway = start_servers(stack, options, name, triton, flags, settings, verbose)
        with suppress(KeyboardInterrupt):  # The first signal drains the server, and a second one ends it at once.
            address_file().write_text(str(flags.address.reachable))
            _announce(flags, triton, name)
            while True:
                server.watch()
                gateway.check()
        log.info("Stopping")
        deadline = time.monotonic() + flags.graceful_termination_timeout
        server.drain(flags.graceful_termination_timeout)
        # Clients that read slowly get the rest of the time.
        gateway.stop(max(deadline - time.monotonic(), FLUSH_SECONDS))


@with_gateway_flags
def gateway(
    flags: GatewayFlags,
    triton: Annotated[str, typer.Option(help="HOST:PORT of a running Triton's gRPC service.")] = "127.0.0.1:8001",
    triton_metrics: Annotated[str | None, typer.Option(help="HOST:PORT of its metrics, to add to /metrics.")] = None,
    name: Annotated[
        list[str] | None,
        typer.Option(help="An ensemble to serve; may be repeated, and the first is the default. Default: all of them."),
    ] = None,
    disable_log_requests: Annotated[
        bool, typer.Option("--disable-log-requests", envvar="DISABLE_LOG_REQUESTS", help="Log no line for a request.")
    ] = False,
    max_log_len: Annotated[
        int, typer.Option(envvar="MAX_LOG_LEN", min=0, help="Characters of each prompt to put in that line.")
    ] = 0,
) -> None:
    """Serve TGI's and OpenAI's routes in front of a Triton that is already running."""
    names = name or []
    for flag, address in (("--triton", triton), ("--triton-metrics", triton_metrics)):
        if address is not None and not re.fullmatch(r"[^/\s]+:\d{1,5}", address):
            raise LoadError(f"{flag} cannot be {address!r}. Give HOST:PORT, such as 127.0.0.1:8001.")
    stop_on_signals()
    request_log = RequestLog(not disable_log_requests, max_log_len)
    server = make_gateway(flags, flags.settings(triton, names, triton_metrics, request_log))
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        stack.callback(server.stop, flags.graceful_termination_timeout)
        server.start(flags.address)
        served = ", ".join(names) or "the ensembles"
        log.info("Ready: TGI's and OpenAI's routes on http://%s, before %s at %s", flags.address, served, triton)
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
    stop_on_signals()
    with suppress(KeyboardInterrupt):
        from trireme.preflight.check import fetch
        from trireme.runtime.node import follow

        follow(fetch(options, refresh=True), node_rank)


def _announce(flags: GatewayFlags, triton: TritonAddresses, name: str) -> None:
    """Says where the server listens, with a request to paste."""
    ready = (
        f"Ready: TGI's and OpenAI's routes on {flags.address}. Triton's HTTP on {triton.http}, gRPC on port "
        f"{triton.grpc.port}, metrics on port {triton.metrics.port}."
    )
    if flags.json_output:
        log.info("%s", ready)
        return
    body = json.dumps({"text_input": "Once upon a time", "max_tokens": 20, "stream": True})
    print(
        f"{ready} Open http://{flags.address.reachable}/playground, or try:\n\n  curl -N {triton.http.reachable}"
        f"/v2/models/{name}/generate_stream -H 'Content-Type: application/json' -d '{body}'\n",
        flush=True,
    )

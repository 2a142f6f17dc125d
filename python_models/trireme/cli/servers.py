"""Starts tritonserver and the gateway, for the commands that run them."""

import logging
import signal
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trireme import host
from trireme.cli import logs
from trireme.cli.gateway_flags import GatewayFlags
from trireme.config.options import ModelOptions
from trireme.gateway.settings import Settings
from trireme.repository.address import TritonAddresses

if TYPE_CHECKING:
    from trireme.gateway.processes import GatewayProcesses
    from trireme.gateway.server import Gateway
    from trireme.repository.server import Server

log = logging.getLogger(__name__)

FLUSH_SECONDS = 2  # For the gateway to send its last errors, when Triton has failed.


def start_servers(
    stack: ExitStack,
    options: ModelOptions,
    name: str,
    triton: TritonAddresses,
    flags: GatewayFlags,
    settings: Settings,
    verbose: bool,
) -> "tuple[Server, Gateway | GatewayProcesses]":
    """Returns once the model has loaded and both accept requests. They stop when `stack` closes."""
    from trireme.preflight.check import fetch
    from trireme.repository.configs import write_repository
    from trireme.repository.server import Server
    from trireme.repository.tritonserver import tritonserver_command

    # These two raise for a mistake, before the download that may take minutes.
    tritonserver_command([])
    host.require_shared_memory(16 << 20, "Triton's Python backend")

    setup = fetch(options, refresh=True)
    repository = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trireme-")))
    write_repository(setup, repository, name)
    log.info("Starting tritonserver")
    server = Server(repository, name, triton, verbose, _triton_tracing(settings, stack))
    stack.callback(server.stop)
    gateway = make_gateway(flags, settings)  # A slow import, done while the model loads.
    server.wait_until_ready()
    stack.callback(gateway.stop, FLUSH_SECONDS)
    gateway.start(flags.address)
    return server, gateway


def _triton_tracing(settings: Settings, stack: ExitStack) -> list[str]:
    if not settings.otlp:
        return []
    from trireme.gateway.observe.triton_spans import forwarding  # A slow import.

    return stack.enter_context(forwarding(settings.otlp))


def make_gateway(flags: GatewayFlags, settings: Settings) -> "Gateway | GatewayProcesses":
    if flags.api_server_count > 1:
        from trireme.gateway.processes import GatewayProcesses

        return GatewayProcesses(settings, flags.api_server_count, partial(logs.set_up, flags.json_output))
    from trireme.gateway.server import Gateway

    return Gateway(settings)


def stop_on_signals() -> None:
    """Makes each signal that asks for a stop raise KeyboardInterrupt."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it, and that must stay so.
        signal.signal(signal.SIGHUP, signal.default_int_handler)

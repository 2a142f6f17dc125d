"""A tritonserver and a gateway for one batch, on free ports of the loopback address."""

import socket
import sys
from contextlib import ExitStack

from trireme.cli.gateway_flags import GatewayFlags
from trireme.cli.servers import start_servers
from trireme.config.options import DEFAULT_NAME, ModelOptions
from trireme.gateway.settings import RequestLog
from trireme.repository.address import Address, TritonAddresses

_LOOPBACK = "127.0.0.1"


class PrivateServer:
    def __init__(self, stack: ExitStack, options: ModelOptions, verbose: bool, media_domains: list[str] | None) -> None:
        """Returns once it is ready. It stops when `stack` closes."""
        triton = TritonAddresses(http=_reserve(stack), grpc=_reserve(stack), metrics=_reserve(stack))
        # The gateway's limits protect a server's clients from each other, and this server has one.
        flags = GatewayFlags(
            hostname=_LOOPBACK,
            port=_reserve(stack).port,
            payload_limit=sys.maxsize,
            allowed_media_domains=media_domains,
            max_best_of=sys.maxsize,
            max_client_batch_size=sys.maxsize,
        )
        settings = flags.settings(str(triton.grpc), [DEFAULT_NAME], None, RequestLog(is_on=False, prompt_length=0))
        self._triton, self._gateway = start_servers(stack, options, DEFAULT_NAME, triton, flags, settings, verbose)
        self.url = f"http://{flags.address}"

    def check(self) -> None:
        """Waits half a second, and raises if a part of it has died."""
        self._triton.watch()
        self._gateway.check()


def _reserve(stack: ExitStack) -> Address:
    """A free port. While the model loads the kernel gives it to no one else, but a server may still ask for it."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((_LOOPBACK, 0))
    return Address(_LOOPBACK, holder.getsockname()[1])

"""Runs the gateway as several child processes, for --api-server-count.

Each listens on a socket of its own with SO_REUSEPORT, so that the kernel spreads connections evenly. They share only
their metrics, through prometheus_client's files. Every limit on requests is `llm`'s, and so holds for all together.
"""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from trireme.config.errors import EngineError
from trireme.gateway.settings import Settings
from trireme.repository.address import Address
from trireme.runtime.messages import Channel, Disconnected

# prometheus_client reads this as it is imported. Set, it keeps each process's metrics in a file of that folder.
_METRICS_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


@dataclass(frozen=True)
class Launch:
    """The first message to a child. The second is the seconds that it has to stop in."""

    settings: Settings
    listener: int  # A file descriptor.
    set_up_logging: Callable[[], None]


@dataclass(frozen=True)
class _Child:
    process: "subprocess.Popen[bytes]"
    channel: Channel[None]  # It sends one message, once it accepts connections.


class GatewayProcesses:
    """Has the methods of Gateway. A child ends by itself when this process is gone."""

    def __init__(self, settings: Settings, count: int, set_up_logging: Callable[[], None]) -> None:
        self._settings = replace(settings, shares_metrics=True)
        self._count = count
        self._set_up_logging = set_up_logging
        self._children: list[_Child] = []
        self._metrics_folder: tempfile.TemporaryDirectory[str] | None = None

    def start(self, address: Address) -> None:
        """Returns once all accept connections."""
        address.listen("--port").close()  # Or it would share the port with another such gateway, and not be refused.
        self._metrics_folder = tempfile.TemporaryDirectory(prefix="trireme-")
        try:
            for _ in range(self._count):
                with address.listen("--port", shared=True) as listener:
                    self._spawn(listener, self._metrics_folder.name)
            for child in self._children:
                child.channel.receive()
        except (OSError, Disconnected):
            raise EngineError("A process of the gateway could not start; see its output above.") from None

    def check(self) -> None:
        """Raises if one has ended."""
        for child in self._children:
            if (code := child.process.poll()) is not None:
                raise EngineError(f"A process of the gateway ended with code {code}.")

    def stop(self, seconds: float) -> None:
        """Stops accepting connections, and waits up to `seconds` for the responses that are under way."""
        deadline = time.monotonic() + seconds
        try:
            for child in self._children:
                with suppress(Disconnected):
                    child.channel.send(seconds)
            for child in self._children:
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(max(deadline - time.monotonic(), 0))
        finally:
            for child in self._children:
                child.process.kill()
                child.process.wait()
                child.channel.connection.close()
            self._children.clear()
            if self._metrics_folder:
                self._metrics_folder.cleanup()

    def _spawn(self, listener: socket.socket, metrics_folder: str) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | {_METRICS_FOLDER_VARIABLE: metrics_folder},
                pass_fds=[theirs.fileno(), listener.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C reaches only the parent, which decides when they stop.
            )
        self._children.append(_Child(process, Channel(ours.detach())))
        # Not on the command line, where other users could read the API key.
        self._children[-1].channel.send(Launch(self._settings, listener.fileno(), self._set_up_logging))


def _run_child(descriptor: int) -> None:
    from trireme.gateway.server import Gateway

    launch = Channel[Launch](os.dup(descriptor)).receive()
    launch.set_up_logging()
    parent = Channel[float](descriptor)
    gateway = Gateway(launch.settings)
    try:
        gateway.serve(socket.socket(fileno=launch.listener))
        parent.send(None)
        while not parent.connection.poll(0.5):
            gateway.check()
        gateway.stop(parent.receive())
    except EngineError as error:
        logging.getLogger("trireme").error("%s", error)
        sys.exit(1)


if __name__ == "__main__":
    with suppress(Disconnected):
        _run_child(int(sys.argv[1]))

"""Runs the gateway under uvicorn in a thread, which leaves the main thread to handle signals and watch Triton."""

import gc
import logging
import socket
import threading
import time

import uvicorn

from trireme.config.errors import EngineError
from trireme.gateway.app import make_app
from trireme.gateway.settings import Settings
from trireme.repository.address import Address


class Gateway:
    def __init__(self, settings: Settings) -> None:
        logging.getLogger("uvicorn").handlers = logging.getLogger("trireme").handlers
        # Load balancers commonly keep an idle connection for 60 s, and must not find it closed.
        config = uvicorn.Config(
            make_app(settings),
            log_config=None,
            log_level="error",
            access_log=False,
            ws="none",
            timeout_keep_alive=75,
        )
        self._server = uvicorn.Server(config)
        self._thread: threading.Thread | None = None

    def start(self, address: Address) -> None:
        """Returns once it accepts connections."""
        self.serve(address.listen("--port"))

    def serve(self, listener: socket.socket) -> None:
        """As start(), on a socket that listens already."""
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="gateway", daemon=True)
        self._thread.start()
        while not self._server.started:
            self.check()
            time.sleep(0.005)
        gc.freeze()  # Or a full collection would walk all of FastAPI and pydantic while streams wait.

    def check(self) -> None:
        """Raises if its thread has ended."""
        if self._thread and not self._thread.is_alive():
            raise EngineError("The gateway has stopped; see its output above.")

    def stop(self, seconds: float) -> None:
        """Stops accepting connections, and waits up to `seconds` for the responses that are under way."""
        self._server.should_exit = True
        if self._thread:
            self._thread.join(seconds)

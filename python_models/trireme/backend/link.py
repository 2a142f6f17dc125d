"""A private connection between `llm` and one of the ensemble's later steps.

Tokens take it because each message through Triton costs a request of its own, and may reach any instance of
`detokenizer`. Cancellations take it because nothing flows upstream in an ensemble.

`llm` listens on a socket whose name is part of each request's id. The socket is in Linux's abstract namespace, so it
leaves no file. Each end refuses a peer of another user, and ids cannot be guessed.
"""

import os
import secrets
import socket
import struct
import threading
from contextlib import closing, suppress
from multiprocessing.connection import Connection

import msgspec

from trireme.backend.wire import Cancel, Feedback, Progress

_CREDENTIALS = struct.Struct("iII")  # The peer's pid, uid and gid.
_PROGRESS_DECODER = msgspec.msgpack.Decoder(list[Progress])
_FEEDBACK_DECODER = msgspec.msgpack.Decoder(Feedback)


class Link:
    """One end of a connection. Any thread may send, and one may receive."""

    def __init__(self, connected: socket.socket) -> None:
        """Raises PermissionError if the peer is another user's."""
        _, uid, _ = _CREDENTIALS.unpack(connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        if uid != os.getuid():
            raise PermissionError("The link's other end belongs to another user.")
        self._socket = connected.dup()  # A Connection frames messages, but cannot be shut down.
        self._connection = Connection(connected.detach())
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: list[Progress] | Feedback) -> bool:
        """Returns False if the other end is gone."""
        try:
            with self._sending:
                self._connection.send_bytes(msgspec.msgpack.encode(message))
        except OSError:
            return False
        return True

    def receive_progress(self) -> list[Progress] | None:
        """Waits for a message from `llm`. None once the link has ended."""
        data = self._receive()
        return _PROGRESS_DECODER.decode(data) if data else None

    def receive_feedback(self) -> Feedback | None:
        """Waits for a message to `llm`. None once the link has ended."""
        data = self._receive()
        return _FEEDBACK_DECODER.decode(data) if data else None

    def stop_receiving(self) -> None:
        """Ends this end's wait for a message, and makes the other end's sends fail."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        with self._sending:
            self._connection.close()
            self._socket.close()

    def _receive(self) -> bytes:
        try:
            return self._connection.recv_bytes()
        except (OSError, EOFError):
            return b""


class Listener:
    """Where `llm` accepts links."""

    def __init__(self) -> None:
        self._name = secrets.token_hex(8)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._socket.bind(_address(self._name))
        self._socket.listen(socket.SOMAXCONN)

    def fileno(self) -> int:
        return self._socket.fileno()

    def new_id(self) -> str:
        """A request id from which connect() can find this listener."""
        return f"{self._name}:{secrets.token_hex(16)}"

    def accept(self) -> Link | None:
        """Does not block."""
        with suppress(OSError), self._socket.accept()[0] as connected:
            return Link(connected)
        return None

    def close(self) -> None:
        self._socket.close()


def listener_of(id: str) -> str:
    """The name of the listener that made a request's id."""
    return id.partition(":")[0]


def connect(listener: str) -> Link | None:
    """None if that `llm` has stopped."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connected:
        connected.connect(_address(listener))
        return Link(connected)
    return None


def cancel(id: str) -> None:
    """Asks `llm` to abort a request, for a step that keeps no link."""
    if link := connect(listener_of(id)):
        with closing(link):
            link.send(Cancel(id))


def _address(listener: str) -> str:
    return f"\0trireme-llm-{listener}"

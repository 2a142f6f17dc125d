"""Cancellation: how `llm` learns that a client has left.

Triton does not cancel an ensemble's step that is already running. It does mark the requests of later steps, and those
steps tell `llm` through a datagram socket, whose name is part of each request's id.

The socket is in Linux's abstract namespace, so it leaves no file. Datagrams from other users are ignored, and ids
cannot be guessed.
"""

import os
import secrets
import socket
import struct
from contextlib import suppress

_CREDENTIALS = struct.Struct("iII")  # The sender's pid, uid and gid, which the kernel attaches.
_MAX_ID_BYTES = 64
_MAX_READS = 256  # In one call, so that a flood cannot keep the caller from its other work.


class CancelInbox:
    """The receiving end, in `llm`."""

    def __init__(self) -> None:
        self._name = secrets.token_hex(8)
        self._socket = _socket()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.bind(_address(self._name))

    def fileno(self) -> int:
        return self._socket.fileno()

    def new_id(self) -> str:
        """A request id from which cancel() can find this inbox."""
        return f"{self._name}:{secrets.token_hex(16)}"

    def receive(self) -> list[str]:
        """The ids that have been cancelled since the last call. Does not block."""
        ids = []
        with suppress(BlockingIOError):
            for _ in range(_MAX_READS):
                data, ancillary, _, _ = self._socket.recvmsg(_MAX_ID_BYTES, socket.CMSG_SPACE(_CREDENTIALS.size))
                [(_, _, credentials)] = ancillary
                _, uid, _ = _CREDENTIALS.unpack(credentials)
                if uid == os.getuid():
                    ids.append(data.decode(errors="replace"))
        return ids

    def close(self) -> None:
        self._socket.close()


def cancel(id: str) -> None:
    """Asks `llm` to abort a request. If the datagram is lost, the request's next heartbeat leads to another."""
    inbox = id.partition(":")[0]
    with _socket() as sender, suppress(OSError):
        sender.settimeout(0.05)  # A socket queues only a few datagrams, and many clients can leave at once.
        sender.sendto(id.encode(), _address(inbox))


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


def _address(name: str) -> str:
    return f"\0trireme-cancel-{name}"

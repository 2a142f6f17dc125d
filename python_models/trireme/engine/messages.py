"""What passes between an engine's processes and its client, as MessagePack."""

import os
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from trireme.checkpoint.bundle import Bundle
from trireme.options import ModelOptions
from trireme.request import Limits, Request
from trireme.text.answer import Token


class Launch(Struct):
    """The first message to each rank."""

    options: ModelOptions
    limits: Limits
    bundle: Bundle
    tokenizer: Path
    ranks: int = 1
    rendezvous: str = ""
    peers: list[int] = []  # File descriptors: rank 0's lead to the others, and theirs to rank 0.


class Submit(Struct, tag=True):
    id: str
    request: Request
    generated: list[int] = []  # By an engine that has since died.


class Abort(Struct, tag=True):
    id: str


class Log(Struct, tag=True):
    level: int
    text: str


class Ready(Struct, tag=True):
    limits: Limits  # Lower than those asked for if memory is short.


class Failed(Struct, tag=True):
    cause: str
    mistake: bool  # The user's, as opposed to a fault.


class Update(Struct, array_like=True):
    """One sequence's news from one step: a token, or else an error."""

    id: str
    token: Token | None = None
    finish_reason: str = ""
    prompt_logprobs: list[float] = []  # With the first token.
    queue_seconds: float | None = None  # Likewise.
    error: str = ""


class Load(Struct, frozen=True, array_like=True):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0


class Step(Struct, tag=True):
    updates: list[Update]
    load: Load


Command = Submit | Abort
Report = Log | Ready | Failed | Step
Incoming = TypeVar("Incoming")


class Channel(Generic[Incoming]):
    """One end of a socket pair. `receive` raises EOFError once the other end is gone."""

    def __init__(self, descriptor: int, incoming: Any) -> None:
        self.connection = Connection(descriptor)
        self._decoder = msgspec.msgpack.Decoder(incoming, dec_hook=lambda kind, value: kind(value))

    def send(self, message: object) -> None:
        self.connection.send_bytes(msgspec.msgpack.encode(message, enc_hook=os.fspath))

    def receive(self) -> Incoming:
        try:
            data = self.connection.recv_bytes()
        except OSError as error:
            raise EOFError from error
        message: Incoming = self._decoder.decode(data)
        return message

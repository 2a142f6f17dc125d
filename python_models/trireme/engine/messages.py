"""What passes between an engine's processes and its client."""

import pickle
import threading
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Generic, TypeVar

from trireme.checkpoint.bundle import Bundle
from trireme.options import ModelOptions
from trireme.request import Limits, Request
from trireme.text.answer import Token


@dataclass
class Launch:
    """The first message to each rank."""

    options: ModelOptions
    limits: Limits
    bundle: Bundle
    tokenizer: Path
    ranks: int = 1
    rendezvous: str = ""
    shared_memory: int = -1  # A file descriptor that all ranks have.
    peers: list[int] = field(
        default_factory=list
    )  # File descriptors: rank 0's lead to the others, and theirs to rank 0.


@dataclass
class Submit:
    id: str
    request: Request
    generated: list[int] = field(default_factory=list)  # By an engine that has since died.


@dataclass
class Abort:
    id: str


@dataclass
class Log:
    level: int
    text: str


@dataclass
class Ready:
    limits: Limits  # Lower than those asked for if memory is short.


@dataclass
class Failed:
    cause: str
    mistake: bool  # The user's, as opposed to a fault.


@dataclass
class Update:
    """One sequence's news: a token, or else an error."""

    id: str
    token: Token | None = None
    finish_reason: str = ""
    prompt_logprobs: list[float] = field(default_factory=list)  # With the first token.
    queue_seconds: float | None = None  # Likewise.
    error: str = ""


@dataclass(frozen=True)
class Load:
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0


@dataclass
class Step:
    updates: list[Update]
    load: Load


Command = Submit | Abort
Report = Log | Ready | Failed | Step
Incoming = TypeVar("Incoming")


class Channel(Generic[Incoming]):
    """One end of a socket pair. `receive` raises EOFError once the other end is gone.

    The pair has no address, and only a parent and its children hold its ends. That is why pickles are safe on it.
    """

    def __init__(self, descriptor: int) -> None:
        self.connection = Connection(descriptor)
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            self.connection.send_bytes(pickle.dumps(message))

    def receive(self) -> Incoming:
        try:
            data = self.connection.recv_bytes()
        except OSError as error:
            raise EOFError from error
        message: Incoming = pickle.loads(data)
        return message

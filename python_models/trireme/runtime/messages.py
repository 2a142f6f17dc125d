"""What passes between an engine's processes and its client."""

import pickle
import threading
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Generic, Literal, TypeVar

from trireme.checkpoint.bundle import Bundle
from trireme.errors import EngineError, LoadError, TriremeError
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
    peers: list[int] = field(default_factory=list)  # Descriptors: rank 0's lead to the others, and theirs to rank 0.
    restart: bool = False

    @property
    def local_ranks(self) -> int:
        return self.ranks // self.options.nnodes


@dataclass
class Submit:
    id: str
    request: Request
    generated: list[int] = field(default_factory=list)  # By an engine that has since died.
    probation: int = 0  # So many of its next tokens are computed in steps of its own, as it may have been the cause.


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
    # Only a mistake is the user's. A broken link is most often the effect of another rank's end.
    kind: Literal["mistake", "fault", "link"] = "fault"

    def error(self) -> TriremeError:
        return (LoadError if self.kind == "mistake" else EngineError)(self.cause)


@dataclass
class Beat:
    """A sign of life."""

    in_step: float  # Seconds so far.


@dataclass
class Update:
    """One sequence's news: a token, or else an error."""

    id: str
    token: Token | None = None
    finish_reason: str = ""
    prompt_logprobs: list[Token] = field(default_factory=list)  # With the first token.
    queue_seconds: float | None = None  # Likewise.
    error: str = ""
    mistake: bool = False  # Whether the error is the request's own.


@dataclass(frozen=True)
class Load:
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0


@dataclass
class Step:
    updates: list[Update]
    load: Load
    alone: str = ""  # The request on probation that is about to be computed, by itself.


Command = Submit | Abort
Report = Log | Ready | Failed | Beat | Step
Incoming = TypeVar("Incoming")


class Disconnected(Exception):
    """A channel's other end is gone."""


class Channel(Generic[Incoming]):
    """One end of a socket pair.

    The pair has no address, and only a parent and its children hold its ends. That is why pickles are safe on it.
    """

    def __init__(self, descriptor: int) -> None:
        self.connection = Connection(descriptor)
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        try:
            with self._sending:
                self.connection.send_bytes(pickle.dumps(message))
        except OSError as error:
            raise Disconnected from error

    def receive(self) -> Incoming:
        try:
            data = self.connection.recv_bytes()
        except (OSError, EOFError) as error:
            raise Disconnected from error
        message: Incoming = pickle.loads(data)
        return message

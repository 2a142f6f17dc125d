"""What passes between an engine's processes and its client."""

import pickle
import threading
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Generic, Literal, Self, TypeVar

from trireme.checkpoint.bundle import Bundle
from trireme.config.errors import EngineError, LoadError, TriremeError
from trireme.config.options import ModelOptions
from trireme.config.request import Limits
from trireme.engine.messages import Load, Submit, Update
from trireme.preflight.setup import Setup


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

    @classmethod
    def of(cls, setup: Setup, ranks: int = 1) -> Self:
        return cls(setup.options, setup.limits, setup.bundle, setup.converted_tokenizer, ranks)

    @property
    def local_ranks(self) -> int:
        return self.ranks // self.options.nnodes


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

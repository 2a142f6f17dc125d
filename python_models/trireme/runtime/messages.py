"""The messages between the engine's processes, one for each rank, and the parent process that supervises them."""

import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Generic, Literal, Self, TypeVar

from trireme.checkpoint.bundle import Bundle
from trireme.checkpoint.fingerprint import Fingerprint
from trireme.config.errors import EngineError, LoadError, TriremeError
from trireme.config.options import ModelOptions
from trireme.config.request import Limits
from trireme.engine.messages import Load, Submit, Update
from trireme.preflight.setup import Setup


@dataclass(frozen=True)
class ServedAdapter:
    """One loading of an adapter that requests choose."""

    name: str
    # The engine's adapter_id for it, which salts the prefix cache. No two loadings share one, even of the same name.
    id: str
    slot: int  # Its number in a step's rows, from 1. A later adapter may get the same.
    files: Fingerprint

    @classmethod
    def all_of(cls, setup: Setup) -> list[Self]:
        """Those of --lora-adapters."""
        named = enumerate(setup.adapter_fingerprints.items(), 1)
        return [cls(name, name, slot, files) for slot, (name, files) in named]


@dataclass
class Launch:
    """The first message to each rank: what to load, and how to reach the other ranks."""

    options: ModelOptions
    limits: Limits
    bundle: Bundle
    tokenizer: Path
    ranks: int = 1
    chat_template: str | None = None  # The text of --chat-template, whose file may be gone when an engine restarts.
    rendezvous: str = ""  # The path of torch.distributed's file store, for ranks on one host.
    shared_memory: int = -1  # A file descriptor that all ranks have, for all-reduce on a CPU.
    peers: list[int] = field(default_factory=list)  # Sockets: rank 0's lead to the others, and theirs to rank 0.
    restart: bool = False  # Whether an earlier engine has died.
    fingerprints: list[Fingerprint] = field(default_factory=list)  # Of the model's files, at the first launch.
    adapters: list[ServedAdapter] = field(default_factory=list)

    @classmethod
    def of(cls, setup: Setup, ranks: int = 1) -> Self:
        launch = cls(setup.options, setup.limits, setup.bundle, setup.converted_tokenizer, ranks, setup.chat_template)
        launch.fingerprints = setup.fingerprints
        launch.adapters = ServedAdapter.all_of(setup)
        return launch

    @property
    def local_ranks(self) -> int:
        """How many ranks each host runs."""
        return self.ranks // self.options.nnodes


@dataclass
class Abort:
    """Cancels a request."""

    id: str


@dataclass
class StageAdapters:
    """Has a rank get ready to serve just these adapters, while it goes on with its steps. It answers with a Verdict."""

    adapters: list[ServedAdapter]


@dataclass
class SwitchAdapters:
    """Has all ranks serve what they have staged, from the same step on. Each answers with a Verdict."""


@dataclass
class DiscardAdapters:
    """Has a rank drop what it has staged."""


@dataclass
class BetweenSteps:
    """Work for rank 0's own thread, in its turn among the requests."""

    action: Callable[[], None]


@dataclass
class Verdict:
    """A rank's answer to a change of adapters."""

    refusal: str = ""


@dataclass
class Log:
    """A log record, for the parent to emit."""

    level: int
    text: str


@dataclass
class Ready:
    """The rank has loaded its weights and made its cache."""

    limits: Limits  # Lower than those asked for if memory is short.


@dataclass
class Failed:
    """Why a rank, or the whole engine, has stopped."""

    cause: str
    # A mistake is the user's, and a fault is the engine's. A broken link most often follows from another rank's death.
    kind: Literal["mistake", "fault", "link"] = "fault"
    adapter: str = ""  # The id of the adapter that could not be loaded, if that is the cause.
    final: bool = False  # Whether another restart would fail in the same way.

    def error(self) -> TriremeError:
        return (LoadError if self.kind == "mistake" else EngineError)(self.cause)


@dataclass
class Beat:
    """A heartbeat."""

    in_step: float  # For how many seconds the current step has run, or 0 between steps.


@dataclass
class Step:
    """The results of one or more engine steps."""

    updates: list[Update]
    load: Load
    alone: str = ""  # A request suspected of killing the engine, which the next step computes by itself.


ToEngine = Submit | Abort | BetweenSteps
Command = Submit | Abort | SwitchAdapters | StageAdapters | DiscardAdapters  # To rank 0, and the last two to all.
Report = Log | Ready | Failed | Beat | Step | Verdict  # From any rank.
Incoming = TypeVar("Incoming")


class Disconnected(Exception):
    """A channel's other end is gone."""


class Channel(Generic[Incoming]):
    """One end of a socket pair that carries pickled messages. Any thread may send.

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

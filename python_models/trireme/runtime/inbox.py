"""Hands the client's commands to the engine. Grammars are compiled on the way, in threads, so no step waits for one."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING

from trireme.config.errors import RequestError
from trireme.engine.messages import Submit, Update
from trireme.runtime.messages import Abort, Command
from trireme.runtime.outbox import Outbox

if TYPE_CHECKING:
    from trireme.engine.core import Engine
    from trireme.sampling.grammar import Grammar

_STACK_BYTES = 256 << 20  # Grammars are compiled recursively.


@dataclass(frozen=True)
class _Compiled:
    message: Submit
    grammar: "Future[Grammar]"


class Inbox:
    def __init__(self) -> None:
        threading.stack_size(_STACK_BYTES)
        self._queue: SimpleQueue[Command | _Compiled] = SimpleQueue()
        self._compilers = ThreadPoolExecutor(4)
        self._compiling: dict[str, Future[Grammar]] = {}

    def put(self, command: Command) -> None:
        self._queue.put(command)

    def deliver(self, engine: "Engine", outbox: Outbox) -> None:
        """Hands over every command that has come. If the engine has no work, this waits for some."""
        while engine.idle or not self._queue.empty():
            match self._queue.get():
                case Abort(id):
                    if grammar := self._compiling.pop(id, None):
                        grammar.cancel()
                    engine.remove(id)
                    outbox.put([], engine.load())
                case Submit() as message if message.request.grammar:
                    self._compile(message, engine, outbox)
                case Submit() as message:
                    engine.submit(message)
                case _Compiled(message, grammar) if self._compiling.pop(message.id, None):
                    try:
                        engine.submit(message, grammar.result())
                    except RequestError as error:
                        outbox.put([Update(message.id, error=str(error), mistake=True)], engine.load())

    def _compile(self, message: Submit, engine: "Engine", outbox: Outbox) -> None:
        if message.probation:  # It may have been this grammar that killed the last engine.
            outbox.announce(message.id)
        grammar = self._compilers.submit(engine.grammars.compile, message.request, message.generated)
        self._compiling[message.id] = grammar
        grammar.add_done_callback(lambda _: self._queue.put(_Compiled(message, grammar)))
        if message.probation:
            grammar.exception()
            outbox.put([], engine.load())

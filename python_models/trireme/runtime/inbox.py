"""Hands the client's commands to the engine, between its steps."""

from queue import SimpleQueue
from typing import TYPE_CHECKING

from trireme.engine.messages import Submit
from trireme.runtime.messages import Abort, BetweenSteps, ToEngine
from trireme.runtime.outbox import Outbox

if TYPE_CHECKING:
    from trireme.engine.core import Engine


class Inbox:
    def __init__(self) -> None:
        self._queue: SimpleQueue[ToEngine] = SimpleQueue()

    def put(self, command: ToEngine) -> None:
        self._queue.put(command)

    def deliver(self, engine: "Engine", outbox: Outbox) -> None:
        """Hands over every command that has come. If the engine has no work, this waits for some."""
        while engine.idle or not self._queue.empty():
            match self._queue.get():
                case Abort(id):
                    engine.remove(id)
                    outbox.put([], engine.load())
                case BetweenSteps(action):
                    action()
                case Submit() as message if message.probation and message.request.grammar:
                    outbox.announce(message.id)  # Compiling this grammar may have killed the last engine.
                    engine.submit(message)
                    outbox.put([], engine.load())
                case Submit() as message:
                    engine.submit(message)

"""The engine as its clients see it: requests go on even if its processes must be restarted."""

import logging
from collections.abc import Sequence
from typing import Any

from trireme.engine.messages import Abort, Load, Submit, Update
from trireme.engine.processes import EngineProcesses
from trireme.engine.setup import Setup
from trireme.errors import EngineError, RequestError, TriremeError
from trireme.request import Request

log = logging.getLogger(__name__)

_RESTARTS_WITHOUT_PROGRESS = 2


class Supervisor:
    """For one thread."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._processes = EngineProcesses(setup)
        self._live: dict[str, Submit] = {}
        self._fruitless_restarts = 0
        self.load = Load()
        self.restarts = 0

    def admit(self, request: Request) -> Request:
        """Checks a request against the running engine's limits."""
        return request.admit(self._processes.limits)

    def submit(self, id: str, admitted: Request) -> None:
        self._live[id] = Submit(id, admitted, [])
        self._processes.send(self._live[id])

    def abort(self, id: str) -> None:
        if self._live.pop(id, None):
            self._processes.send(Abort(id))

    def poll(self, timeout: float | None = None, also: Sequence[Any] = ()) -> list[Update]:
        """Waits as EngineProcesses.steps does. Raises EngineError if the engine cannot be restarted."""
        try:
            steps = self._processes.steps(timeout, also)
        except TriremeError as error:
            return self._restart(error)
        updates = []
        for step in steps:
            self.load = step.load
            for update in step.updates:
                if update.id in self._live:  # Else it crossed with an abort.
                    updates.append(update)
                    self._fruitless_restarts = 0
                    if update.token and not update.finish_reason:
                        self._live[update.id].generated.append(update.token.id)
                    else:
                        del self._live[update.id]
        return updates

    def close(self) -> None:
        self._processes.close()

    def _restart(self, cause: TriremeError) -> list[Update]:
        log.warning("%s Restarting the engine.", cause)
        self._processes.close()
        self.load = Load()
        try:
            self._processes = EngineProcesses(self._setup)
        except TriremeError as error:
            raise EngineError(f"{cause} The engine then failed to restart: {error}") from None
        self.restarts += 1
        self._fruitless_restarts += 1
        failed = []
        for id, message in list(self._live.items()):
            try:
                if self._fruitless_restarts > _RESTARTS_WITHOUT_PROGRESS:
                    raise EngineError(f"The engine keeps dying on this batch. {cause}")
                message.request.check(self._processes.limits)
                self._processes.send(message)
            except (EngineError, RequestError) as error:
                failed.append(Update(self._live.pop(id).id, error=str(error)))
        if not self._live:
            self._fruitless_restarts = 0
        return failed

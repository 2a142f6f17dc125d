"""The engine as its clients see it: requests go on even if its processes must be restarted."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from trireme.config.errors import EngineError, RequestError
from trireme.config.request import Request
from trireme.engine.messages import Load, Submit, Update
from trireme.preflight.setup import Setup
from trireme.runtime.messages import Abort, Failed, Step
from trireme.runtime.processes import EngineProcesses

log = logging.getLogger(__name__)

_MOST_FAILED_RESTARTS = 3  # In a row.
_MOST_FRUITLESS_RESTARTS = 10  # With work to do, and no token between them.
_RELOAD_PATIENCE, _LEAST_RELOAD_SECONDS = 3, 300  # The former is times the first load.


@dataclass
class _Live:
    message: Submit
    deaths: int = 0  # That it may have caused.
    died_alone_at: int | None = None  # A count of generated tokens.


class Supervisor:
    """For one thread."""

    def __init__(self, setup: Setup) -> None:
        """Returns when every rank is ready. Raises LoadError or EngineError, leaving no process."""
        self._setup, self._began = setup, time.monotonic()
        self._processes = EngineProcesses(setup)
        try:
            while not (limits := self._processes.limits):
                self._processes.steps(None)
                if self._processes.failure:
                    raise self._processes.failure.error()
        except BaseException:
            self.close()
            raise
        self._live: dict[str, _Live] = {}
        self._alone = ""
        self._reload_seconds = max(_RELOAD_PATIENCE * (time.monotonic() - self._began), _LEAST_RELOAD_SECONDS)
        self._has_worked = False
        self._failed_restarts = self._fruitless_restarts = 0
        self.limits = limits
        self.load = Load()
        self.restarts = 0
        self.restarting = False
        self.failure = ""  # Why it has given up.

    def admit(self, request: Request) -> Request:
        """Checks a request against the running engine's limits."""
        return request.admit(self.limits)

    def submit(self, id: str, admitted: Request) -> None:
        self._live[id] = _Live(Submit(id, admitted))
        if not self.restarting:
            self._processes.send(self._live[id].message)

    def abort(self, id: str) -> None:
        if self._live.pop(id, None) and not self.restarting:
            self._processes.send(Abort(id))

    def poll(self, timeout: float | None = None, also: Sequence[Any] = ()) -> list[Update]:
        """Waits as EngineProcesses.steps does. Raises EngineError if the engine cannot be restarted."""
        if self._processes.failure:  # From the last call, whose updates have now been delivered.
            return self._restart(self._processes.failure)
        if self.restarting and time.monotonic() - self._began > self._reload_seconds:  # A stuck read still beats.
            return self._restart(Failed(f"The shards did not load again within {self._reload_seconds:.0f} s."))
        updates = [update for step in self._processes.steps(timeout, also) for update in self._record(step)]
        if self.restarting and self._processes.limits and not self._processes.failure:
            self.limits = self._processes.limits
            updates += self._resume()
        return updates

    def close(self) -> None:
        self._processes.close()

    def _record(self, step: Step) -> list[Update]:
        self.load, self._alone = step.load, step.alone
        updates = [update for update in step.updates if update.id in self._live]  # Else it crossed with an abort.
        for update in updates:
            self._fruitless_restarts, self._has_worked = 0, True
            if update.token and not update.finish_reason:
                self._live[update.id].message.generated.append(update.token.id)
            else:
                del self._live[update.id]
        return updates

    def _restart(self, failure: Failed) -> list[Update]:
        self._processes.close()
        self.load = Load()
        if not self.failure:
            self._failed_restarts = self._failed_restarts + 1 if self.restarting else 0
            self._fruitless_restarts += bool(self._live) and not self.restarting
        if self._failed_restarts == _MOST_FAILED_RESTARTS:
            self.failure = f"The engine failed to restart {self._failed_restarts} times. {failure.cause}"
        elif self._fruitless_restarts == _MOST_FRUITLESS_RESTARTS:
            self.failure = f"The engine died {self._fruitless_restarts} times without a token between. {failure.cause}"
        if self.failure:
            raise EngineError(self.failure)
        log.warning("%s Restarting the engine.", failure.cause)
        failed = [] if self.restarting else self._blame(failure)
        self.restarting, self._alone, self._began = True, "", time.monotonic()
        self._processes = EngineProcesses(self._setup, restart=True)
        return failed

    def _blame(self, failure: Failed) -> list[Update]:
        """A request is failed once the engine has died twice at the same token of it, with no other in the step."""
        if suspect := self._live.get(self._alone):
            if suspect.died_alone_at == len(suspect.message.generated):
                del self._live[self._alone]
                if self._has_worked:  # Or a few copies of one such request would end the server.
                    self._fruitless_restarts = 0
                return [Update(self._alone, error=f"This request keeps killing the engine. {failure.cause}")]
            suspect.died_alone_at = len(suspect.message.generated)
        for live in self._live.values():
            live.deaths += not self._alone or live is suspect
        return []

    def _resume(self) -> list[Update]:
        log.info("The engine is back; %d requests go on.", len(self._live))
        self.restarts += 1
        self.restarting, failed = False, []
        for id, live in list(self._live.items()):
            # The last tokens before a death may have been lost with it, so the fatal one can lie further on.
            live.message.probation = 4 ** min(live.deaths, 5) if live.deaths else 0
            try:
                live.message.request = self._fitted(live.message)
                self._processes.send(live.message)
            except RequestError:
                del self._live[id]
                left = f"memory for only {self.limits.max_total_tokens} tokens a request"
                failed.append(Update(id, error=f"The engine restarted with {left}, which this one is past."))
        return failed

    def _fitted(self, message: Submit) -> Request:
        """The new engine may have found less memory. An answer then ends where the room does."""
        request = message.request
        room = self.limits.max_total_tokens - len(request.prompt)
        if len(message.generated) < room < (request.params.max_tokens or 0):
            request = replace(request, params=replace(request.params, max_tokens=room))
        request.check(self.limits)
        return request

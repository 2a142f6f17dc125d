"""The engine's interface for Triton's `llm` model and the LLM class. It restarts the engine's processes if they die.

It keeps each live request's prompt and generated tokens, and submits them to the new engine, which continues from
there. A request that keeps killing the engine is failed, so that it cannot take the others with it.
"""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future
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
_MOST_FRUITLESS_RESTARTS = 10  # With requests to serve, and no token generated between them.
# A restart has failed once it has taken longer than both of these.
_RELOAD_PATIENCE = 3  # Times the first load.
_LEAST_RELOAD_SECONDS = 300


@dataclass
class _LiveRequest:
    message: Submit  # With the tokens generated so far.
    deaths: int = 0  # Crashes of the engine that it may have caused.
    died_alone_at: int | None = None  # Its count of generated tokens when the engine last died computing only it.


class Supervisor:
    """Not thread-safe: one thread submits requests and polls for their updates."""

    def __init__(self, setup: Setup) -> None:
        """Returns when every rank is ready. Raises LoadError or EngineError, leaving no process."""
        self._setup = setup
        self._load_began = time.monotonic()
        self._processes = EngineProcesses(setup)
        try:
            while not (limits := self._processes.limits):
                self._processes.steps(None)
                if self._processes.failure:
                    raise self._processes.failure.error()
        except BaseException:
            self.close()
            raise
        self._live: dict[str, _LiveRequest] = {}
        self._alone = ""  # The request that the engine is computing by itself, if it has announced one.
        self._reload_seconds = max(_RELOAD_PATIENCE * (time.monotonic() - self._load_began), _LEAST_RELOAD_SECONDS)
        self._has_worked = False  # Whether any request has ever had an update.
        self._failed_restarts = 0
        self._fruitless_restarts = 0
        self.limits = limits
        self.load = Load()
        self.restarts = 0
        self.restarting = False
        self.failure = ""  # Why it has given up restarting.

    def admit(self, request: Request) -> Request:
        """Checks a request against the running engine's limits."""
        return request.admit(self.limits)

    def submit(self, id: str, admitted: Request) -> None:
        self._live[id] = _LiveRequest(Submit(id, admitted))
        if not self.restarting:
            self._processes.send(self._live[id].message)

    def abort(self, id: str) -> None:
        if self._live.pop(id, None) and not self.restarting:
            self._processes.send(Abort(id))

    def load_adapter(self, name: str, path: str) -> Future[None]:
        raise NotImplementedError

    def unload_adapter(self, name: str) -> Future[None]:
        raise NotImplementedError

    def poll(self, timeout: float | None = None, also: Sequence[Any] = ()) -> list[Update]:
        """Returns new updates, waiting as EngineProcesses.steps does. Raises EngineError once restarts are given up."""
        if self._processes.failure:  # From the last call, whose updates have now been delivered.
            return self._restart(self._processes.failure)
        if self.restarting and time.monotonic() - self._load_began > self._reload_seconds:
            # A rank that is stuck reading its weights still sends heartbeats, so --shard-timeout misses it.
            return self._restart(Failed(f"The shards did not load again within {self._reload_seconds:.0f} s."))
        updates = [update for step in self._processes.steps(timeout, also) for update in self._record(step)]
        if self.restarting and self._processes.limits and not self._processes.failure:
            self.limits = self._processes.limits
            updates += self._resume()
        return updates

    def close(self) -> None:
        self._processes.close()

    def _record(self, step: Step) -> list[Update]:
        """Notes each request's new tokens, and forgets the requests that have ended."""
        self.load = step.load
        self._alone = step.alone
        updates = [update for update in step.updates if update.id in self._live]  # The others have been aborted.
        for update in updates:
            self._fruitless_restarts = 0
            self._has_worked = True
            if update.token and not update.finish_reason:
                self._live[update.id].message.generated.append(update.token.id)
            else:
                del self._live[update.id]
        return updates

    def _restart(self, failure: Failed) -> list[Update]:
        """Starts new processes, or gives up. Returns the error of a request that is to blame."""
        self._processes.close()
        self.load = Load()
        if not self.failure:
            self._failed_restarts = self._failed_restarts + 1 if self.restarting else 0
            if self._live and not self.restarting:
                self._fruitless_restarts += 1
        if self._failed_restarts == _MOST_FAILED_RESTARTS:
            self.failure = f"The engine failed to restart {self._failed_restarts} times. {failure.cause}"
        elif self._fruitless_restarts == _MOST_FRUITLESS_RESTARTS:
            self.failure = f"The engine died {self._fruitless_restarts} times without a token between. {failure.cause}"
        if self.failure:
            raise EngineError(self.failure)
        log.warning("%s Restarting the engine.", failure.cause)
        failed = [] if self.restarting else self._blame(failure)
        self.restarting = True
        self._alone = ""
        self._load_began = time.monotonic()
        self._processes = EngineProcesses(self._setup, restart=True)
        return failed

    def _blame(self, failure: Failed) -> list[Update]:
        """Fails a request once the engine has died twice at the same token of it, with no other in the batch."""
        if suspect := self._live.get(self._alone):
            if suspect.died_alone_at == len(suspect.message.generated):
                del self._live[self._alone]
                if self._has_worked:  # Or a few copies of one such request would end the server.
                    self._fruitless_restarts = 0
                return [Update(self._alone, error=f"This request keeps killing the engine. {failure.cause}")]
            suspect.died_alone_at = len(suspect.message.generated)
        for live in self._live.values():
            if not self._alone or live is suspect:
                live.deaths += 1
        return []

    def _resume(self) -> list[Update]:
        """Submits the live requests to the new engine. Returns errors for those that no longer fit."""
        log.info("The engine is back; %d requests go on.", len(self._live))
        self.restarts += 1
        self.restarting = False
        failed = []
        for id, live in list(self._live.items()):
            # A suspect's next tokens are computed in steps of their own. Their number grows with each death, because
            # the last tokens before a death may have been lost with it, so the fatal one can lie further on.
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
        """Lowers max_tokens if the new engine found less memory. Raises RequestError if that is not enough."""
        request = message.request
        room = self.limits.max_total_tokens - len(request.prompt)
        if len(message.generated) < room < (request.params.max_tokens or 0):
            request = replace(request, params=replace(request.params, max_tokens=room))
        request.check(self.limits)
        return request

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
from trireme.config.request import Limits, Request
from trireme.engine.messages import Load, Submit, Update
from trireme.preflight.setup import Setup
from trireme.runtime.adapter_registry import AdapterRegistry
from trireme.runtime.messages import Abort, Failed, Step
from trireme.runtime.processes import EngineProcesses

log = logging.getLogger(__name__)

_MOST_FAILED_RESTARTS = 3  # In a row.
_MOST_FRUITLESS_RESTARTS = 10  # With requests to serve, and no token generated between them.
# A restart has failed once it has taken longer than both of these.
_RELOAD_PATIENCE = 3  # Times the first load.
_LEAST_RELOAD_SECONDS = 300
_FETCH_POLL_SECONDS = 0.02  # While a thread fetches an adapter.


@dataclass
class _LiveRequest:
    message: Submit  # With the tokens generated so far, and with its adapter's id in place of the name.
    deaths: int = 0  # Crashes of the engine that it may have caused.
    died_alone_at: int | None = None  # Its count of generated tokens when the engine last died computing only it.

    @property
    def adapter_id(self) -> str:
        return self.message.request.params.adapter_id


class Supervisor:
    """Not thread-safe: one thread submits requests and polls for their updates."""

    def __init__(self, setup: Setup) -> None:
        """Returns when every rank is ready. Raises LoadError or EngineError, leaving no process."""
        self._setup = setup
        self._adapters = AdapterRegistry(setup)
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
        self._limits = limits
        self.load = Load()
        self.restarts = 0
        self.restarting = False
        self.failure = ""  # Why it has given up restarting.

    @property
    def limits(self) -> Limits:
        """The running engine's, with the adapters that a new request may choose."""
        if self._limits.adapters is not self._adapters.names:
            self._limits = replace(self._limits, adapters=self._adapters.names)
        return self._limits

    def admit(self, request: Request) -> Request:
        """Checks a request against the running engine's limits."""
        if reason := self._adapters.lost.get(request.params.adapter_id):
            raise RequestError(reason)
        return request.admit(self.limits)

    def submit(self, id: str, admitted: Request) -> None:
        """Raises RequestError if its adapter has gone since it was admitted."""
        if name := admitted.params.adapter_id:
            admitted = replace(admitted, params=replace(admitted.params, adapter_id=self._adapters.id_of(name)))
        self._live[id] = _LiveRequest(Submit(id, admitted))
        if not self.restarting:
            self._processes.send(self._live[id].message)

    def abort(self, id: str) -> None:
        if self._live.pop(id, None) and not self.restarting:
            self._processes.send(Abort(id))

    def load_adapter(self, name: str, path: str) -> Future[None]:
        """Returns at once. `poll` or `close` resolves the future, with a RequestError if the adapter is to blame."""
        return self._adapters.load(name, path)

    def unload_adapter(self, name: str) -> Future[None]:
        """New requests cannot choose it from now on. Its memory is freed when the live ones have ended."""
        return self._adapters.unload(name)

    def poll(self, timeout: float | None = None, also: Sequence[Any] = ()) -> list[Update]:
        """Returns new updates, waiting as EngineProcesses.steps does. Raises EngineError once restarts are given up."""
        if self._processes.failure:  # From the last call, whose updates have now been delivered.
            return self._restart(self._processes.failure)
        if self.restarting and time.monotonic() - self._load_began > self._reload_seconds:
            # A rank that is stuck reading its weights still sends heartbeats, so --shard-timeout misses it.
            return self._restart(Failed(f"The shards did not load again within {self._reload_seconds:.0f} s."))
        if self._adapters.seconds_in_change > self._reload_seconds:
            return self._restart(Failed(f"The shards did not load an adapter within {self._reload_seconds:.0f} s."))
        is_fetching = self._adapters.is_fetching  # Asked first, so that a fetch which ends meanwhile is not missed.
        self._change_adapters()
        if is_fetching:
            timeout = _FETCH_POLL_SECONDS if timeout is None else min(timeout, _FETCH_POLL_SECONDS)
        updates = [update for step in self._processes.steps(timeout, also) for update in self._record(step)]
        if self.restarting and self._processes.limits and not self._processes.failure:
            self._limits = self._processes.limits
            updates += self._resume()
        self._change_adapters()
        return updates

    def close(self) -> None:
        self._processes.close()
        self._adapters.close("The server is shutting down. Send the request again later.")

    def _change_adapters(self) -> None:
        if not (self.restarting or self._processes.failure):
            self._adapters.advance(self._processes, self._adapters_in_use)

    def _adapters_in_use(self) -> set[str]:
        return {live.adapter_id for live in self._live.values()}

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
        """Starts new processes, or gives up. Returns the errors of requests that are to blame or cannot go on."""
        self._processes.close()
        self.load = Load()
        was_loading_adapter = self._adapters.engine_died(failure.cause)
        if failure.adapter and self._setup.options.nnodes == 1:  # Other hosts would not learn that it is dropped.
            failed = self._drop_adapter(failure)
        else:
            suspects_requests = not (self.restarting or was_loading_adapter)
            self.failure = self.failure or self._reason_to_give_up(failure, suspects_requests)
            if self.failure:
                self._adapters.close(self.failure)
                raise EngineError(self.failure)
            log.warning("%s Restarting the engine.", failure.cause)
            failed = self._blame(failure) if suspects_requests else []
        self.restarting = True
        self._alone = ""
        self._load_began = time.monotonic()
        adapters = self._adapters.for_restart(self._adapters_in_use())
        self._processes = EngineProcesses(self._setup, restart_with=adapters)
        return failed

    def _reason_to_give_up(self, failure: Failed, suspects_requests: bool) -> str:
        """Counts the failure. Empty if the engine is to be restarted."""
        self._failed_restarts = self._failed_restarts + 1 if self.restarting else 0
        if self._live and suspects_requests:
            self._fruitless_restarts += 1
        if failure.final or failure.adapter:
            return f"The engine cannot be restarted. {failure.cause}"
        if self._failed_restarts == _MOST_FAILED_RESTARTS:
            return f"The engine failed to restart {self._failed_restarts} times. {failure.cause}"
        if self._fruitless_restarts == _MOST_FRUITLESS_RESTARTS:
            return f"The engine died {self._fruitless_restarts} times without a token between. {failure.cause}"
        return ""

    def _drop_adapter(self, failure: Failed) -> list[Update]:
        """Fails the requests of an adapter that the new engine could not load as it was."""
        reason = self._adapters.drop(failure.adapter, failure.cause)
        ids = [id for id, live in self._live.items() if live.adapter_id == failure.adapter]
        for id in ids:
            del self._live[id]
        return [Update(id, error=reason) for id in ids]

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
        request.check(replace(self.limits, adapters=(request.params.adapter_id,)))  # Its adapter may be unloaded.
        return request

"""Runs a Supervisor in a thread, so that any number of callers and open streams can share one engine."""

import os
import threading
import uuid
import weakref
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

from trireme.config.errors import EngineError, RequestError
from trireme.config.request import Request
from trireme.engine.messages import Update
from trireme.runtime.supervisor import Supervisor

_CLOSED = "This LLM is closed. Make a new one."


@dataclass(eq=False)
class _Call:
    """Requests that were submitted together."""

    requests: dict[str, Request]  # By id.
    arrivals: SimpleQueue[list[Update] | EngineError] = field(default_factory=SimpleQueue)
    is_over: bool = False  # The caller wants no more of it.


class EngineThread:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        # Calls that have begun or are over. There is no lock, as the garbage collector may end a call at any point.
        self._changed: SimpleQueue[_Call] = SimpleQueue()
        self._wake_up = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self._wake_up).atexit = False  # A stream may outlive close().
        self._calls: dict[str, _Call] = {}  # By the id of each live request.
        self._is_closing = False
        self._failure = ""  # Why the thread has ended.
        self._thread = threading.Thread(target=self._serve, name="trireme-engine", daemon=True)
        self._thread.start()

    def admit(self, request: Request) -> Request:
        return self._supervisor.admit(request)

    def run(self, admitted: Sequence[Request]) -> Generator[tuple[int, list[Update]], None, None]:
        """Yields a request's index with its next updates. An error, or closing the generator, aborts the rest."""
        call = _Call({uuid.uuid4().hex: request for request in admitted})
        unfinished = {id: index for index, id in enumerate(call.requests)}
        try:
            self._notify(call)
            if self._failure or not self._thread.is_alive():
                raise EngineError(self._failure or "An LLM does not survive a fork. Make it in the child process.")
            while unfinished:
                arrival = call.arrivals.get()
                if isinstance(arrival, EngineError):
                    raise arrival
                last = arrival[-1]
                if last.error:
                    raise (RequestError if last.mistake else EngineError)(last.error)
                index = unfinished.pop(last.id) if last.finish_reason else unfinished[last.id]
                yield index, arrival
        finally:
            call.is_over = True
            self._notify(call)

    def close(self) -> None:
        """Ends the engine's processes, and fails the calls that are still live."""
        self._is_closing = True
        os.eventfd_write(self._wake_up, 1)
        if threading.current_thread() is not self._thread:  # The garbage collector may call this from it.
            self._thread.join()

    def _notify(self, call: _Call) -> None:
        if not self._failure:
            self._changed.put(call)
            os.eventfd_write(self._wake_up, 1)

    def _serve(self) -> None:
        failure = "The engine's thread has failed; see its output above."
        try:
            while True:
                with suppress(BlockingIOError):
                    os.eventfd_read(self._wake_up)
                if self._is_closing:
                    break
                while not self._changed.empty():
                    self._apply(self._changed.get())
                self._deliver(self._supervisor.poll(also=[self._wake_up]))
            failure = _CLOSED
        except EngineError as error:
            failure = str(error)
        finally:
            self._failure = failure  # First: a later call sees it, and an earlier one is failed below.
            calls = set(self._calls.values())
            while not self._changed.empty():
                calls.add(self._changed.get())
            for call in calls:
                call.arrivals.put(EngineError(failure))
            self._supervisor.close()

    def _apply(self, call: _Call) -> None:
        for id, request in call.requests.items():
            if not call.is_over:
                self._calls[id] = call
                try:
                    self._supervisor.submit(id, request)
                except RequestError as error:  # The engine has changed since it was admitted.
                    self._deliver([Update(id, error=str(error), mistake=True)])
            elif self._calls.pop(id, None):
                self._supervisor.abort(id)

    def _deliver(self, updates: list[Update]) -> None:
        by_request: dict[str, list[Update]] = defaultdict(list)
        for update in updates:
            by_request[update.id].append(update)
        for id, own in by_request.items():
            self._calls[id].arrivals.put(own)
            if own[-1].finish_reason or own[-1].error:
                del self._calls[id]

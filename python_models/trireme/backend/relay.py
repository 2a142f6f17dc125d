"""Carries requests to the engine and its tokens back to Triton, on a thread of its own."""

import logging
import math
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import msgspec

from trireme.backend.cancel import CancelInbox
from trireme.backend.common import FINAL, bytes_response
from trireme.backend.metrics import Metrics
from trireme.backend.wire import Progress, Tokenized
from trireme.engine.messages import Update
from trireme.engine.supervisor import Supervisor
from trireme.errors import EngineError, RequestError

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.25  # Only by responding do we learn that a client has left.
_METRICS_SECONDS = 0.05


@dataclass
class _Stream:
    sender: Any
    tokenized: Tokenized
    unsent: Progress
    arrived: float = field(default_factory=time.monotonic)
    due: float = field(default_factory=lambda: time.monotonic() + _HEARTBEAT_SECONDS)  # The next response.
    first_token: float = 0.0
    tokens: int = 0


class Relay:
    def __init__(self, engine: Supervisor, metrics: Metrics, capacity: int) -> None:
        self._engine = engine
        self._metrics = metrics
        self._capacity = capacity
        self._streams: dict[str, _Stream] = {}
        self._arrivals: SimpleQueue[_Stream | None] = SimpleQueue()
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._cancels = CancelInbox()
        self._tokens = 0
        self._metrics_due = math.inf
        self.failure = ""  # Why no more requests can be served.
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)
        self._thread.start()

    def add(self, sender: Any, tokenized: Tokenized) -> None:
        self._arrivals.put(_Stream(sender, tokenized, Progress(self._cancels.new_id(), tokenized)))
        os.eventfd_write(self._wakeup, 1)

    def close(self) -> None:
        self._arrivals.put(None)
        os.eventfd_write(self._wakeup, 1)
        self._thread.join()
        self._cancels.close()
        os.close(self._wakeup)

    def _run(self) -> None:
        try:
            while self._turn():
                pass
            self._give_up("The server is shutting down. Send the request again later.")
        except Exception as error:
            log.critical("%s", error, exc_info=not isinstance(error, EngineError))
            self._give_up(f"The engine is down, and the server must be restarted. {error}")
            while stream := self._arrivals.get():
                self._admit(stream)

    def _turn(self) -> bool:
        """Waits for anything to happen, and deals with it. Returns False when closed."""
        due = min([self._metrics_due, *(stream.due for stream in self._streams.values())])
        timeout = None if due == math.inf else max(due - time.monotonic(), 0)
        for update in self._engine.poll(timeout, [self._wakeup, self._cancels]):
            self._record(update)
        for id in self._cancels.drain():
            if id in self._streams:
                self._engine.abort(id)
                self._fail(self._streams[id], "The request was cancelled.", "CANCELLED")
        with suppress(BlockingIOError):
            os.eventfd_read(self._wakeup)
        while not self._arrivals.empty():
            if (arrival := self._arrivals.get()) is None:
                return False
            self._admit(arrival)
        now = time.monotonic()
        for stream in self._streams.values():
            if stream.due <= now:
                self._send(stream)
        if now >= self._metrics_due or not self._streams:
            self._show_metrics()
        else:
            self._metrics_due = min(self._metrics_due, now + _METRICS_SECONDS)
        return True

    def _admit(self, stream: _Stream) -> None:
        if self.failure:
            return self._fail(stream, self.failure, "UNAVAILABLE")
        if len(self._streams) >= self._capacity:
            message = f"The server is at its max_concurrent_requests of {self._capacity}. Try again later."
            return self._fail(stream, message, "UNAVAILABLE")
        try:
            request = self._engine.admit(stream.tokenized.request)
        except RequestError as error:
            return self._fail(stream, str(error), "INVALID_ARG")
        self._streams[stream.unsent.id] = stream
        self._engine.submit(stream.unsent.id, request)
        if stream.tokenized.unary:
            self._send(stream)  # Until its first response, a call between models holds one of Triton's threads.

    def _record(self, update: Update) -> None:
        stream, now = self._streams[update.id], time.monotonic()
        if update.token is None:
            return self._fail(stream, update.error, "INTERNAL")
        stream.unsent.tokens.append(update.token)
        stream.unsent.prompt_logprobs += update.prompt_logprobs
        if stream.tokenized.request.fields.stream:
            stream.due = now  # The engine has already let tokens wait for company.
        stream.tokens += 1
        self._tokens += 1
        if update.queue_seconds is not None:
            stream.first_token = now
            self._metrics.queue_time.observe(update.queue_seconds)
            self._metrics.first_token.observe(now - stream.arrived)
        if update.finish_reason:
            if stream.tokens > 1:
                self._metrics.per_token.observe((now - stream.first_token) / (stream.tokens - 1))
            self._show_metrics()  # So that a client that has its answer finds it counted.
            stream.unsent.finish_reason = update.finish_reason
            self._end(stream)

    def _send(self, stream: _Stream) -> None:
        progress, id = stream.unsent, stream.unsent.id
        if stream.tokenized.request.fields.stream:
            stream.unsent = Progress(id)
        else:
            progress, stream.unsent.start = Progress(id, progress.start), None
        stream.sender.send(bytes_response("progress", msgspec.msgpack.encode(progress)))
        stream.due = time.monotonic() + _HEARTBEAT_SECONDS

    def _fail(self, stream: _Stream, message: str, code: Any) -> None:
        stream.unsent.error, stream.unsent.error_code = message, code
        self._end(stream)

    def _end(self, stream: _Stream) -> None:
        self._streams.pop(stream.unsent.id, None)
        stream.sender.send(bytes_response("progress", msgspec.msgpack.encode(stream.unsent)), flags=FINAL)

    def _give_up(self, failure: str) -> None:
        self.failure = failure
        self._engine.close()
        for stream in list(self._streams.values()):
            self._fail(stream, failure, "UNAVAILABLE")

    def _show_metrics(self) -> None:
        metrics, load = self._metrics, self._engine.load
        metrics.show(metrics.running, load.running)
        metrics.show(metrics.waiting, load.waiting)
        metrics.show(metrics.cache_usage, load.cache_usage)
        metrics.show(metrics.tokens, self._tokens)
        metrics.show(metrics.restarts, self._engine.restarts)
        self._metrics_due = math.inf

"""Carries requests to the engine and its tokens back to Triton, on a thread of its own."""

import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import msgspec

from trireme.backend.cancel import CancelInbox
from trireme.backend.drain import Drain
from trireme.backend.metrics import Metrics
from trireme.backend.tensors import FINAL, bytes_response, send
from trireme.backend.wire import Progress, Question, Tokenized
from trireme.config import callers
from trireme.config.errors import EngineError, RequestError
from trireme.engine.messages import Update
from trireme.preflight.setup import Setup
from trireme.runtime.supervisor import Supervisor

log = logging.getLogger(__name__)

# Only by responding do we learn that a client has left. Each response costs, so a crowd's are spaced out.
_HEARTBEAT_SECONDS, _HEARTBEATS_A_SECOND = 0.25, 64
_UPKEEP_SECONDS = 0.05
_STOPPING = "The server is shutting down. Send the request again later."


@dataclass
class _Stream:
    sender: Any
    tokenized: Tokenized
    unsent: Progress
    arrived: float = field(default_factory=time.monotonic)
    responded: float = field(default_factory=time.monotonic)
    first_token: float = 0.0
    tokens: int = 0


class Relay:
    def __init__(
        self, engine: Supervisor, setup: Setup, metrics: Metrics, drain: Drain, on_failure: Callable[[], None]
    ) -> None:
        self._engine, self._setup, self._metrics, self._drain = engine, setup, metrics, drain
        self._on_failure = on_failure
        self._streams: OrderedDict[str, _Stream] = OrderedDict()  # The longest without a response first.
        self._arrivals: SimpleQueue[tuple[Any, Tokenized | Question] | None] = SimpleQueue()
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._cancels = CancelInbox()
        self._tokens = 0
        self._upkeep_due: float | None = None
        self._heartbeat = 0.0
        self.failure = ""  # Why no more requests can be served.
        self._show_metrics()
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)
        self._thread.start()

    def add(self, sender: Any, message: Tokenized | Question) -> None:
        self._arrivals.put((sender, message))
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
            self._give_up(_STOPPING)
        except Exception as error:
            self._give_up(f"The engine is down, and the server must be restarted. {error}")
            log.critical("%s", error, exc_info=not isinstance(error, EngineError))
            self._on_failure()
            while arrival := self._arrivals.get():
                self._take(*arrival)

    def _turn(self) -> bool:
        """Waits for anything to happen, and deals with it. Returns False when closed."""
        due = min(filter(None, (self._upkeep_due, self._heartbeat_due())), default=None)
        updates = self._engine.poll(due and max(due - time.monotonic(), 0), [self._wakeup, self._cancels])
        for update in updates:
            self._record(update)
        for id in dict.fromkeys(update.id for update in updates):  # The engine has already let them wait for company.
            if id in self._streams and self._streams[id].tokenized.request.params.stream:
                self._send(self._streams[id])
        for id in self._cancels.drain():
            if id in self._streams:
                self._abort(id, "The request was cancelled.", "CANCELLED")
        with suppress(BlockingIOError):
            os.eventfd_read(self._wakeup)
        for _ in range(self._arrivals.qsize()):
            if (arrival := self._arrivals.get()) is None:
                return False
            self._take(*arrival)
        now = time.monotonic()
        if (due := self._heartbeat_due()) and due <= now:
            self._heartbeat = now
            self._send(next(iter(self._streams.values())))
        if not self._streams or (self._upkeep_due and now >= self._upkeep_due):
            self._keep_up()
        elif not self._upkeep_due:
            self._upkeep_due = now + _UPKEEP_SECONDS
        return True

    def _heartbeat_due(self) -> float | None:
        if oldest := next(iter(self._streams.values()), None):
            return max(oldest.responded + _HEARTBEAT_SECONDS, self._heartbeat + 1 / _HEARTBEATS_A_SECOND)
        return None

    def _keep_up(self) -> None:
        if self._streams and (left := self._drain.seconds_left()) is not None and left <= 0:
            for id in list(self._streams):
                self._abort(id, _STOPPING, "UNAVAILABLE")
        self._show_metrics()
        self._upkeep_due = None

    def _take(self, sender: Any, message: Tokenized | Question) -> None:
        if isinstance(message, Tokenized):
            return self._admit(_Stream(sender, message, Progress(self._cancels.new_id(), message)))
        answer = Progress("", answer=message.answer or msgspec.json.encode(self._status()))
        send(sender, _response(answer), FINAL, "status")

    def _status(self) -> dict[str, Any]:
        base, options = self._setup.bundle.base, self._setup.options
        trouble = "The engine is restarting." if self._engine.restarting else ""
        return {
            "trouble": self._refusal() or trouble,
            "model_id": options.model_id,
            "model_sha": base.folder.name if base.repo else None,
            "max_concurrent_requests": options.max_concurrent_requests,
            "limits": self._engine.limits,
            "running": self._running(),
            "waiting": len(self._streams) - self._running(),
        }

    def _refusal(self) -> str:
        return self.failure or ("" if self._drain.seconds_left() is None else _STOPPING)

    def _admit(self, stream: _Stream) -> None:
        if refusal := self._refusal():
            return self._fail(stream, refusal, "UNAVAILABLE")
        if len(self._streams) >= (capacity := self._setup.options.max_concurrent_requests):
            return self._fail(stream, callers.overloaded(capacity), "UNAVAILABLE")
        try:
            request = self._engine.admit(stream.tokenized.request)
        except RequestError as error:
            return self._fail(stream, str(error), "INVALID_ARG")
        self._streams[stream.unsent.id] = stream
        self._engine.submit(stream.unsent.id, request)
        if stream.tokenized.caller == "unary":
            self._send(stream)  # Until its first response, a call between models holds one of Triton's threads.

    def _record(self, update: Update) -> None:
        stream, now = self._streams[update.id], time.monotonic()
        if update.token is None:
            return self._fail(stream, update.error, "INVALID_ARG" if update.mistake else "INTERNAL")
        stream.unsent.tokens.append(update.token)
        stream.unsent.prompt_logprobs += update.prompt_logprobs
        stream.tokens += 1
        self._tokens += 1
        if update.queue_seconds is not None:
            stream.first_token, stream.unsent.queue_seconds = now, update.queue_seconds
            self._metrics.queue_time.observe(update.queue_seconds)
            self._metrics.first_token.observe(now - stream.arrived)
        if update.finish_reason:
            if stream.tokens > 1:
                self._metrics.per_token.observe((now - stream.first_token) / (stream.tokens - 1))
            del self._streams[update.id]
            self._show_metrics()  # So that a client that has its answer finds it counted.
            stream.unsent.finish_reason = update.finish_reason
            _respond(stream, stream.unsent, FINAL)

    def _send(self, stream: _Stream) -> None:
        progress, id = stream.unsent, stream.unsent.id
        if stream.tokenized.request.params.stream:
            stream.unsent = Progress(id)
        else:
            progress, stream.unsent.start = Progress(id, progress.start), None
        if _respond(stream, progress):
            stream.responded = time.monotonic()
            self._streams.move_to_end(id)
        else:
            self._engine.abort(id)
            del self._streams[id]

    def _abort(self, id: str, message: str, code: str) -> None:
        self._engine.abort(id)
        self._fail(self._streams[id], message, code)

    def _fail(self, stream: _Stream, message: str, code: Any) -> None:
        self._streams.pop(stream.unsent.id, None)
        stream.unsent.error, stream.unsent.error_code = message, code
        _respond(stream, stream.unsent, FINAL)

    def _give_up(self, failure: str) -> None:
        self.failure = failure
        self._engine.close()
        for stream in list(self._streams.values()):
            self._fail(stream, failure, "UNAVAILABLE")
        self._show_metrics()

    def _running(self) -> int:
        return min(self._engine.load.running, len(self._streams))

    def _show_metrics(self) -> None:
        metrics = self._metrics
        metrics.show(metrics.up, not (self.failure or self._engine.restarting))
        metrics.show(metrics.waiting, len(self._streams) - self._running())
        metrics.show(metrics.running, self._running())
        metrics.show(metrics.cache_usage, self._engine.load.cache_usage)
        metrics.show(metrics.tokens, self._tokens)
        metrics.show(metrics.restarts, self._engine.restarts)


def _respond(stream: _Stream, progress: Progress, flags: int = 0) -> bool:
    return send(stream.sender, _response(progress), flags, stream.tokenized.caller)


def _response(progress: Progress) -> Any:
    return bytes_response("progress", msgspec.msgpack.encode(progress))

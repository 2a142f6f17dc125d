"""The event loop of `llm`: submits Triton's requests to the engine, and gives the engine's tokens to the Dispatcher."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

import msgspec

from trireme.backend.dispatcher import Delivery, Dispatcher, send_to_detokenizer
from trireme.backend.drain import Drain
from trireme.backend.metrics import Metrics
from trireme.backend.tensors import FINAL, ResponseSender
from trireme.backend.wire import Progress, Refusal, Reply, StatusQuery, Tokenized, ToLlm
from trireme.config.callers import ErrorCode, Status, overloaded
from trireme.config.errors import EngineError, RequestError
from trireme.engine.messages import Update
from trireme.preflight.setup import Setup
from trireme.runtime.supervisor import Supervisor

log = logging.getLogger(__name__)

_HOUSEKEEPING_SECONDS = 0.05  # How often a busy relay publishes its metrics and looks at the shutdown's deadline.
_STOPPING = "The server is shutting down. Send the request again later."


@dataclass
class _Stream:
    """A request that the engine is working on. Times are time.monotonic()'s."""

    delivery: Delivery
    arrived_at: float = field(default_factory=time.monotonic)
    first_token_at: float = 0.0
    generated_tokens: int = 0

    @property
    def id(self) -> str:
        return self.delivery.id


class Relay:
    """Runs on a thread of its own, which alone touches the engine. Other threads call only add() and close()."""

    def __init__(
        self, engine: Supervisor, setup: Setup, metrics: Metrics, drain: Drain, on_failure: Callable[[], None]
    ) -> None:
        """`on_failure` is called once, if the engine is down for good."""
        self.failure = ""  # Why no more requests can be served.
        self._engine = engine
        self._setup = setup
        self._metrics = metrics
        self._drain = drain
        self._on_failure = on_failure
        self._streams: dict[str, _Stream] = {}
        self._arrivals: SimpleQueue[tuple[ResponseSender, ToLlm] | None] = SimpleQueue()  # None means "close".
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)  # Interrupts the wait for the engine.
        self._dispatcher = Dispatcher()
        self._generated_tokens = 0
        self._housekeeping_due: float | None = None
        self._publish_metrics()
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)
        self._thread.start()

    def add(self, sender: ResponseSender, message: ToLlm) -> None:
        self._arrivals.put((sender, message))
        os.eventfd_write(self._wakeup, 1)

    def close(self) -> None:
        """Fails the live requests, and ends the engine."""
        self._arrivals.put(None)
        os.eventfd_write(self._wakeup, 1)
        self._thread.join()
        self._metrics.clear_gauges()
        os.close(self._wakeup)

    # The loop.

    def _run(self) -> None:
        try:
            while self._run_once():
                pass
            self._shut_down(_STOPPING)
        except Exception as error:
            self._shut_down(f"The engine is down, and the server must be restarted. {error}")
            log.critical("%s", error, exc_info=not isinstance(error, EngineError))
            self._on_failure()
            while arrival := self._arrivals.get():  # Each is now refused, with the reason.
                self._accept(*arrival)

    def _run_once(self) -> bool:
        """Waits for tokens, a request, a message on a link or a timer, and handles it. Returns False once closed."""
        for update in self._engine.poll(self._seconds_to_next_timer(), [self._wakeup, self._dispatcher]):
            self._record(update)
        for id in self._dispatcher.poll():
            self._cancel(id)
        with suppress(BlockingIOError):
            os.eventfd_read(self._wakeup)
        for _ in range(self._arrivals.qsize()):
            arrival = self._arrivals.get()
            if arrival is None:
                return False
            self._accept(*arrival)
        self._dispatcher.flush()
        self._keep_house()
        return True

    def _seconds_to_next_timer(self) -> float | None:
        timers = [due for due in (self._housekeeping_due, self._dispatcher.next_timer()) if due is not None]
        return max(min(timers) - time.monotonic(), 0) if timers else None

    def _keep_house(self) -> None:
        now = time.monotonic()
        if not self._streams or (self._housekeeping_due is not None and self._housekeeping_due <= now):
            self._abort_if_drained()
            self._publish_metrics()
            self._housekeeping_due = None
        elif self._housekeeping_due is None:
            self._housekeeping_due = now + _HOUSEKEEPING_SECONDS

    # From Triton to the engine.

    def _accept(self, sender: ResponseSender, message: ToLlm) -> None:
        match message:
            case Tokenized():
                if refusal := self._submit(sender, message):
                    send_to_detokenizer(sender, refusal, FINAL, message.caller)
            case StatusQuery():
                send_to_detokenizer(sender, Reply(msgspec.json.encode(self._status()).decode()), FINAL, "status")
            case Reply():
                send_to_detokenizer(sender, message, FINAL, "status")

    def _submit(self, sender: ResponseSender, message: Tokenized) -> Refusal | None:
        if reason := self._reason_to_refuse():
            return Refusal(reason, "UNAVAILABLE", message.caller)
        capacity = self._setup.max_concurrent_requests
        if len(self._streams) >= capacity:
            return Refusal(overloaded(capacity), "UNAVAILABLE", message.caller)
        try:
            request = self._engine.admit(message.request)
        except RequestError as error:
            return Refusal(str(error), "INVALID_ARG", message.caller)
        stream = _Stream(self._dispatcher.open(sender, message))
        self._streams[stream.id] = stream
        self._engine.submit(stream.id, request)
        return None

    def _reason_to_refuse(self) -> str:
        """Empty while new requests are taken."""
        if self.failure:
            return self.failure
        return "" if self._drain.seconds_left() is None else _STOPPING

    # From the engine to `detokenizer`.

    def _record(self, update: Update) -> None:
        stream = self._streams[update.id]
        if update.token is None:
            return self._fail(stream, update.error, "INVALID_ARG" if update.mistake else "INTERNAL")
        progress = self._dispatcher.next_progress(stream.delivery)
        progress.tokens.append(update.token)
        stream.generated_tokens += 1
        self._generated_tokens += 1
        if update.queue_seconds is not None:  # It is the first token.
            stream.first_token_at = time.monotonic()
            progress.prompt_logprobs = update.prompt_logprobs
            progress.queue_seconds = update.queue_seconds
            progress.cached_tokens = update.cached_tokens
            self._metrics.queue_time.observe(update.queue_seconds)
            self._metrics.first_token.observe(stream.first_token_at - stream.arrived_at)
        if update.finish_reason:
            self._finish(stream, progress, update.finish_reason)

    # The ways in which a request ends.

    def _finish(self, stream: _Stream, last: Progress, finish_reason: str) -> None:
        if stream.generated_tokens > 1:
            decode_seconds = time.monotonic() - stream.first_token_at
            self._metrics.per_token.observe(decode_seconds / (stream.generated_tokens - 1))
        del self._streams[stream.id]
        self._publish_metrics()  # Before the response, so that a client that has its answer finds it counted.
        last.finish_reason = finish_reason
        self._dispatcher.end(stream.delivery)

    def _fail(self, stream: _Stream, message: str, code: ErrorCode) -> None:
        """Sends the error for a request that the engine no longer holds."""
        del self._streams[stream.id]
        last = self._dispatcher.next_progress(stream.delivery)
        last.error = message
        last.error_code = code
        self._dispatcher.end(stream.delivery)

    def _abort(self, stream: _Stream, message: str, code: ErrorCode) -> None:
        self._engine.abort(stream.id)
        self._fail(stream, message, code)

    def _cancel(self, id: str) -> None:
        if stream := self._streams.get(id):
            self._abort(stream, "The request was cancelled.", "CANCELLED")

    def _abort_if_drained(self) -> None:
        """Ends the requests that are still live when a graceful shutdown's time is up."""
        seconds_left = self._drain.seconds_left() if self._streams else None
        if seconds_left is not None and seconds_left <= 0:
            for stream in list(self._streams.values()):
                self._abort(stream, _STOPPING, "UNAVAILABLE")
            self._dispatcher.flush()

    def _shut_down(self, reason: str) -> None:
        self.failure = reason
        self._engine.close()
        for stream in list(self._streams.values()):
            self._fail(stream, reason, "UNAVAILABLE")
        self._dispatcher.close()
        self._publish_metrics()

    # Status and metrics.

    def _status(self) -> Status:
        source = self._setup.bundle.base
        running = self._running_count()
        return Status(
            trouble=self._reason_to_refuse() or ("The engine is restarting." if self._engine.restarting else ""),
            model_id=self._setup.options.model_id,
            model_sha=source.folder.name if source.repo else None,  # The Hub's cache names a snapshot by its commit.
            max_concurrent_requests=self._setup.max_concurrent_requests,
            limits=self._engine.limits,
            sampling_defaults=self._setup.sampling_defaults,
            running=running,
            waiting=len(self._streams) - running,
        )

    def _running_count(self) -> int:
        """The engine's count is from its last step, and may include requests that have been aborted since."""
        return min(self._engine.load.running, len(self._streams))

    def _publish_metrics(self) -> None:
        metrics = self._metrics
        running = self._running_count()
        metrics.publish(metrics.up, not (self.failure or self._engine.restarting))
        metrics.publish(metrics.waiting, len(self._streams) - running)
        metrics.publish(metrics.running, running)
        metrics.publish(metrics.cache_usage, self._engine.load.cache_usage)
        metrics.publish(metrics.snapshots, self._engine.load.snapshots)
        metrics.publish(metrics.tokens, self._generated_tokens)
        metrics.publish(metrics.restarts, self._engine.restarts)

"""The event loop of `llm`: submits Triton's requests to the engine, and gives the engine's tokens to the Dispatcher."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

import msgspec

from trireme.backend.relay.dispatcher import Dispatcher, send_to_detokenizer
from trireme.backend.relay.drain import Drain
from trireme.backend.relay.metrics import Metrics
from trireme.backend.relay.stream import Stream
from trireme.backend.request_log import MOST_ID_CHARACTERS, RequestRecord
from trireme.backend.tensors import FINAL, ResponseSender
from trireme.backend.wire import ChangeAdapters, Progress, Refusal, Reply, StatusQuery, Tokenized, ToLlm
from trireme.config.callers import NO_ADAPTER_UPDATES, PUBLIC_CALLERS, AdapterUpdate, ErrorCode, Status, overloaded
from trireme.config.errors import EngineError, RequestError
from trireme.engine.messages import Update
from trireme.preflight.setup import Setup
from trireme.runtime.supervisor import Supervisor

log = logging.getLogger(__name__)

# How often a busy relay publishes its metrics and looks at the shutdown's deadline. `trireme serve` drains by those
# metrics, so this must stay under its first wait.
_HOUSEKEEPING_SECONDS = 0.05
_STOPPING = "The server is shutting down. Send the request again later."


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
        self._streams: dict[str, Stream] = {}
        self._arrivals: SimpleQueue[tuple[ResponseSender, ToLlm] | None] = SimpleQueue()  # None means "close".
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)  # Interrupts the wait for the engine.
        self._dispatcher = Dispatcher()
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
                    self._log(message, failure=refusal.error_code)
                    send_to_detokenizer(sender, refusal, FINAL, message.caller)
            case StatusQuery():
                self._send_status(sender)
            case ChangeAdapters(update):
                if refusal := self._change_adapters(sender, update):
                    send_to_detokenizer(sender, refusal, FINAL, refusal.caller)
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
        if request.images:  # Only the engine needs them.
            message.request = replace(message.request, images=())
        stream = Stream(self._dispatcher.open(sender, message), message)
        self._streams[stream.id] = stream
        self._engine.submit(stream.id, request)
        return None

    def _change_adapters(self, sender: ResponseSender, update: AdapterUpdate) -> Refusal | None:
        if not self._setup.options.allow_adapter_updates:
            return Refusal(NO_ADAPTER_UPDATES, "INVALID_ARG", "adapters")
        if reason := self._reason_to_refuse():
            return Refusal(reason, "UNAVAILABLE", "adapters")
        if update.action == "load":
            change = self._engine.load_adapter(update.lora_name, update.lora_path)
        else:
            change = self._engine.unload_adapter(update.lora_name)
        change.add_done_callback(partial(self._on_adapters_changed, sender))  # The engine calls it on this thread.
        return None

    def _on_adapters_changed(self, sender: ResponseSender, change: Future[None]) -> None:
        if error := change.exception():
            code: ErrorCode = "INVALID_ARG" if isinstance(error, RequestError) else "UNAVAILABLE"
            send_to_detokenizer(sender, Refusal(str(error), code, "adapters"), FINAL, "adapters")
        else:
            self._send_status(sender)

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
        self._metrics.count_token(stream.adapter)
        if update.queue_seconds is not None:  # It is the first token.
            stream.first_token_at = time.monotonic()
            stream.queue_seconds = update.queue_seconds
            stream.cached_tokens = update.cached_tokens
            progress.prompt_logprobs = update.prompt_logprobs
            progress.queue_seconds = update.queue_seconds
            progress.cached_tokens = update.cached_tokens
            self._metrics.count_first_token(stream)
        if update.finish_reason:
            self._finish(stream, progress, update.finish_reason)

    # The ways in which a request ends.

    def _finish(self, stream: Stream, last: Progress, finish_reason: str) -> None:
        self._metrics.count_finished(stream)
        del self._streams[stream.id]
        self._publish_metrics()  # Before the response, so that a client that has its answer finds it counted.
        self._log(stream.start, stream, finish_reason)
        last.finish_reason = finish_reason
        last.times = stream.times()
        self._dispatcher.end(stream.delivery)

    def _fail(self, stream: Stream, message: str, code: ErrorCode) -> None:
        """Sends the error for a request that the engine no longer holds."""
        del self._streams[stream.id]
        self._log(stream.start, stream, failure=code)
        last = self._dispatcher.next_progress(stream.delivery)
        last.error = message
        last.error_code = code
        self._dispatcher.end(stream.delivery)

    def _abort(self, stream: Stream, message: str, code: ErrorCode) -> None:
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

    # The log, the status and the metrics.

    def _log(self, start: Tokenized, stream: Stream | None = None, finish_reason: str = "", failure: str = "") -> None:
        if start.caller not in PUBLIC_CALLERS or self._setup.options.disable_log_requests:
            return
        record = RequestRecord(
            start.request_id,
            "triton",
            model=self._setup.options.model_id,
            adapter=start.request.params.adapter_id[:MOST_ID_CHARACTERS],
            prompt_tokens=len(start.request.prompt),
            finish_reason=finish_reason,
            failure=failure,
            prompt=start.logged_prompt,
        )
        if stream:
            stream.describe(record)
        record.write()

    def _send_status(self, sender: ResponseSender) -> None:
        send_to_detokenizer(sender, Reply(msgspec.json.encode(self._status()).decode()), FINAL, "status")

    def _status(self) -> Status:
        source = self._setup.bundle.base
        running = self._running_count()
        adapted = [stream for stream in self._streams.values() if stream.adapter]
        return Status(
            trouble=self._reason_to_refuse() or ("The engine is restarting." if self._engine.restarting else ""),
            model_id=self._setup.options.model_id,
            model_sha=source.folder.name if source.repo else None,  # The Hub's cache names a snapshot by its commit.
            max_concurrent_requests=self._setup.max_concurrent_requests,
            limits=self._engine.limits,
            sampling_defaults=self._setup.sampling_defaults,
            running=running,
            waiting=len(self._streams) - running,
            cache_usage=self._engine.load.cache_usage,
            running_adapters=tuple(sorted({stream.adapter for stream in adapted if stream.generated_tokens})),
            waiting_adapters=tuple(sorted({stream.adapter for stream in adapted if not stream.generated_tokens})),
            allows_adapter_updates=self._setup.options.allow_adapter_updates,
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
        metrics.count_engine_work(self._engine.load)
        metrics.publish_counts()
        metrics.publish(metrics.restarts, self._engine.restarts)

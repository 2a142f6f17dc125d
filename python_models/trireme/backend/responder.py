"""The event loop of `detokenizer`: takes tokens from its link to `llm`, and sends each request its responses."""

from __future__ import annotations  # Triton adds its classes to pb_utils only after it has imported this module.

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import triton_python_backend_utils as pb_utils

from trireme.backend.link import Link
from trireme.backend.outputs import PublicOutputs, gateway_response, heartbeat_response
from trireme.backend.tensors import FINAL, ResponseSender, error_response, send
from trireme.backend.wire import Ack, Cancel, Open, Progress, Pull, Tokenized
from trireme.text.answer import Answer
from trireme.text.tokenizer import Tokenizer

LLM_STOPPED = "The model llm has stopped. Send the request again later."
_QUICK_TOKENS = 1024


@dataclass
class _Stream:
    """A client's request that is being answered."""

    sender: ResponseSender
    answer: Answer
    start: Tokenized
    cached_tokens: int = 0
    is_closed: bool = False
    in_background: Future[None] | None = None  # Its latest response that was left to the other thread.


class Responder:
    """Runs on a thread of its own, until the link ends."""

    def __init__(self, link: Link, tokenizer: Tokenizer, outputs: PublicOutputs) -> None:
        self._link = link
        self._tokenizer = tokenizer
        self._outputs = outputs
        self._streams: dict[str, _Stream] = {}
        # For large responses, so that other streams do not wait for them. One thread keeps a stream's in order.
        self._background = ThreadPoolExecutor(1)
        self._thread = threading.Thread(target=self._run, name="responder", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def open(self, sender: ResponseSender, message: Open, is_cancelled: bool) -> None:
        """Keeps the sender, and asks `llm` for the request's tokens."""
        id, start = message.id, message.start
        try:
            stream = _Stream(sender, Answer(self._tokenizer, start.request), start)
        except (ValueError, OverflowError) as error:
            send(sender, bad_input_response(error), FINAL)
            self.acknowledge(id, cancel=True)
            return
        if start.caller == "unary":  # A call between models holds one of Triton's threads until its first response.
            stream.is_closed = not send(sender, heartbeat_response(id), caller=start.caller)
        self._streams[id] = stream
        if not self.acknowledge(id, cancel=is_cancelled or stream.is_closed) and self._streams.pop(id, None):
            self._respond(stream, _stopped(id))

    def acknowledge(self, id: str, cancel: bool) -> bool:
        """Tells `llm` that an Open or a Heartbeat has been handled. Returns False if it has stopped."""
        if cancel:
            self._link.send(Cancel(id))
        return self._link.send(Ack(id))

    def close(self) -> None:
        """Fails the live requests."""
        self._link.stop_receiving()
        self._thread.join()

    def _run(self) -> None:
        try:
            while (message := self._link.receive_progress()) is not None:
                for progress in message:
                    self._handle(progress)
                self._link.send(Pull())
        finally:
            self._link.close()
            self._background.shutdown()
            with suppress(KeyError):
                while True:
                    id, stream = self._streams.popitem()
                    self._respond(stream, _stopped(id))

    def _handle(self, progress: Progress) -> None:
        stream = self._streams.pop(progress.id, None) if progress.is_last else self._streams.get(progress.id)
        if stream is None:
            return
        is_behind = stream.in_background is not None and not stream.in_background.done()
        if is_behind or _is_large(stream.start, progress):
            stream.in_background = self._background.submit(self._respond, stream, progress, may_be_large=True)
        else:
            self._respond(stream, progress)

    def _respond(self, stream: _Stream, progress: Progress, may_be_large: bool = False) -> None:
        if stream.is_closed:
            return
        caller = stream.start.caller
        response, failure = None, None
        try:
            response = self._text_response(stream, progress)
        except (ValueError, OverflowError, IndexError) as error:
            failure = bad_input_response(error)
        except BaseException as error:  # A Rust panic is no Exception. In a thread, it would leave the client waiting.
            failure = error_response(f"The detokenizer failed: {type(error).__name__}: {error}", "INTERNAL", caller)
        if progress.error and progress.error_code != "CANCELLED":  # Nobody is left to read that one.
            failure = error_response(progress.error, progress.error_code, caller)

        if failure is not None:
            if response is None or send(stream.sender, response, caller=caller):
                send(stream.sender, failure, FINAL, caller)
            stream.is_closed = True
        else:
            sent = send(stream.sender, response, FINAL if progress.is_last else 0, caller, may_be_large)
            stream.is_closed = progress.is_last or not sent
        if stream.is_closed and not progress.is_last:  # Triton would not tell `llm`, which would go on generating.
            self._link.send(Cancel(progress.id))

    def _text_response(self, stream: _Stream, progress: Progress) -> pb_utils.InferenceResponse | None:
        start = stream.start
        # A request that is not streamed gets exactly one response, so it gets no partial text before an error.
        if not progress.tokens or (progress.error and not start.request.params.stream):
            return None
        ending = progress.finish_reason or progress.error
        delta = stream.answer.extend(progress.tokens, progress.prompt_logprobs, ending)
        if start.caller == "gateway":
            return gateway_response(delta, start, progress)
        stream.cached_tokens += progress.cached_tokens
        return self._outputs.response(delta, start, progress.finish_reason, stream.cached_tokens)


def bad_input_response(error: Exception) -> pb_utils.InferenceResponse:
    return error_response(f"progress is not llm's output ({error}). Call the model ensemble instead.", "INVALID_ARG")


def _stopped(id: str) -> Progress:
    return Progress(id, error=LLM_STOPPED, error_code="UNAVAILABLE")


def _is_large(start: Tokenized, progress: Progress) -> bool:
    """Whether its response has to describe many tokens, alternatives included."""
    params = start.request.params
    tokens = len(progress.tokens)
    if progress.is_first and (params.return_prompt_log_probs or not params.exclude_input_in_output or start.with_ids):
        tokens += len(start.request.prompt)
    return tokens * (1 + params.top_logprobs) > _QUICK_TOKENS

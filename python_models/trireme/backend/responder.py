"""The event loop of `detokenizer`: takes tokens from its link to `llm`, and sends each request its responses."""

from __future__ import annotations  # Triton adds its classes to pb_utils only after it has imported this module.

import threading
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import triton_python_backend_utils as pb_utils

from trireme import host
from trireme.backend.gateway_wire import PackedResponse
from trireme.backend.link import Link
from trireme.backend.outputs import PublicOutputs, bundle_response, heartbeat_response, pack
from trireme.backend.tensors import FINAL, ResponseSender, error_response, send
from trireme.backend.wire import Ack, Cancel, Open, Progress, Pull, Tokenized
from trireme.config.callers import ErrorCode, with_code
from trireme.text.answer import Answer, AnswerDelta
from trireme.text.tokenizer import Tokenizer

LLM_STOPPED = "The model llm has stopped. Send the request again later."
_QUICK_TOKENS = 1024
_ALREADY_OPEN = "progress opens a request that is open already. Call the model ensemble instead."
_BUNDLE_FAILED = f"Triton could not take the response. {host.MORE_SHARED_MEMORY}"


@dataclass
class _Stream:
    """A client's request that is being answered."""

    id: str
    sender: ResponseSender
    answer: Answer
    start: Tokenized
    cached_tokens: int = 0
    packed_responses: int = 0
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
        if id in self._streams:
            send(sender, error_response(_ALREADY_OPEN, "INVALID_ARG"), FINAL)
            return
        stream = _Stream(id, sender, Answer(self._tokenizer, start.request), start)
        if start.caller == "unary":  # A call between models holds one of Triton's threads until its first response.
            stream.is_closed = not send(sender, heartbeat_response(id), caller=start.caller)
        elif start.bundle_key:
            stream.is_closed = not send(sender, bundle_response([PackedResponse(opened=id)]), caller=start.caller)
        self._streams[id] = stream
        is_heard = self.acknowledge(id, cancel=is_cancelled or stream.is_closed)
        if not is_heard and self._streams.pop(id, None) is not None:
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
                self._handle(message)
                self._link.send(Pull())
        finally:
            self._link.close()
            self._background.shutdown()
            with suppress(KeyError):
                while True:
                    id, stream = self._streams.popitem()
                    self._respond(stream, _stopped(id))

    def _handle(self, message: list[Progress]) -> None:
        bundles: dict[str, list[tuple[_Stream, Progress]]] = defaultdict(list)
        slow: list[tuple[_Stream, Progress]] = []
        slow_ids: set[str] = set()
        for progress in message:
            stream = self._streams.pop(progress.id, None) if progress.is_last else self._streams.get(progress.id)
            if stream is None:
                continue
            is_behind = stream.in_background is not None and not stream.in_background.done()
            if is_behind or stream.id in slow_ids or _is_large(stream.start, progress):
                slow.append((stream, progress))
                slow_ids.add(stream.id)
            elif not stream.start.bundle_key:
                self._respond(stream, progress)
            elif not stream.is_closed:
                bundles[stream.start.bundle_key].append((stream, progress))
        for members in bundles.values():
            self._send_bundle(members)
        for stream, progress in slow:  # Last, as the other thread may close a sender that a bundle needs.
            stream.in_background = self._background.submit(self._respond, stream, progress, may_be_large=True)

    def _send_bundle(self, members: list[tuple[_Stream, Progress]]) -> None:
        """Sends the gateway one response for all of these streams, on the call of the first."""
        bundle, endings = zip(*[_pack(stream, progress) for stream, progress in members], strict=True)
        carrier = members[0][0]
        if send(carrier.sender, bundle_response(bundle), caller="gateway"):
            for (stream, progress), is_last in zip(members, endings, strict=True):
                if is_last and not stream.is_closed:
                    send(stream.sender, None, FINAL)
                    self._mark_closed(stream, progress)
            return
        self._mark_closed(*members[0])
        for stream, progress in members:
            if not stream.is_closed:
                send(stream.sender, error_response(_BUNDLE_FAILED, "INTERNAL", "gateway"), FINAL)
                self._mark_closed(stream, progress)

    def _respond(self, stream: _Stream, progress: Progress, may_be_large: bool = False) -> None:
        """Sends a stream a response of its own, and then any error."""
        if stream.is_closed:
            return
        caller = stream.start.caller
        try:
            responses, is_last = self._responses(stream, progress)
        except BaseException as error:
            responses, is_last = [error_response(*_explain(error), caller)], True
        last = responses.pop() if responses else None
        sent = all(send(stream.sender, response, caller=caller) for response in responses)
        sent = sent and send(stream.sender, last, FINAL if is_last else 0, caller, may_be_large)
        if is_last or not sent:
            self._mark_closed(stream, progress)

    def _responses(self, stream: _Stream, progress: Progress) -> tuple[list[pb_utils.InferenceResponse], bool]:
        """Also says whether they end the stream."""
        start = stream.start
        if start.caller == "gateway":
            packed, is_last = _pack(stream, progress)
            return [bundle_response([packed])], is_last
        responses = []
        if delta := _detokenize(stream, progress):
            stream.cached_tokens += progress.cached_tokens
            responses.append(self._outputs.response(delta, start, progress.finish_reason, stream.cached_tokens))
        if progress.error and progress.error_code != "CANCELLED":  # Nobody is left to read that one.
            responses.append(error_response(progress.error, progress.error_code, start.caller))
        return responses, progress.is_last

    def _mark_closed(self, stream: _Stream, progress: Progress) -> None:
        stream.is_closed = True
        if not progress.is_last:  # Triton would not tell `llm`, which would go on generating.
            self._link.send(Cancel(stream.id))


def _detokenize(stream: _Stream, progress: Progress) -> AnswerDelta | None:
    """What the tokens add to the answer."""
    # A request that is not streamed gets exactly one response, so it gets no partial text before an error.
    if not progress.tokens or (progress.error and not stream.start.request.params.stream):
        return None
    return stream.answer.extend(progress.tokens, progress.prompt_logprobs, progress.finish_reason or progress.error)


def _pack(stream: _Stream, progress: Progress) -> tuple[msgspec.Raw, bool]:
    """The stream's next response for the gateway, and whether that is its last.

    An error is part of it, so that it cannot overtake any text. It is encoded alone, so that it cannot spoil a bundle.
    """
    index = stream.packed_responses
    stream.packed_responses += 1
    try:
        delta = _detokenize(stream, progress)
        packed = pack(delta, stream.start, progress) if delta else PackedResponse()
        packed.request = stream.start.number
        packed.index = index
        if progress.error:
            packed.error = with_code(progress.error, progress.error_code)
        return msgspec.Raw(msgspec.msgpack.encode(packed)), packed.is_last
    except BaseException as error:
        failure = PackedResponse(request=stream.start.number, index=index, error=with_code(*_explain(error)))
        return msgspec.Raw(msgspec.msgpack.encode(failure)), True


def _explain(error: BaseException) -> tuple[str, ErrorCode]:
    """For a failure to make one stream's response, which must not end the thread. A Rust panic is no Exception."""
    return f"The detokenizer failed: {error!r}", "INTERNAL"


def _stopped(id: str) -> Progress:
    return Progress(id, error=LLM_STOPPED, error_code="UNAVAILABLE")


def _is_large(start: Tokenized, progress: Progress) -> bool:
    """Whether its response has to describe many tokens, alternatives included."""
    params = start.request.params
    tokens = len(progress.tokens)
    if progress.is_first and (params.return_prompt_log_probs or not params.exclude_input_in_output or start.with_ids):
        tokens += len(start.request.prompt)
    return tokens * (1 + params.top_logprobs) > _QUICK_TOKENS

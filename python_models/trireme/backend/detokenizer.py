"""The ensemble's last step, `detokenizer`: turns each request's tokens into text, and notices clients that have left.

Each Progress from `llm` arrives here as a Triton request of its own. State is kept between them, so they must come in
order: the model has one instance and no dynamic batching. It is decoupled so that it can answer a heartbeat with
nothing.
"""

from __future__ import annotations  # Triton adds its classes to pb_utils only after it has imported this module.

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from trireme.backend.cancel import cancel
from trireme.backend.startup import InitializeArgs, model_options, starting
from trireme.backend.tensors import FINAL, ResponseSender, error_response, input_bytes, send
from trireme.backend.wire import Progress, Tokenized
from trireme.config.request import OUTPUTS, Request
from trireme.preflight.setup import prepare
from trireme.text.answer import Answer, AnswerDelta
from trireme.text.details import Timings, TokenDetails

_DECODER = msgspec.msgpack.Decoder(Progress)
_DTYPES: dict[str, type[np.generic]] = {"STRING": np.object_, "INT32": np.int32, "FP32": np.float32}
_QUICK_TOKENS = 1024


@dataclass(frozen=True)
class _Stream:
    """A client's request that is being answered."""

    answer: Answer
    start: Tokenized
    slow: bool  # It is detokenized in a thread, so that other streams do not wait for it.


class TritonPythonModel:
    def initialize(self, args: InitializeArgs) -> None:
        with starting(args):
            self._tokenizer = prepare(model_options(args)).tokenizer()
        self._streams: dict[str, _Stream] = {}
        self._thread = ThreadPoolExecutor(1)  # Only one, which keeps a stream's responses in order.

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                progress = _DECODER.decode(input_bytes(request, "progress"))
                stream = self._find_stream(progress, request)
            except (ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
                sender.send(_bad_input_response(error), flags=FINAL)
                continue
            if progress.reply:
                text = progress.reply.text_output.decode(errors="replace")
                send(sender, _response(AnswerDelta(text)), FINAL, "status")
            elif stream is None:
                send(sender, None, FINAL)
            elif stream.slow:
                self._thread.submit(_respond, sender, stream, progress)
            else:
                _respond(sender, stream, progress)

    def finalize(self) -> None:
        self._thread.shutdown()
        _cached_tensor.cache_clear()  # The tensors must be freed while their shared memory still exists.

    def _find_stream(self, progress: Progress, request: pb_utils.InferenceRequest) -> _Stream | None:
        """Opens, finds or closes the stream that a message belongs to. None if its client has left."""
        if start := progress.start:
            answer = Answer(self._tokenizer, start.request)
            self._streams[progress.id] = _Stream(answer, start, _is_slow(start.request))
        if progress.is_last:
            return self._streams.pop(progress.id, None)
        if progress.id not in self._streams or request.is_cancelled():
            self._streams.pop(progress.id, None)
            cancel(progress.id)
            return None
        return self._streams[progress.id]


def _is_slow(request: Request) -> bool:
    """Whether one response may have to describe many tokens, alternatives included."""
    params = request.params
    tokens = 0
    if params.return_prompt_log_probs or not params.exclude_input_in_output:
        tokens += len(request.prompt)
    if not params.stream:
        if params.max_tokens is None:
            return True
        tokens += params.max_tokens
    return tokens * (1 + params.top_logprobs) > _QUICK_TOKENS


def _respond(sender: ResponseSender, stream: _Stream, progress: Progress) -> None:
    caller = stream.start.caller
    try:
        responses = _responses(stream, progress)
    except (ValueError, OverflowError, IndexError) as error:
        responses = [_bad_input_response(error)]
    except BaseException as error:  # A Rust panic is no Exception. In a thread, it would leave the client waiting.
        responses = [error_response(f"The detokenizer failed: {type(error).__name__}: {error}", "INTERNAL", caller)]
    last = responses.pop() if responses else None
    sent = all(send(sender, response, caller=caller) for response in responses)
    sent = sent and send(sender, last, FINAL, caller, may_be_large=stream.slow)
    failed = not sent or (last is not None and last.has_error())
    if failed and not progress.is_last:  # Triton would not tell `llm`, which would go on generating.
        cancel(progress.id)


def _responses(stream: _Stream, progress: Progress) -> list[pb_utils.InferenceResponse]:
    """What the client gets for one message: any new text, and then any error."""
    start = stream.start
    responses = []
    # A request that is not streamed gets exactly one response, so it gets no partial text before an error.
    if progress.tokens and (start.request.params.stream or not progress.error):
        delta = stream.answer.extend(progress.tokens, progress.prompt_logprobs, finished=progress.is_last)
        if start.caller == "gateway" and progress.queue_seconds is not None:
            details = delta.details or TokenDetails()
            details.timings = Timings(start.validation_seconds, progress.queue_seconds)
            delta = replace(delta, details=details)
        responses.append(_response(delta, progress.finish_reason, len(start.request.prompt)))
    elif start.caller == "unary" and not progress.is_last:
        # Only ensemble_unary can see that its client has left. So it gets the heartbeats, with the id to cancel.
        responses.append(_response(AnswerDelta(text=progress.id)))
    if progress.error:
        responses.append(error_response(progress.error, progress.error_code, start.caller))
    return responses


def _bad_input_response(error: Exception) -> pb_utils.InferenceResponse:
    return error_response(f"progress is not llm's output ({error}). Call the model ensemble instead.", "INVALID_ARG")


def _response(delta: AnswerDelta, finish_reason: str = "", prompt_length: int = 0) -> pb_utils.InferenceResponse:
    logprobs = _tensor("output_log_probs", *delta.logprobs) if delta.logprobs else _cached_tensor("output_log_probs")
    details = _tensor("token_details", _json(delta.details)) if delta.details else _cached_tensor("token_details", b"")
    return pb_utils.InferenceResponse(
        [
            _tensor("text_output", delta.text.encode()),
            _tensor("output_ids", *delta.token_ids),
            logprobs,
            details,
            _cached_tensor("finish_reason", finish_reason.encode()),
            _cached_tensor("num_input_tokens", prompt_length),
            _cached_tensor("num_output_tokens", len(delta.token_ids)),
        ]
    )


def _json(details: TokenDetails) -> bytes:
    return msgspec.json.encode(details.to_dict() | ({"timings": details.timings} if details.timings else {}))


def _tensor(name: str, *values: bytes | float) -> pb_utils.Tensor:
    """An output of shape [1, len(values)]."""
    return pb_utils.Tensor(name, np.array([values], _DTYPES[OUTPUTS[name].datatype]))


# For values that recur. Making tensors is most of a response's cost, and one that was sent stays in shared memory.
_cached_tensor = lru_cache(1024)(_tensor)

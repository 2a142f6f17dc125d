"""The `detokenizer` model: turns each request's tokens into text, and notices clients that left.

It keeps state between a request's responses, so it needs them in order: one instance, and no
dynamic batching. It is decoupled so that it can swallow heartbeats.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from trireme.backend.cancel import cancel
from trireme.backend.tensors import FINAL, error_response, input_bytes, options_of, send, starting
from trireme.backend.wire import Progress, Tokenized
from trireme.config.request import OUTPUTS, Request
from trireme.preflight.setup import prepare
from trireme.text.answer import Answer, Piece

_DTYPES: dict[str, Any] = {"STRING": np.object_, "INT32": np.int32, "FP32": np.float32}
_FEW_TOKENS = 1024  # A request that has more described at once is worked on in a thread, so that others flow on.


@dataclass(frozen=True)
class _Stream:
    answer: Answer
    start: Tokenized
    heavy: bool


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with starting(args):
            self._tokenizer = prepare(options_of(args)).tokenizer()
        self._streams: dict[str, _Stream] = {}
        self._thread = ThreadPoolExecutor(1)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                progress = msgspec.msgpack.decode(input_bytes(request, "progress"), type=Progress)
                stream = self._stream(progress, request)
            except (ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
                sender.send(_not_progress(error), flags=FINAL)
                continue
            if progress.answer:
                send(sender, _response(Piece(progress.answer.decode(errors="replace"), [], [], None)), FINAL, "status")
            elif stream and stream.heavy:
                self._thread.submit(_answer, sender, stream, progress)
            else:
                _answer(sender, stream, progress)

    def finalize(self) -> None:
        self._thread.shutdown()
        _usual.cache_clear()  # While their shared memory still exists.

    def _stream(self, progress: Progress, request: Any) -> _Stream | None:
        """None if no one is listening."""
        id, start = progress.id, progress.start
        if start:
            self._streams[id] = _Stream(Answer(self._tokenizer, start.request), start, _heavy(start.request))
        if progress.finish_reason or progress.error or progress.answer:
            return self._streams.pop(id, None)
        if id not in self._streams or request.is_cancelled():
            self._streams.pop(id, None)
            cancel(id)
        return self._streams.get(id)


def _heavy(request: Request) -> bool:
    fields = request.params
    described = len(request.prompt) * (fields.return_prompt_log_probs or not fields.exclude_input_in_output)
    described += (fields.max_tokens or _FEW_TOKENS + 1) * (not fields.stream)
    return described * (1 + fields.top_logprobs) > _FEW_TOKENS


def _answer(sender: Any, stream: _Stream | None, progress: Progress) -> None:
    caller = stream.start.caller if stream else ""
    try:
        responses = _responses(stream, progress) if stream else []
    except (ValueError, OverflowError, IndexError) as error:
        responses = [_not_progress(error)]
    except BaseException as error:  # Rust's panics too. In a thread, any would leave its request unanswered.
        responses = [error_response(f"The detokenizer failed: {type(error).__name__}: {error}", "INTERNAL", caller)]
    *earlier, last = responses or [None]
    large = bool(stream and stream.heavy)
    sent = all(send(sender, each, 0, caller) for each in earlier) and send(sender, last, FINAL, caller, large)
    failed = not sent or (last and last.has_error())
    if failed and not (progress.finish_reason or progress.error):  # Triton would let `llm` go on, and tell it nothing.
        cancel(progress.id)


def _responses(stream: _Stream, progress: Progress) -> list[Any]:
    start, ended, responses = stream.start, bool(progress.finish_reason or progress.error), []
    if progress.tokens and (start.request.params.stream or not progress.error):
        piece = stream.answer.extend(progress.tokens, progress.prompt_logprobs, ended)
        if start.caller == "gateway" and progress.queue_seconds is not None:
            timings = {"validation": start.seconds, "queue": progress.queue_seconds}
            piece = replace(piece, details=(piece.details or {}) | {"timings": timings})
        responses.append(_response(piece, progress.finish_reason, len(start.request.prompt)))
    elif start.caller == "unary" and not ended:
        responses.append(_response(Piece(progress.id, [], [], None)))
    if progress.error:
        responses.append(error_response(progress.error, progress.error_code, start.caller))
    return responses


def _not_progress(error: Exception) -> Any:
    return error_response(f"progress is not llm's output ({error}). Call the model ensemble instead.", "INVALID_ARG")


def _response(piece: Piece, finish_reason: str = "", prompt_length: int = 0) -> Any:
    return pb_utils.InferenceResponse(
        [
            _tensor("text_output", piece.text.encode()),
            _tensor("output_ids", *piece.token_ids),
            _tensor("output_log_probs", *piece.logprobs) if piece.logprobs else _usual("output_log_probs"),
            _tensor("token_details", msgspec.json.encode(piece.details))
            if piece.details
            else _usual("token_details", b""),
            _usual("finish_reason", finish_reason.encode()),
            _usual("num_input_tokens", prompt_length),
            _usual("num_output_tokens", len(piece.token_ids)),
        ]
    )


def _tensor(name: str, *values: Any) -> Any:
    return pb_utils.Tensor(name, np.array([values], _DTYPES[OUTPUTS[name].datatype]))


# Making tensors is most of a response's cost here, and one that has been sent stays in shared memory for the next.
_usual = lru_cache(1024)(_tensor)

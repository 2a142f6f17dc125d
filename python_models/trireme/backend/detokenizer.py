"""The `detokenizer` model: turns each request's tokens into text, and notices clients that left.

It keeps state between a request's responses, so it needs them in order: one instance, and no
dynamic batching. It is decoupled so that it can swallow heartbeats.
"""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from trireme.backend.cancel import cancel
from trireme.backend.common import FINAL, error_response, input_bytes, options_of, starting
from trireme.backend.wire import Progress
from trireme.engine.setup import prepare
from trireme.request import OUTPUTS
from trireme.text.answer import Answer, Piece

_DTYPES: dict[str, Any] = {"STRING": np.object_, "INT32": np.int32, "FP32": np.float32}


@dataclass(frozen=True)
class _Stream:
    answer: Answer
    unary: bool


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with starting():
            self._tokenizer = prepare(options_of(args)).tokenizer()
        self._streams: dict[str, _Stream] = {}

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            try:
                responses = self._responses(request)
            except (ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
                message = f"progress is not llm's output ({error}). Call the model ensemble instead."
                responses = [error_response(message, "INVALID_ARG")]
            sender = request.get_response_sender()
            for response in responses[:-1]:
                sender.send(response)
            sender.send(responses[-1] if responses else None, flags=FINAL)

    def _responses(self, request: Any) -> list[Any]:
        progress = msgspec.msgpack.decode(input_bytes(request, "progress"), type=Progress)
        id, ended = progress.id, bool(progress.finish_reason or progress.error)
        if progress.start:
            answer = Answer(self._tokenizer, progress.start.request)
            self._streams[id] = _Stream(answer, progress.start.unary)
        if id not in self._streams or (not ended and request.is_cancelled()):
            self._streams.pop(id, None)
            if not ended:
                cancel(id)
            return []
        stream = self._streams.pop(id) if ended else self._streams[id]
        responses = []
        if progress.tokens and (stream.answer.request.fields.stream or not progress.error):
            piece = stream.answer.extend(progress.tokens, progress.prompt_logprobs, ended)
            responses.append(_response(stream.answer, piece, progress.finish_reason))
        elif stream.unary and not ended:
            responses.append(_response(stream.answer, Piece(id, [], [], None), ""))
        if progress.error:
            responses.append(error_response(progress.error, progress.error_code, for_unary=stream.unary))
        return responses


def _response(answer: Answer, piece: Piece, finish_reason: str) -> Any:
    values: dict[str, list[Any]] = {
        "text_output": [piece.text.encode()],
        "output_ids": piece.token_ids,
        "output_log_probs": piece.logprobs,
        "token_details": [msgspec.json.encode(piece.details) if piece.details else b""],
        "finish_reason": [finish_reason.encode()],
        "num_input_tokens": [len(answer.request.prompt)],
        "num_output_tokens": [len(piece.token_ids)],
    }
    return pb_utils.InferenceResponse(
        [pb_utils.Tensor(name, np.array([values[name]], _DTYPES[out.datatype])) for name, out in OUTPUTS.items()]
    )

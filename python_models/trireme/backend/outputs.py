"""Builds the detokenizer's responses: the ensemble's output tensors."""

from __future__ import annotations  # Triton adds its classes to pb_utils only after it has imported this module.

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from trireme.backend.gateway_wire import RESPONSE_TENSOR, Extras, PackedDetails, PackedPart, PackedResponse
from trireme.backend.wire import Progress, Tokenized
from trireme.config.request import OUTPUTS
from trireme.text.answer import AnswerDelta
from trireme.text.details import Timings, TokenDetails
from trireme.text.parsers.openai_form import as_openai_call
from trireme.text.parsers.parts import Content, join

_DTYPES: dict[str, type[np.generic]] = {"STRING": np.object_, "INT32": np.int32, "FP32": np.float32}
_ONLY_CONTENT: frozenset[type] = frozenset([Content])


@dataclass(frozen=True)
class PublicOutputs:
    """Makes the responses for Triton's own clients."""

    declared: Collection[str]  # An earlier release's repository has fewer than OUTPUTS.
    flat_text: bool  # --flat-text-output

    def response(
        self, delta: AnswerDelta, start: Tokenized, finish_reason: str, cached_tokens: int
    ) -> pb_utils.InferenceResponse:
        """An output that says nothing about this request is left out, as each tensor costs CPU time."""
        params = start.request.params
        optional = _parsed_tensors(delta) if params.parses_response else []
        if params.return_log_probs:
            optional.append(_tensor("cum_log_probs", delta.cum_logprob))
        if finish_reason:
            optional.append(_cached_tensor("num_cached_tokens", cached_tokens))
        text = delta.text.encode()
        is_flat = self.flat_text and not start.caller
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor("text_output", np.array([text] if is_flat else [[text]], np.object_)),
                *_token_tensors(delta),
                *_summary(finish_reason, len(start.request.prompt), delta),
                *(tensor for tensor in optional if tensor.name() in self.declared),
            ]
        )


def heartbeat_response(id: str) -> pb_utils.InferenceResponse:
    """For ensemble_unary. Its text is the id by which the request can be cancelled."""
    delta = AnswerDelta(id)
    return pb_utils.InferenceResponse(
        [_tensor("text_output", id.encode()), *_token_tensors(delta), *_summary("", 0, delta)]
    )


def bundle_response(bundle: Sequence[PackedResponse | msgspec.Raw]) -> pb_utils.InferenceResponse:
    """For the gateway. A Raw is a response that is encoded already."""
    return pb_utils.InferenceResponse([_tensor(RESPONSE_TENSOR, msgspec.msgpack.encode(bundle))])


def pack(delta: AnswerDelta, start: Tokenized, progress: Progress) -> PackedResponse:
    """A response for the gateway, which goes into a bundle."""
    return PackedResponse(
        text=delta.text,
        prompt_tokens=len(start.request.prompt),
        new_tokens=len(delta.token_ids),
        finish_reason=progress.finish_reason,
        extras=_extras(delta, start, progress) if _has_extras(delta, start, progress) else None,
    )


def free_cached_tensors() -> None:
    """They must be freed while their shared memory still exists."""
    _cached_tensor.cache_clear()


def _has_extras(delta: AnswerDelta, start: Tokenized, progress: Progress) -> bool:
    is_asked_for = start.with_ids or delta.details is not None
    return bool(is_asked_for or progress.is_first or progress.is_last or delta.reasoning_tokens or _has_markup(delta))


def _has_markup(delta: AnswerDelta) -> bool:
    """Whether some of it is reasoning or a call."""
    return not _ONLY_CONTENT.issuperset(map(type, delta.parts))


def _extras(delta: AnswerDelta, start: Tokenized, progress: Progress) -> Extras:
    extras = Extras(reasoning_tokens=delta.reasoning_tokens, stop_string=delta.stop_string, times=progress.times)
    if delta.details:
        extras.tokens = PackedDetails.of(delta.details.tokens or [])
        if delta.details.prompt:
            extras.prompt = PackedDetails.of(delta.details.prompt)
    if start.with_ids:
        extras.token_ids = delta.token_ids
    if _has_markup(delta):
        extras.parts = list(map(PackedPart.of, delta.parts))
    if progress.queue_seconds is not None:  # It has the first token.
        extras.timings = Timings(start.validation_seconds, progress.queue_seconds)
        extras.cached_tokens = progress.cached_tokens
        extras.prompt_ids = start.request.prompt if start.with_ids else []
    return extras


def _token_tensors(delta: AnswerDelta) -> list[pb_utils.Tensor]:
    return [
        _tensor("output_ids", *delta.token_ids),
        _tensor("output_log_probs", *delta.logprobs) if delta.logprobs else _cached_tensor("output_log_probs"),
        _often_empty("token_details", _details_json(delta.details) if delta.details else b""),
    ]


def _details_json(details: TokenDetails) -> bytes:
    """Token by token, so that other streams' responses can be made in between."""
    return msgspec.json.encode(
        {
            name: [msgspec.Raw(msgspec.json.encode(token.to_dict())) for token in tokens]
            for name, tokens in details.parts().items()
        }
    )


def _parsed_tensors(delta: AnswerDelta) -> list[pb_utils.Tensor]:
    message = join(delta.parts)
    calls = [as_openai_call(call) for call in message.calls]
    return [
        _often_empty("reasoning_output", message.reasoning.encode()),
        _often_empty("tool_calls", msgspec.json.encode(calls) if calls else b""),
        _cached_tensor("num_reasoning_tokens", delta.reasoning_tokens),
    ]


def _summary(finish_reason: str, prompt_length: int, delta: AnswerDelta) -> list[pb_utils.Tensor]:
    return [
        _cached_tensor("finish_reason", finish_reason.encode()),
        _cached_tensor("num_input_tokens", prompt_length),
        _cached_tensor("num_output_tokens", len(delta.token_ids)),
    ]


def _often_empty(name: str, value: bytes) -> pb_utils.Tensor:
    return _tensor(name, value) if value else _cached_tensor(name, value)


def _tensor(name: str, *values: bytes | float) -> pb_utils.Tensor:
    """An output of shape [1, len(values)]."""
    return pb_utils.Tensor(name, np.array([values], _DTYPES[OUTPUTS[name].datatype]))


# For values that recur. Making tensors is most of a response's cost, and one that was sent stays in shared memory.
_cached_tensor = lru_cache(1024)(_tensor)

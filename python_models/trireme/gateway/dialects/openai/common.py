"""What /v1/completions and /v1/chat/completions share: their sampling parameters, and the envelope of a response."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from importlib.metadata import version
from typing import Literal

from msgspec import UNSET, Raw, Struct, UnsetType

from trireme.config.request import SamplingParams
from trireme.gateway.dialects.openai.models import adapter_id
from trireme.gateway.dialects.openai.requests import OpenAIRequest
from trireme.gateway.errors import GatewayError
from trireme.gateway.events import End, Event, EventStream, Usage
from trireme.gateway.http import SseBatch, as_json
from trireme.gateway.service import Service

# OpenAI's names for the ensemble's fields.
FIELD_NAMES = {
    "text_input": "prompt",
    "input_ids": "prompt",
    "stop_words": "stop",
    "adapter_id": "model",
    "guided_decoding_guide": "response_format",
    "guided_decoding_guide_type": "type",
}
_FINGERPRINT = f"trireme-{version('trireme-llm')}"
_DONE = Raw(b"[DONE]")

ObjectType = Literal["text_completion", "chat.completion", "chat.completion.chunk"]
# Renders one choice's batch of events. Each result becomes the only choice of a chunk.
ChunkRenderer = Callable[[list[Event]], Sequence[Struct]]


class TokenUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Completion(Struct):
    """A whole response of either route, or one chunk of a streamed one."""

    id: str
    object: ObjectType
    created: int
    model: str
    system_fingerprint: str
    choices: Sequence[Struct]
    usage: TokenUsage | UnsetType = UNSET


class Envelope:
    """The fields that all chunks of one response have in common."""

    def __init__(self, object: ObjectType, model: str) -> None:
        prefix = "cmpl" if object == "text_completion" else "chatcmpl"
        self._id = f"{prefix}-{uuid.uuid4().hex}"
        self._object = object
        self._created = int(time.time())
        self._model = model

    def wrap(self, choices: Sequence[Struct], usage: Usage | None = None) -> Completion:
        completion = Completion(self._id, self._object, self._created, self._model, _FINGERPRINT, choices)
        if usage is not None:
            total = usage.prompt_tokens + usage.generated_tokens
            completion.usage = TokenUsage(usage.prompt_tokens, usage.generated_tokens, total)
        return completion


async def with_sampling(params: SamplingParams, request: OpenAIRequest, service: Service) -> SamplingParams:
    """Adds the fields that both routes have to a route's own parameters."""
    if request.n > service.settings.max_best_of:
        raise GatewayError("validation", f"n may be {service.settings.max_best_of} (--max-best-of), not {request.n}.")
    params = replace(
        params,
        adapter_id=await adapter_id(service, request.model),
        stream=request.stream,
        stop_words=(request.stop,) if isinstance(request.stop, str) else tuple(request.stop),
        logit_bias=as_json(request.logit_bias) if request.logit_bias else "",
        temperature=request.temperature,
        top_p=request.top_p,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        seed=None if request.seed is None else request.seed % 2**64,  # OpenAI's seeds are signed.
        top_k=0 if request.top_k == -1 else request.top_k,  # vLLM's clients send -1 for "all".
        min_p=request.min_p,
        repetition_penalty=request.repetition_penalty,
        min_tokens=request.min_tokens,
        ignore_eos=request.ignore_eos,
        skip_special_tokens=request.skip_special_tokens,
    )
    if request.top_p == 0:  # This leaves only the likeliest token, which the ensemble calls greedy.
        params = replace(params, top_p=1, temperature=0)
    return request.response_format.constrain(params) if request.response_format else params


async def model_name(service: Service, params: SamplingParams) -> str:
    """The `model` of a response."""
    return params.adapter_id or (await service.ensemble.cached_status()).model_id


def finish_reason(end: End) -> str:
    if end.finish_reason == "length":
        return "length"
    return "tool_calls" if end.called_tools else "stop"


async def render_stream(
    stream: EventStream, envelope: Envelope, render: ChunkRenderer, include_usage: bool
) -> AsyncGenerator[SseBatch, None]:
    """A stream's chunks, then one with the usage if it was asked for, and then [DONE]."""
    async with aclosing(stream):
        async for events in stream:
            first = events[0]
            if not isinstance(first, Usage):
                yield [envelope.wrap([choice]) for choice in render(events)]
            elif include_usage:
                yield [envelope.wrap([], first)]
    yield [_DONE]

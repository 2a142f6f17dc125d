"""What /v1/completions and /v1/chat/completions share: their sampling parameters, and the envelope of a response."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Literal

from msgspec import UNSET, Raw, Struct, UnsetType

from trireme.config.request import SamplingParams
from trireme.gateway.dialects.openai.requests import ChatRequest, OpenAIRequest
from trireme.gateway.dialects.openai.tokens import PromptLogprobs
from trireme.gateway.dialects.sampling import with_sampling_fields
from trireme.gateway.errors import GatewayError
from trireme.gateway.events import End, Event, EventStream, Usage, logprob_count
from trireme.gateway.http import SseBatch, as_json, rendering
from trireme.gateway.service import Service

_FIELD_NAMES = {
    "text_input": "prompt",
    "input_ids": "prompt",
    "stop_words": "stop",
    "adapter_id": "model",
    "truncate": "truncate_prompt_tokens",
    "allowed_tools": "tool_choice",
    "send text_input instead": "use /v1/completions",
}
_FINGERPRINT = f"trireme-{version('trireme-llm')}"
_DONE = Raw(b"[DONE]")

ObjectType = Literal["text_completion", "chat.completion", "chat.completion.chunk"]


class PromptTokensDetails(Struct):
    cached_tokens: int


class CompletionTokensDetails(Struct):
    reasoning_tokens: int


class TokenUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class Completion(Struct):
    """A whole response of either route, or one chunk of a streamed one."""

    id: str
    object: ObjectType
    created: int
    model: str
    system_fingerprint: str
    choices: Sequence[Struct]
    usage: TokenUsage | UnsetType = UNSET
    # vLLM has these here for a chat, and in each choice for a completion.
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


ChunkRenderer = Callable[[list[Event]], list[Completion]]  # Takes one choice's batch of events.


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
            completion.usage = TokenUsage(
                prompt_tokens=usage.prompt_tokens,
                completion_tokens=usage.generated_tokens,
                total_tokens=usage.prompt_tokens + usage.generated_tokens,
                prompt_tokens_details=PromptTokensDetails(usage.cached_tokens),
                completion_tokens_details=CompletionTokensDetails(usage.reasoning_tokens),
            )
        return completion


async def with_sampling(params: SamplingParams, request: OpenAIRequest, service: Service) -> SamplingParams:
    """Adds the fields that both routes have to a route's own parameters."""
    if request.n > service.settings.max_best_of:
        raise GatewayError("validation", f"n may be {service.settings.max_best_of} (--max-best-of), not {request.n}.")
    params = replace(
        params,
        adapter_id=service.served.adapter,
        truncate=await _truncation(service, request.truncate_prompt_tokens, params.max_tokens),
        add_special_tokens=request.add_special_tokens,
        stream=request.stream,
        stop_words=(request.stop,) if isinstance(request.stop, str) else tuple(request.stop),
        stop_token_ids=tuple(request.stop_token_ids),
        include_stop_str_in_output=request.include_stop_str_in_output,
        bad_words=tuple(request.bad_words),
        logit_bias=as_json(request.logit_bias) if request.logit_bias else "",
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        seed=None if request.seed is None else request.seed % 2**64,  # OpenAI's seeds are signed.
        min_tokens=request.min_tokens,
        ignore_eos=request.ignore_eos,
        skip_special_tokens=request.skip_special_tokens,
    )
    if request.prompt_logprobs is not None:
        alternatives = max(params.top_logprobs, request.prompt_logprobs)
        params = replace(params, return_prompt_log_probs=True, top_logprobs=alternatives)
    if constraint := request.constraint():
        params = constraint.format.constrain(params)
    return await with_sampling_fields(
        service,
        params,
        temperature=request.temperature,
        top_k=request.top_k,
        top_p=request.top_p,
        min_p=request.min_p,
        typical_p=request.typical_p,
        repetition_penalty=request.repetition_penalty,
    )


def field_names(request: OpenAIRequest) -> dict[str, str]:
    """The request's names for the ensemble's fields."""
    constraint = request.constraint()
    guide = constraint.field if constraint else "tools"
    has_newer_limit = isinstance(request, ChatRequest) and request.max_completion_tokens is not None
    return _FIELD_NAMES | {
        "guided_decoding_guide": guide,
        "Send no guide": f"Leave out {guide}",
        "max_tokens": "max_completion_tokens" if has_newer_limit else "max_tokens",
        "return_prompt_log_probs": "echo" if request.prompt_logprobs is None else "prompt_logprobs",
    }


async def _truncation(service: Service, asked: int | None, max_tokens: int | None) -> int | None:
    """vLLM's -1 keeps as much of the prompt as leaves room for the answer."""
    if asked != -1:
        return asked
    limits = (await service.ensemble.cached_status()).limits
    return max(min(limits.max_input_tokens, limits.max_total_tokens - (max_tokens or 0)), 1)


async def model_name(service: Service, params: SamplingParams) -> str:
    """The `model` of a response."""
    return params.adapter_id or (await service.ensemble.cached_status()).model_id


def finish_reason(end: End) -> str:
    if end.finish_reason == "length":
        return "length"
    return "tool_calls" if end.called_tools and not end.cut_call else "stop"


async def render_stream(
    stream: EventStream, envelope: Envelope, render: ChunkRenderer, include_usage: bool
) -> AsyncGenerator[SseBatch, None]:
    """A stream's chunks, then one with the usage if it was asked for, and then [DONE]."""
    async with aclosing(stream):
        async for events in stream:
            first = events[0]
            if not isinstance(first, Usage):
                yield await rendering(logprob_count(events), partial(render, events))
            elif include_usage:
                yield [envelope.wrap([], first)]
    yield [_DONE]

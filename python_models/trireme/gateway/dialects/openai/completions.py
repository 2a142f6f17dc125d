"""OpenAI's /v1/completions."""

from collections import Counter
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from fastapi import Response
from msgspec import UNSET, Raw, Struct, UnsetType

from trireme.backend.gateway_wire import NO_DETAILS, PackedDetails
from trireme.config.errors import prompt_too_long
from trireme.config.limits import REPEATED_BYTES
from trireme.config.request import Limits, SamplingParams
from trireme.gateway.dialects.openai.common import (
    Completion,
    Envelope,
    field_names,
    finish_reason,
    model_name,
    render_stream,
    with_sampling,
)
from trireme.gateway.dialects.openai.requests import CompletionRequest
from trireme.gateway.dialects.openai.tokens import PromptLogprobs, TokenRenderer
from trireme.gateway.errors import GatewayError
from trireme.gateway.events import Choice, End, Event, EventStream, Text, Usage, collect, logprob_count
from trireme.gateway.http import SseResponse, json_list, json_response, rendering
from trireme.gateway.service import Job, Service
from trireme.gateway.settings import Settings
from trireme.text.details import TokenDetail


class Logprobs(Struct):
    """Parallel lists, with an entry for each token."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: Raw  # Encoded: the log-probabilities of the likeliest tokens, by their names.
    text_offset: list[int]


class CompletionChoice(Struct):
    """A whole choice, or what one chunk adds to it."""

    index: int
    text: str
    logprobs: Logprobs | None
    finish_reason: str | None
    token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


async def completions(service: Service, request: CompletionRequest) -> Response:
    job = await _job(service, request)
    model = await model_name(service, job.prompts[0])
    stream = service.generate(job)
    if request.echo:
        stream = _with_echo(stream, job, request)
    envelope = Envelope("text_completion", model)
    tokens = TokenRenderer(request, request.logprobs or 0)
    if request.stream:
        render = _ChunkRenderer(request, envelope, tokens)
        return SseResponse(render_stream(stream, envelope, render, request.stream_options.include_usage))
    choices, usage = await collect(stream)

    def respond() -> Response:
        rendered = [
            _render_choice(index, choice, finish_reason(choice.end), request, tokens)
            for index, choice in enumerate(_best_choices(choices, job.samples, request.n))
        ]
        return json_response(envelope.wrap(rendered, usage))

    return await rendering(logprob_count(choices), respond)


async def _job(service: Service, request: CompletionRequest) -> Job:
    samples = request.best_of or request.n
    _check(request, samples, service.settings)
    wants_logprobs = request.logprobs is not None
    params = SamplingParams(
        # The engine cannot score a prompt without generating a token. _with_echo() drops it.
        max_tokens=1 if request.only_scores_prompt else request.max_tokens,
        top_logprobs=request.logprobs or 0,
        return_token_details=wants_logprobs or samples > request.n,
        return_prompt_log_probs=request.echo and (wants_logprobs or request.only_scores_prompt),
        # Only the ensemble can decode a prompt of ids. Text is echoed here instead, exactly as it was sent.
        exclude_input_in_output=not request.echo or isinstance(request.prompts[0], str),
    )
    params = await with_sampling(params, request, service)
    _check_repetition(params, len(request.prompts) * samples)
    limits = (await service.ensemble.cached_status()).limits
    prompts = [_with_prompt(params, prompt, request, limits) for prompt in request.prompts]
    return Job(prompts, field_names(request), samples, with_ids=request.return_token_ids)


def _with_prompt(
    params: SamplingParams, prompt: str | list[int], request: CompletionRequest, limits: Limits
) -> SamplingParams:
    """Too many ids are cut or refused here, or they would be checked and sent again for each sample."""
    if isinstance(prompt, str):
        return replace(params, text_input=prompt)
    if params.truncate and params.truncate > 0:
        prompt = prompt[-params.truncate :]
    if len(prompt) > limits.max_input_tokens:
        message = prompt_too_long(len(prompt), limits.max_input_tokens, limits.max_total_tokens, params.max_tokens)
        raise GatewayError("validation", message).with_field_names(field_names(request))
    return replace(params, input_ids=tuple(prompt))


def _check(request: CompletionRequest, samples: int, settings: Settings) -> None:
    if len(request.prompts) > settings.max_client_batch_size:
        limit = f"{settings.max_client_batch_size} prompts (--max-client-batch-size)"
        raise GatewayError("validation", f"prompt may hold {limit}, not {len(request.prompts)}.")
    if samples != request.n and (request.stream or not request.n < samples <= settings.max_best_of):
        limit = f"{settings.max_best_of} (--max-best-of)"
        raise GatewayError("validation", f"best_of must be from n to {limit}, and cannot be streamed.")


def _check_repetition(params: SamplingParams, choices: int) -> None:
    size = sum(map(len, (params.logit_bias, params.guided_decoding_guide, *params.stop_words, *params.bad_words)))
    if choices > 1 and size * choices > REPEATED_BYTES:
        cause = f"logit_bias, stop, bad_words and the grammar have {size} bytes, and go with each of {choices} answers."
        raise GatewayError("validation", f"{cause} Ask for at most {max(REPEATED_BYTES // size, 1)} answers at once.")


async def _with_echo(stream: EventStream, job: Job, request: CompletionRequest) -> EventStream:
    """Puts each choice's prompt before its text. If only the prompt is wanted, drops the token that was generated."""
    unechoed = {choice: job.prompts[choice // job.samples].text_input for choice in range(job.size)}
    async with aclosing(stream):
        async for events in stream:
            for event in events:
                match event:
                    case Text() if request.only_scores_prompt:
                        decode = partial(_text_of, event.prompt)
                        event.text = unechoed.pop(event.choice) or await rendering(event.prompt.logprobs, decode)
                        event.tokens = NO_DETAILS
                        event.token_ids = []
                    case Text():
                        event.text = (unechoed.pop(event.choice, None) or "") + event.text
                    case End() if request.only_scores_prompt:
                        event.finish_reason = "length"
                    case Usage() if request.only_scores_prompt:
                        event.generated_tokens -= len(job.prompts) * request.n
            yield events


def _text_of(tokens: PackedDetails) -> str:
    return "".join(token.text for token in tokens)


def _best_choices(choices: list[Choice], samples: int, n: int) -> list[Choice]:
    """Of each prompt's samples, the `n` with the highest mean log-probability."""
    if samples == n:
        return choices
    best = []
    for start in range(0, len(choices), samples):
        best += sorted(choices[start : start + samples], key=lambda choice: -choice.mean_logprob)[:n]
    return best


class _ChunkRenderer:
    def __init__(self, request: CompletionRequest, envelope: Envelope, tokens: TokenRenderer) -> None:
        self._request = request
        self._envelope = envelope
        self._tokens = tokens
        self._offsets = Counter[int]()  # For each choice, the characters in the tokens that were sent so far.

    def __call__(self, events: list[Event]) -> list[Completion]:
        text = events[0]
        assert isinstance(text, Text)
        reason = finish_reason(events[-1]) if isinstance(events[-1], End) else None
        choice = _render_choice(text.choice, text, reason, self._request, self._tokens, self._offsets[text.choice])
        if choice.logprobs:
            self._offsets[text.choice] += len(_text_of(_shown_tokens(text, self._request)))
        return [self._envelope.wrap([choice])]


def _render_choice(
    index: int,
    answer: Choice | Text,
    reason: str | None,
    request: CompletionRequest,
    tokens: TokenRenderer,
    offset: int = 0,
) -> CompletionChoice:
    """`offset` is the position of the first token in its choice's text."""
    logprobs = None if request.logprobs is None else _logprobs(_shown_tokens(answer, request), tokens, offset)
    choice = CompletionChoice(index, answer.text, logprobs, reason, tokens.ids(answer.token_ids))
    choice.prompt_logprobs = tokens.prompt_logprobs(answer.prompt)
    choice.prompt_token_ids = answer.prompt_ids or UNSET
    return choice


def _shown_tokens(answer: Choice | Text, request: CompletionRequest) -> PackedDetails:
    return answer.prompt + answer.tokens if request.echo else answer.tokens


def _logprobs(details: PackedDetails, tokens: TokenRenderer, offset: int) -> Logprobs:
    names, logprobs, offsets = [], [], []
    for token in details:
        names.append(tokens.name(token))
        logprobs.append(token.logprob)
        offsets.append(offset)
        offset += len(token.text)
    return Logprobs(names, logprobs, json_list(_top_logprobs(token, tokens) for token in details), offsets)


def _top_logprobs(token: TokenDetail, tokens: TokenRenderer) -> dict[str, float | None] | None:
    top: dict[str, float | None] = {}
    for candidate in (*tokens.top(token), token):  # Of tokens with the same text, the likeliest stays.
        top.setdefault(tokens.name(candidate), candidate.logprob)
    return None if token.logprob is None else top

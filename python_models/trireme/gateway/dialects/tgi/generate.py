"""TGI's /generate, /generate_stream and /."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from fastapi import Response

from trireme.config.request import SamplingParams
from trireme.gateway.dialects.sampling import streamed_if_large
from trireme.gateway.dialects.tgi.inputs import with_inputs
from trireme.gateway.dialects.tgi.schema import (
    Details,
    GenerateRequest,
    GenerateResponse,
    Parameters,
    PrefillToken,
    StreamDetails,
    StreamResponse,
    Token,
)
from trireme.gateway.errors import GatewayError
from trireme.gateway.events import Choice, End, EventStream, Text, collect, logprob_count
from trireme.gateway.http import SseBatch, SseResponse, json_list, json_response, rendering
from trireme.gateway.service import Job, Service
from trireme.text.details import TokenDetail, TokenLogprob

# TGI's names for the ensemble's fields.
_FIELD_NAMES = {
    "text_input": "inputs",
    "max_tokens": "max_new_tokens",
    "stop_words": "stop",
    "top_logprobs": "top_n_tokens",
    "guided_decoding_guide": "grammar",
    "Send no guide": "Leave out grammar",
}


async def generate(service: Service, request: GenerateRequest) -> Response:
    body, headers = await _generate(service, request)
    return json_response(body, headers)


async def generate_stream(service: Service, request: GenerateRequest) -> Response:
    if request.parameters.best_of > 1 or request.parameters.decoder_input_details:
        fix = "Leave them out, or use /generate."
        raise GatewayError("validation", f"best_of and decoder_input_details cannot be streamed. {fix}")
    job = Job([await _sampling_params(service, request, stream=True)], _FIELD_NAMES)
    return SseResponse(_render_stream(service.generate(job), request), _compute_headers(request))


async def compat_generate(service: Service, request: GenerateRequest) -> Response:
    """The route /. Like transformers' pipelines, it echoes a causal model's prompt and answers with a list."""
    if request.parameters.return_full_text is None:
        request.parameters.return_full_text = not await _is_encoder_decoder(service)
    if request.stream:
        return await generate_stream(service, request)
    body, headers = await _generate(service, request)
    return json_response([body], headers)


async def _sampling_params(service: Service, request: GenerateRequest, stream: bool) -> SamplingParams:
    given = request.parameters
    if given.watermark:
        raise GatewayError("validation", "watermark is not supported. Leave it out.")
    status = await service.ensemble.cached_status()
    given.apply_defaults(status.sampling_defaults)
    params = SamplingParams(
        truncate=given.truncate,
        adapter_id=given.adapter_id or service.served.adapter,
        max_tokens=given.max_new_tokens,
        stop_words=tuple(given.stop),
        temperature=given.temperature if given.is_sampled else 0,
        top_k=given.top_k,
        top_p=given.top_p,
        min_p=given.min_p,
        typical_p=given.typical_p,
        repetition_penalty=given.repetition_penalty,
        frequency_penalty=given.frequency_penalty,
        seed=given.seed,
        stream=stream,
        return_token_details=True,  # Even without `details`: see _tgi_text().
        top_logprobs=given.top_n_tokens,
    )
    params = await with_inputs(service, params, request.inputs)
    return streamed_if_large(given.grammar.constrain(params) if given.grammar else params, status.limits)


async def _is_encoder_decoder(service: Service) -> bool:
    return (await service.ensemble.cached_status()).limits.encoder


async def _generate(service: Service, request: GenerateRequest) -> tuple[GenerateResponse, dict[str, str]]:
    """The body and the headers of a response that is not streamed."""
    started_at = time.monotonic()
    given = request.parameters
    params = await _sampling_params(service, request, stream=False)
    _check_best_of(given, service.settings.max_best_of)
    if given.decoder_input_details and not await _is_encoder_decoder(service):
        params = replace(params, return_prompt_log_probs=True)
    choices, _ = await collect(service.generate(Job([params], _FIELD_NAMES, samples=given.best_of)))

    body, best = await rendering(logprob_count(choices), partial(_render_best, choices, request))
    headers = _timing_headers(choices[0].end, total_seconds=time.monotonic() - started_at)
    return body, _compute_headers(request) | headers | {"x-generated-tokens": str(best.end.generated_tokens)}


def _render_best(choices: list[Choice], request: GenerateRequest) -> tuple[GenerateResponse, Choice]:
    best, *others = sorted(choices, key=lambda choice: -choice.mean_logprob) if len(choices) > 1 else choices
    text, details = _render_choice(best, request)
    body = GenerateResponse(text)
    if request.parameters.details or request.parameters.decoder_input_details:
        body.details = details
        if others:
            details.best_of_sequences = [_render_other_choice(choice, request) for choice in others]
    return body, best


def _check_best_of(given: Parameters, max_best_of: int) -> None:
    if given.best_of > max_best_of:
        raise GatewayError("validation", f"best_of may be {max_best_of} (--max-best-of), not {given.best_of}.")
    if given.best_of > 1 and not given.is_sampled:
        raise GatewayError("validation", "best_of above 1 needs sampling. Set do_sample, and a temperature above 0.")


def _render_choice(choice: Choice, request: GenerateRequest) -> tuple[str, Details]:
    tokens = [_token(token) for token in choice.tokens]
    text = _tgi_text(tokens, len(choice.text), choice.end, request)
    details = Details(
        finish_reason=choice.end.finish_reason,
        generated_tokens=choice.end.generated_tokens,
        seed=_seed(choice.end, request),
        prefill=json_list(PrefillToken(token.id, token.text, token.logprob) for token in choice.prompt),
        tokens=json_list(tokens),
    )
    if request.parameters.top_n_tokens:
        details.top_tokens = json_list(map(_top_tokens, choice.tokens))
    return text, details


def _render_other_choice(choice: Choice, request: GenerateRequest) -> Details:
    text, details = _render_choice(choice, request)
    details.generated_text = text
    return details


async def _render_stream(stream: EventStream, request: GenerateRequest) -> AsyncGenerator[SseBatch, None]:
    """TGI sends one event for each token, and the whole text with the last."""
    tokens: list[Token] = []
    text_length = 0
    async with aclosing(stream):
        async for events in stream:
            batch: list[StreamResponse] = []
            for event in events:
                if isinstance(event, Text):
                    text_length += len(event.text)
                    for token in event.tokens:
                        tokens.append(_token(token))
                        batch.append(StreamResponse(index=len(tokens), token=tokens[-1]))
                        if token.top_logprobs:
                            batch[-1].top_tokens = _top_tokens(token)
                elif isinstance(event, End):
                    last = batch[-1]
                    last.generated_text = _tgi_text(tokens, text_length, event, request)
                    if request.parameters.details:
                        seed = _seed(event, request)
                        last.details = StreamDetails(
                            event.finish_reason, event.generated_tokens, seed, input_length=event.prompt_tokens
                        )
            yield batch


def _tgi_text(tokens: list[Token], length_before_stop: int, end: End, request: GenerateRequest) -> str:
    """`generated_text`. TGI's ends with the stop string, which the ensemble leaves out, so it is made from the tokens.

    If the last token goes on after the stop string, this also cuts that token's text, in place.
    """
    text = "".join(token.text for token in tokens if not token.special)
    if end.finish_reason == "stop_sequence" and not tokens[-1].special:
        tail = text[length_before_stop:]
        stop_length = min((len(stop) for stop in request.parameters.stop if stop and tail.startswith(stop)), default=0)
        if excess := len(tail) - stop_length:
            text = text[:-excess]
            tokens[-1].text = tokens[-1].text[:-excess]
    return request.inputs + text if request.parameters.return_full_text else text


def _token(token: TokenLogprob) -> Token:
    return Token(token.id, token.text, token.logprob, token.special)


def _top_tokens(token: TokenDetail) -> list[Token]:
    return [_token(alternative) for alternative in token.top_logprobs]


def _seed(end: End, request: GenerateRequest) -> int | None:
    return end.seed if request.parameters.is_sampled else None


def _compute_headers(request: GenerateRequest) -> dict[str, str]:
    return {"x-compute-type": "gpu+optimized", "x-compute-characters": str(len(request.inputs))}


def _timing_headers(end: End, total_seconds: float) -> dict[str, str]:
    def milliseconds(seconds: float) -> str:
        return str(int(1e3 * seconds))

    return {
        "x-validation-time": milliseconds(end.durations.validation),
        "x-queue-time": milliseconds(end.durations.queue),
        "x-total-time": milliseconds(total_seconds),
        "x-inference-time": milliseconds(end.durations.inference),
        "x-compute-time": str(total_seconds),  # TGI gives this one in seconds.
        "x-time-per-token": milliseconds(end.durations.inference / end.generated_tokens),
        "x-prompt-tokens": str(end.prompt_tokens),
    }

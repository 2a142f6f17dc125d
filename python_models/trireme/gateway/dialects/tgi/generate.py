"""text-generation-inference's own routes."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from importlib.metadata import version
from typing import Any

from fastapi import Response
from pydantic import Field

from trireme.config import limits
from trireme.gateway.dialects.formats import Format
from trireme.gateway.errors import Refusal
from trireme.gateway.http import Body, EventStream, json_response
from trireme.gateway.service import Choice, Service, seeded

_NAMES = {"text_input": "inputs", "max_tokens": "max_new_tokens", "stop_words": "stop", "top_logprobs": "top_n_tokens"}
_NAMES |= {"guided_decoding_guide": "grammar", "guided_decoding_guide_type": "type"}


class Parameters(Body):
    adapter_id: str = ""
    best_of: int = Field(default=1, ge=1)
    decoder_input_details: bool = False
    details: bool = False
    do_sample: bool = False
    frequency_penalty: float = 0
    grammar: Format | None = None
    max_new_tokens: int | None = None
    repetition_penalty: float = 1
    return_full_text: bool | None = None
    seed: int | None = None
    stop: list[str] = []
    temperature: float = 1
    top_k: int = 0
    top_n_tokens: int = 0
    top_p: float = 1
    truncate: int | None = None
    typical_p: float = 1
    watermark: bool = False

    @property
    def samples(self) -> bool:
        """As in TGI, a filter turns sampling on."""
        filtered = self.temperature != 1 or self.top_k != 0 or self.top_p != 1 or self.typical_p != 1
        return (self.do_sample or filtered) and self.temperature != 0


class GenerateRequest(Body):
    inputs: str
    parameters: Parameters = Parameters()
    stream: bool = False

    @property
    def lead(self) -> str:
        return self.inputs if self.parameters.return_full_text else ""


async def compatible(service: Service, request: GenerateRequest) -> Response:
    """The route /, which follows Hugging Face's pipelines: it echoes a causal model's prompt, and answers in a list."""
    if request.parameters.return_full_text is None:
        request.parameters.return_full_text = not (await service.ensemble.facts())["limits"]["encoder"]
    if request.stream:
        return await generate_stream(service, request)
    body, headers = await _generate(service, request)
    return json_response([body], headers)


async def generate(service: Service, request: GenerateRequest) -> Response:
    return json_response(*await _generate(service, request))


async def generate_stream(service: Service, request: GenerateRequest) -> Response:
    if request.parameters.best_of > 1 or request.parameters.decoder_input_details:
        raise Refusal("validation", "best_of and decoder_input_details cannot be streamed. Use /generate.")
    return EventStream(_events(service, request), _compute_headers(request))


async def tokenize(service: Service, request: GenerateRequest) -> Response:
    values = {"text_input": request.inputs, "truncate": request.parameters.truncate}
    return json_response((await spans(service, values))["tokenize_response"])


async def spans(service: Service, values: dict[str, Any]) -> dict[str, Any]:
    text, found = await service.ensemble.ask("tokens", values)
    tokens = [{"id": id, "text": text[start:stop], "start": start, "stop": stop} for id, start, stop in found]
    return {"tokenize_response": tokens, "templated_text": text}


async def info(service: Service) -> Response:
    status = await service.ensemble.status()
    own: dict[str, Any] = {
        "model_pipeline_tag": "text2text-generation" if status["limits"]["encoder"] else "text-generation",
        "max_best_of": service.settings.max_best_of,
        "max_client_batch_size": service.settings.max_client_batch_size,
        "max_stop_sequences": limits.WORDS,
        "validation_workers": 2,
        "router": "trireme",
        "version": version("trireme-llm"),
        "sha": None,
        "docker_label": None,
    }
    own |= {key: status[key] for key in ("model_id", "model_sha", "max_concurrent_requests")}
    return json_response(own | {key: status["limits"][key] for key in ("max_input_tokens", "max_total_tokens")})


async def _generate(service: Service, request: GenerateRequest) -> tuple[dict[str, Any], dict[str, str]]:
    began, given, values = time.monotonic(), request.parameters, _fields(request)
    if given.best_of > service.settings.max_best_of:
        raise Refusal(
            "validation", f"best_of may be {service.settings.max_best_of} (--max-best-of), not {given.best_of}."
        )
    if given.best_of > 1 and not given.samples:
        raise Refusal("validation", "best_of above 1 needs sampling. Set do_sample.")
    if given.decoder_input_details:
        values["return_prompt_log_probs"] = not (await service.ensemble.facts())["limits"]["encoder"]
    choices = await service.finish(seeded(values, given.best_of), _NAMES)
    best, *others = (_details(choice, request) for choice in sorted(choices, key=lambda c: -c.mean_logprob))
    body = {"generated_text": best.pop("generated_text")}
    if given.details or given.decoder_input_details:
        body["details"] = best | ({"best_of_sequences": others} if others else {})
    seconds = choices[0].seconds | {"total": time.monotonic() - began}
    headers: dict[str, float] = {f"x-{part}-time": int(1e3 * value) for part, value in seconds.items()} | {
        "x-compute-time": seconds["total"],
        "x-time-per-token": int(1e3 * seconds["inference"] / choices[0].new_tokens),
        "x-prompt-tokens": choices[0].prompt_tokens,
        "x-generated-tokens": best["generated_tokens"],
    }
    return body, _compute_headers(request) | {name: str(value) for name, value in headers.items()}


async def _events(service: Service, request: GenerateRequest) -> AsyncGenerator[list[Any], None]:
    async with aclosing(service.stream(seeded(_fields(request) | {"stream": True}, 1), _NAMES)) as updates:
        async for choice, piece in updates:
            text, events = _final_text(choice) if choice.finish_reason else "", list[dict[str, Any]]()
            for index, token in enumerate(piece.details["tokens"], choice.new_tokens - piece.new_tokens + 1):
                top = {"top_tokens": [*map(_token, token["top_logprobs"])]} if token["top_logprobs"] else {}
                events.append({"index": index, "token": _token(token), **top, "generated_text": None, "details": None})
            if choice.finish_reason:
                events[-1]["generated_text"] = request.lead + text
                if request.parameters.details:
                    events[-1]["details"] = _summary(choice, request) | {"input_length": choice.prompt_tokens}
            yield events


def _fields(request: GenerateRequest) -> dict[str, Any]:
    given = request.parameters
    if given.watermark:
        raise Refusal("validation", "watermark is not supported. Leave it out.")
    same = ("adapter_id", "frequency_penalty", "repetition_penalty", "seed", "top_k", "top_p", "truncate", "typical_p")
    return {
        **{name: getattr(given, name) for name in same},
        **(given.grammar.fields() if given.grammar else {}),
        "text_input": request.inputs,
        "max_tokens": given.max_new_tokens,
        "stop_words": given.stop,
        "temperature": given.temperature if given.samples else 0,
        "top_logprobs": given.top_n_tokens,
        "return_token_details": True,
    }


def _final_text(choice: Choice) -> str:
    """TGI's text ends with the stop string, which the ensemble leaves out. The last token is cut to end there too."""
    text = "".join(token["text"] for token in choice.tokens if not token["special"])
    rest = text[len(choice.text) :]
    if choice.finish_reason == "stop_sequence" and not choice.tokens[-1]["special"]:
        kept = min((len(stop) for stop in choice.values["stop_words"] if stop and rest.startswith(stop)), default=0)
        if excess := len(rest) - kept:
            text, choice.tokens[-1]["text"] = text[:-excess], choice.tokens[-1]["text"][:-excess]
    return text


def _summary(choice: Choice, request: GenerateRequest) -> dict[str, Any]:
    seed = choice.values["seed"] if request.parameters.samples else None
    return {"finish_reason": choice.finish_reason, "generated_tokens": choice.new_tokens, "seed": seed}


def _details(choice: Choice, request: GenerateRequest) -> dict[str, Any]:
    details: dict[str, Any] = {"generated_text": request.lead + _final_text(choice), **_summary(choice, request)}
    details["prefill"] = [{key: token[key] for key in ("id", "text", "logprob")} for token in choice.prompt]
    details["tokens"] = [*map(_token, choice.tokens)]
    if request.parameters.top_n_tokens:
        details["top_tokens"] = [[*map(_token, token["top_logprobs"])] for token in choice.tokens]
    return details


def _token(token: dict[str, Any]) -> dict[str, Any]:
    return {key: token[key] for key in ("id", "text", "logprob", "special")}


def _compute_headers(request: GenerateRequest) -> dict[str, str]:
    return {"x-compute-type": "gpu+optimized", "x-compute-characters": str(len(request.inputs))}

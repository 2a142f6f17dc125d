"""OpenAI's /v1/completions."""

from collections import Counter
from typing import Any

from fastapi import Response
from pydantic import Field, StrictInt

from trireme.gateway.dialects.openai import common as openai
from trireme.gateway.errors import Refusal
from trireme.gateway.http import EventStream, json_response
from trireme.gateway.service import Choice, Service, seeded
from trireme.gateway.triton import Piece

_KIND = "text_completion"


class CompletionRequest(openai.Sampling):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    best_of: int | None = None
    suffix: str = ""

    @property
    def prompts(self) -> list[Any]:
        one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if one else list(self.prompt)

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0


async def completions(service: Service, request: CompletionRequest) -> Response:
    samples = request.best_of or request.n
    _check(service, request, samples)
    values = await request.fields(service) | {
        "max_tokens": 1 if request.only_echoes else request.max_tokens,
        "top_logprobs": request.logprobs,
        "return_token_details": request.logprobs is not None or samples > request.n,
        "return_prompt_log_probs": request.echo and (request.logprobs is not None or request.only_echoes),
        "exclude_input_in_output": not request.echo or isinstance(request.prompts[0], str),
    }
    requests = [
        each
        for prompt in request.prompts
        for each in seeded(values | {"text_input" if isinstance(prompt, str) else "input_ids": prompt}, samples)
    ]
    offsets, echoed = Counter[int](), set[int]()

    def describe(choice: Choice, text: str, prompt: list[Any], tokens: list[Any]) -> dict[str, Any]:
        given = choice.values.get("text_input")
        if request.only_echoes:  # The engine cannot score a prompt without drawing a token, which is dropped here.
            text, tokens = given or "".join(token["text"] for token in prompt), []
            choice.new_tokens, choice.finish_reason = 0, "length"
        elif request.echo and given and choice.index not in echoed:
            text = given + text
            echoed.add(choice.index)
        logprobs = None if request.logprobs is None else _logprobs([*prompt, *tokens], offsets, choice.index)
        return {"text": text, "logprobs": logprobs, "finish_reason": openai.finish_reason(choice)}

    def describe_piece(choice: Choice, piece: Piece) -> list[dict[str, Any]]:
        return [describe(choice, piece.text, piece.details.get("prompt", []), piece.details.get("tokens", []))]

    if request.stream:
        return EventStream(openai.chunks(service, request, requests, _KIND, describe_piece))
    choices, kept = await service.finish(requests, openai.NAMES), []
    for start in range(0, len(choices), samples):
        own = choices[start : start + samples]
        kept += sorted(own, key=lambda choice: -choice.mean_logprob)[: request.n] if samples > request.n else own
    described = [{"index": n, **describe(each, each.text, each.prompt, each.tokens)} for n, each in enumerate(kept)]
    head = await openai.envelope(service, _KIND, values)
    return json_response(head | {"choices": described, "usage": openai.usage(choices, samples)})


def _check(service: Service, request: CompletionRequest, samples: int) -> None:
    settings, count = service.settings, len(request.prompts)
    if request.suffix:
        raise Refusal("validation", "suffix is not supported. Put the model's fill-in-the-middle tokens in the prompt.")
    if count > settings.max_client_batch_size:
        most = f"{settings.max_client_batch_size} prompts (--max-client-batch-size)"
        raise Refusal("validation", f"prompt may hold {most}, not {count}.")
    if samples != request.n and (request.stream or not request.n < samples <= settings.max_best_of):
        most = f"{settings.max_best_of} (--max-best-of)"
        raise Refusal("validation", f"best_of must be from n to {most}, and cannot be streamed.")


def _logprobs(tokens: list[dict[str, Any]], offsets: Counter[int], index: int) -> dict[str, Any]:
    starts, tops = [], []
    for token in tokens:
        starts.append(offsets[index])
        offsets[index] += len(token["text"])
        top: dict[str, float] = {}
        for each in (*token["top_logprobs"], token):  # Of tokens with the same text, the likeliest stays.
            top.setdefault(each["text"], each["logprob"])
        tops.append(None if token["logprob"] is None else top)
    return {
        "tokens": [token["text"] for token in tokens],
        "token_logprobs": [token["logprob"] for token in tokens],
        "top_logprobs": tops,
        "text_offset": starts,
    }

"""What OpenAI's completions and chat routes share, and its list of models."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from importlib.metadata import version
from pathlib import PurePath
from typing import Any

from fastapi import Response
from pydantic import Field

from trireme.gateway.dialects.formats import Format
from trireme.gateway.errors import Refusal
from trireme.gateway.http import Body, as_json, json_response
from trireme.gateway.service import Choice, Service
from trireme.gateway.triton import Piece

NAMES = {"text_input": "prompt", "input_ids": "prompt", "stop_words": "stop", "adapter_id": "model"}
NAMES |= {"guided_decoding_guide": "response_format", "guided_decoding_guide_type": "type"}
_BASE_NAMES = ("", "tgi", "dummy")  # huggingface_hub sends the last when it is given only an address.
_FINGERPRINT = f"trireme-{version('trireme-llm')}"


class StreamOptions(Body):
    include_usage: bool = False


class Sampling(Body):
    model: str = ""
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: str | list[str] = []
    logit_bias: dict[str, float] | list[float] = {}  # TGI takes a list, and ignores it.
    response_format: Format | None = None
    # These go to the ensemble as they are. OpenAI itself has only the first five.
    temperature: float = 1
    top_p: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int | None = None
    top_k: int = 0
    min_p: float = 0
    repetition_penalty: float = 1
    min_tokens: int = 0
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    async def fields(self, service: Service) -> dict[str, Any]:
        if self.n > service.settings.max_best_of:
            raise Refusal("validation", f"n may be {service.settings.max_best_of} (--max-best-of), not {self.n}.")
        names = list(Sampling.model_fields)
        values = {name: getattr(self, name) for name in names[names.index("temperature") :]}
        return values | {
            "adapter_id": await _adapter(service, self.model),
            "stream": self.stream,
            "stop_words": self.stop,
            "seed": self.seed % 2**64 if self.seed else self.seed,  # OpenAI's are signed.
            "top_k": 0 if self.top_k == -1 else self.top_k,
            **({"top_p": 1, "temperature": 0} if self.top_p == 0 else {}),
            "logit_bias": as_json(self.logit_bias) if self.logit_bias else "",
            **(self.response_format.fields() if self.response_format else {}),
        }


async def models(service: Service, name: str | None = None) -> Response:
    facts = await service.ensemble.status()
    listed = {
        id: {"id": id, "object": "model", "created": 0, "owned_by": "trireme"}
        for id in (facts["model_id"], *facts["limits"]["adapters"])
    }
    if name is None:
        return json_response({"object": "list", "data": list(listed.values())})
    return json_response(listed[await _adapter(service, name) or facts["model_id"]])


async def envelope(service: Service, kind: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "id": f"{'cmpl' if kind == 'text_completion' else 'chatcmpl'}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": values["adapter_id"] or (await service.ensemble.facts())["model_id"],
        "system_fingerprint": _FINGERPRINT,
    }


def usage(choices: Iterable[Choice], samples: int) -> dict[str, int]:
    """A prompt counts once, however many samples it has."""
    prompt = completion = 0
    for choice in choices:
        prompt += choice.prompt_tokens * (choice.index % samples == 0)
        completion += choice.new_tokens
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def finish_reason(choice: Choice) -> str | None:
    return {"": None, "length": "length"}.get(choice.finish_reason, "stop")


async def chunks(
    service: Service,
    request: Sampling,
    requests: Sequence[Mapping[str, Any]],
    kind: str,
    describe: Callable[[Choice, Piece], list[dict[str, Any]]],
    names: Mapping[str, str] = NAMES,
) -> AsyncGenerator[list[Any], None]:
    head, choices = await envelope(service, kind, requests[0]), {}
    async with aclosing(service.stream(requests, names)) as updates:
        async for choice, piece in updates:
            choices[choice.index] = choice
            yield [head | {"choices": [{"index": choice.index, **each}]} for each in describe(choice, piece)]
    if request.stream_options.include_usage:
        yield [head | {"choices": [], "usage": usage(choices.values(), request.n)}]
    yield ["[DONE]"]


async def _adapter(service: Service, model: str) -> str:
    for look in (service.ensemble.facts, service.ensemble.status):  # Triton may have loaded another model since.
        facts = await look()
        if model in facts["limits"]["adapters"]:
            return model
        if model in (*_BASE_NAMES, service.settings.name) or PurePath(model).name == PurePath(facts["model_id"]).name:
            return ""
    known = ", ".join(["tgi", facts["model_id"], *facts["limits"]["adapters"]])
    raise Refusal("not_found", f"There is no model {model[:100]!r}. Use one of: {known}.")

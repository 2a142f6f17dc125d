"""The sampling fields of OpenAI's and Anthropic's routes, which sample at temperature 1 unless told otherwise."""

from dataclasses import replace
from typing import Any

from trireme.config.request import SamplingParams
from trireme.gateway.service import Service


async def with_sampling_fields(service: Service, params: SamplingParams, **fields: float | None) -> SamplingParams:
    """Sets `temperature`, `top_p` and the like. One that is None or absent gets the server's default."""
    defaults = (await service.ensemble.cached_status()).sampling_defaults
    values: dict[str, Any] = {name: value for name, value in defaults.fill(fields).items() if value is not None}
    values.setdefault("temperature", 1.0)
    if values.get("top_k") == -1:  # vLLM's clients send -1 for "all".
        values["top_k"] = 0
    if values.get("top_p") == 0:  # This leaves only the likeliest token, which the ensemble calls greedy.
        values |= {"top_p": 1.0, "temperature": 0.0}
    return replace(params, **values)

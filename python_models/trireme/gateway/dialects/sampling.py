"""What several dialects do alike to a request's sampling parameters."""

from dataclasses import replace
from typing import Any

from trireme.config.limits import PROMPT_LOGPROBS
from trireme.config.request import Limits, SamplingParams
from trireme.gateway.service import Service


async def with_sampling_fields(service: Service, params: SamplingParams, **fields: float | None) -> SamplingParams:
    """Sets `temperature`, `top_p` and the like. One that is None or absent gets the server's default.

    It is for OpenAI's and Anthropic's routes, which sample at temperature 1 unless told otherwise.
    """
    status = await service.ensemble.cached_status()
    defaults = status.sampling_defaults
    values: dict[str, Any] = {name: value for name, value in defaults.fill(fields).items() if value is not None}
    values.setdefault("temperature", 1.0)
    if values.get("top_k") == -1:  # vLLM's clients send -1 for "all".
        values["top_k"] = 0
    if values.get("top_p") == 0:  # This leaves only the likeliest token, which the ensemble calls greedy.
        values |= {"top_p": 1.0, "temperature": 0.0}
    return streamed_if_large(replace(params, **values), status.limits)


def streamed_if_large(params: SamplingParams, limits: Limits) -> SamplingParams:
    """An answer that may have very many log-probabilities comes from Triton in pieces, even if it is returned whole."""
    most = (params.max_tokens or limits.max_total_tokens) * (1 + params.top_logprobs)
    return replace(params, stream=True) if params.top_logprobs and most > PROMPT_LOGPROBS else params

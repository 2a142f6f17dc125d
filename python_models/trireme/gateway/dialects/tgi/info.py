"""TGI's /info."""

from importlib.metadata import version

from fastapi import Response
from msgspec import Struct

from trireme.config import limits
from trireme.config.request import Limits
from trireme.gateway.http import json_response
from trireme.gateway.service import Service


class Info(Struct, kw_only=True):
    model_pipeline_tag: str
    max_best_of: int
    max_client_batch_size: int
    max_stop_sequences: int = limits.WORDS
    validation_workers: int = 2  # The threads of the `tokenizer` model.
    router: str = "trireme"
    version: str
    sha: None = None
    docker_label: None = None
    model_id: str
    model_sha: str | None
    max_concurrent_requests: int
    max_input_tokens: int
    max_total_tokens: int


async def info(service: Service) -> Response:
    status = await service.ensemble.status()
    body = Info(
        model_pipeline_tag=_pipeline_tag(status.limits),
        max_best_of=service.settings.max_best_of,
        max_client_batch_size=service.settings.max_client_batch_size,
        version=version("trireme-llm"),
        model_id=status.model_id,
        model_sha=status.model_sha,
        max_concurrent_requests=status.max_concurrent_requests,
        max_input_tokens=status.limits.max_input_tokens,
        max_total_tokens=status.limits.max_total_tokens,
    )
    return json_response(body)


def _pipeline_tag(model: Limits) -> str:
    """The Hub's name for the model's task."""
    if not model.image_refusal:
        return "image-text-to-text"
    return "text2text-generation" if model.encoder else "text-generation"

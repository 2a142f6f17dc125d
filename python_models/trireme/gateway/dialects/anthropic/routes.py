"""POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response

from trireme.gateway.dialects.anthropic.params import FIELD_NAMES, prompt_params, sampling_params
from trireme.gateway.dialects.anthropic.render import Renderer
from trireme.gateway.dialects.anthropic.requests import CountTokensRequest, MessagesRequest
from trireme.gateway.dialects.anthropic.schema import TokenCount
from trireme.gateway.dialects.blocks import in_blocks
from trireme.gateway.dialects.openai.common import model_name
from trireme.gateway.errors import GatewayError
from trireme.gateway.events import EventStream
from trireme.gateway.http import NamedSseResponse, SseBatch, json_response
from trireme.gateway.service import Job, Service


async def messages(service: Service, request: MessagesRequest) -> Response:
    params = await sampling_params(service, request)
    renderer = Renderer(request, await model_name(service, params))
    events = _render_stream(service.generate(Job([params], FIELD_NAMES)), renderer)
    if request.stream:
        return NamedSseResponse(events)
    async for _ in events:
        pass
    return json_response(renderer.message)


async def count_tokens(service: Service, request: CountTokensRequest) -> Response:
    params = await prompt_params(service, request)
    try:
        prompt = await service.ensemble.tokenize(params)
    except GatewayError as error:
        raise error.with_field_names(FIELD_NAMES) from None
    return json_response(TokenCount(len(prompt.tokens)))


async def _render_stream(stream: EventStream, renderer: Renderer) -> AsyncGenerator[SseBatch, None]:
    async with aclosing(in_blocks(stream)) as batches:
        async for steps in batches:
            yield renderer.events(steps)

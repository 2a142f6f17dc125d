"""POST /v1/responses."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response

from trireme.gateway.dialects.blocks import in_blocks
from trireme.gateway.dialects.openai.common import model_name
from trireme.gateway.dialects.responses.params import FIELD_NAMES, sampling_params
from trireme.gateway.dialects.responses.render import Renderer
from trireme.gateway.dialects.responses.requests import ResponsesRequest
from trireme.gateway.errors import GatewayError
from trireme.gateway.events import EventStream
from trireme.gateway.http import NamedSseResponse, SseBatch, json_response
from trireme.gateway.service import Job, Service


async def responses(service: Service, request: ResponsesRequest) -> Response:
    params = await sampling_params(service, request)
    renderer = Renderer(request, params, await model_name(service, params))
    stream = service.generate(Job([params], FIELD_NAMES))
    if request.stream:
        return NamedSseResponse(_render_stream(stream, renderer))
    async for _ in in_blocks(stream, renderer.events):
        pass
    return json_response(renderer.response)


async def _render_stream(stream: EventStream, renderer: Renderer) -> AsyncGenerator[SseBatch, None]:
    try:
        async with aclosing(in_blocks(stream, renderer.events)) as batches:
            async for events in batches:
                yield events
    except GatewayError as error:
        if not renderer.has_begun:  # It can still have its HTTP status.
            raise
        yield renderer.failure(error)

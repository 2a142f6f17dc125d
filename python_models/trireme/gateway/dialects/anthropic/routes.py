"""POST /v1/messages and /v1/messages/count_tokens."""

from fastapi import Response

from trireme.gateway.dialects.anthropic.params import field_names, prompt_params, sampling_params
from trireme.gateway.dialects.anthropic.render import Renderer
from trireme.gateway.dialects.anthropic.requests import CountTokensRequest, MessagesRequest
from trireme.gateway.dialects.anthropic.schema import TokenCount
from trireme.gateway.dialects.blocks import in_blocks
from trireme.gateway.dialects.openai.common import model_name
from trireme.gateway.errors import GatewayError
from trireme.gateway.http import NamedSseResponse, json_response
from trireme.gateway.service import Job, Service


async def messages(service: Service, request: MessagesRequest) -> Response:
    params = await sampling_params(service, request)
    renderer = Renderer(request, await model_name(service, params))
    events = in_blocks(service.generate(Job([params], field_names(request))), renderer.events)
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
        raise error.with_field_names(field_names(request)) from None
    return json_response(TokenCount(len(prompt.ids)))

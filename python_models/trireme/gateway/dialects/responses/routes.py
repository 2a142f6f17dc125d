"""POST /v1/responses."""

from fastapi import Response

from trireme.gateway.dialects.responses.requests import ResponsesRequest
from trireme.gateway.errors import GatewayError
from trireme.gateway.service import Service


async def responses(service: Service, request: ResponsesRequest) -> Response:
    raise GatewayError("not_found", "This route is not served yet. Use /v1/chat/completions.")

"""POST /v1/messages and /v1/messages/count_tokens."""

from fastapi import Response

from trireme.gateway.dialects.anthropic.requests import CountTokensRequest, MessagesRequest
from trireme.gateway.errors import GatewayError
from trireme.gateway.service import Service


async def messages(service: Service, request: MessagesRequest) -> Response:
    raise GatewayError("not_found", "This route is not served yet. Use /v1/chat/completions.")


async def count_tokens(service: Service, request: CountTokensRequest) -> Response:
    raise GatewayError("not_found", "This route is not served yet. Use /chat_tokenize.")

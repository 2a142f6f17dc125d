"""The bodies that /v1/messages and /v1/messages/count_tokens take."""

from trireme.gateway.http import Body


class CountTokensRequest(Body):
    model: str = ""


class MessagesRequest(CountTokensRequest):
    max_tokens: int

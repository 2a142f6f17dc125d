"""The body that /v1/responses takes."""

from trireme.gateway.http import Body


class ResponsesRequest(Body):
    model: str = ""

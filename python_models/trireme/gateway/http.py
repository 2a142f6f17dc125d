"""HTTP bodies: requests are validated by pydantic, and responses are msgspec Structs sent as JSON or as SSE."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, TypeVar

import msgspec
from fastapi import Response
from pydantic import BaseModel, ValidationError, model_validator
from starlette.types import Receive, Scope, Send

from trireme.gateway.errors import GatewayError

_KEEP_ALIVE_SECONDS = 15  # Proxies drop a silent connection, and a restart of the engine can take minutes.
_MAX_PROBLEMS = 3  # Named in one error.
_Parsed = TypeVar("_Parsed", bound=BaseModel)

# The data of server-sent events that are written together. A Raw is sent as it is, and need not be JSON.
SseBatch = Sequence[msgspec.Struct | msgspec.Raw]


class Body(BaseModel):
    """The base of every JSON object in a request. As in TGI, unknown keys are ignored, and null means the default."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None}


def parse_body(model: type[_Parsed], body: bytes) -> _Parsed:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        problems = []
        for problem in error.errors()[:_MAX_PROBLEMS]:
            where = ".".join(map(str, problem["loc"])) or "The body"
            problems.append(f"{where}: {problem['msg']}")
        raise GatewayError("validation", "; ".join(problems) + ".") from None


def as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def json_response(
    body: msgspec.Struct | Sequence[msgspec.Struct], headers: Mapping[str, str] | None = None, status: int = 200
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def error_response(error: GatewayError, path: str, headers: Mapping[str, str] | None = None) -> Response:
    return json_response(error.body(path), headers, error.status(path))


class SseResponse(Response):
    """Server-sent events. The status line waits for the first batch, so that a bad request still gets its 4xx."""

    def __init__(self, batches: AsyncGenerator[SseBatch, None], headers: Mapping[str, str] | None = None) -> None:
        self._batches = batches
        self.background = None
        self.status_code = 200
        sse_headers = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
        self.init_headers({**sse_headers, **(headers or {})})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(batch: SseBatch) -> None:
            if body := b"".join(map(self._encode, batch)):
                await send({"type": "http.response.body", "body": body, "more_body": True})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                await send({"type": "http.response.body", "body": b":\n\n", "more_body": True})  # An SSE comment.

        async with aclosing(self._batches):
            first = await anext(self._batches)
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            keeping_alive = asyncio.create_task(keep_alive())
            try:
                await write(first)
                async for batch in self._batches:
                    await write(batch)
            except GatewayError as error:
                await write([error.body(scope["path"])])
            finally:
                keeping_alive.cancel()
        await send({"type": "http.response.body"})

    def _encode(self, data: Any) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(data)


class NamedSseResponse(SseResponse):
    """Server-sent events that are named after the `type` field of their data."""

    def _encode(self, data: Any) -> bytes:
        return b"event: %b\n%b" % (data.type.encode(), super()._encode(data))

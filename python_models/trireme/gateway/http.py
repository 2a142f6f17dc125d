"""HTTP bodies: requests are validated by pydantic, and responses are msgspec Structs sent as JSON or as SSE."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import msgspec
from fastapi import Response
from pydantic import BaseModel, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema
from starlette.types import Receive, Scope, Send

from trireme.config.limits import BODY_CONTAINERS, has_more_marks
from trireme.gateway.errors import GatewayError

_KEEP_ALIVE_SECONDS = 15  # Proxies drop a silent connection, and a restart of the engine can take minutes.
_MAX_PROBLEMS = 3  # Named in one error.
_SMALL_BODY = 32 << 10  # Bytes.
_FEW_ITEMS = 2048  # Tokens or log-probabilities, which take a few milliseconds to render.
_ITEMS_AT_ONCE = 128
# Few, because the event loop competes with each for the interpreter's lock. A request uses one at a time.
_THREADS = ThreadPoolExecutor(2, thread_name_prefix="large-requests")
_Parsed = TypeVar("_Parsed", bound=BaseModel)
_Result = TypeVar("_Result")

# The data of server-sent events that are written together. A Raw is sent as it is, and need not be JSON.
SseBatch = Sequence[msgspec.Struct | msgspec.Raw]


def _fail_fast(schema: Any) -> None:
    """Makes each list and dict stop at its first bad item. A million errors would take pydantic many seconds."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = list(schema.values())
    if isinstance(schema, list | tuple):
        for part in schema:
            _fail_fast(part)


class Body(BaseModel):
    """The base of every JSON object in a request. As in TGI, unknown keys are ignored, and null means the default."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _fail_fast(schema)
        return schema


async def parse_body(model: type[_Parsed], body: bytes) -> _Parsed:
    return await reading(len(body), partial(_validate, model, body))


async def reading(size: int, read: Callable[[], _Result]) -> _Result:
    """Calls `read`, in a thread if it has many bytes to go through. Other requests go on meanwhile."""
    if size <= _SMALL_BODY:
        return read()
    return await asyncio.get_running_loop().run_in_executor(_THREADS, read)


def _validate(model: type[_Parsed], body: bytes) -> _Parsed:
    if has_more_marks(body, b"[{", BODY_CONTAINERS):
        message = f"The body may hold {BODY_CONTAINERS} objects and arrays, and this has more. Shorten it."
        raise GatewayError("too_large", message)
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        problems = []
        for problem in error.errors()[:_MAX_PROBLEMS]:
            where = ".".join(str(part)[:100] for part in problem["loc"]) or "The body"
            problems.append(f"{where}: {problem['msg']}")
        raise GatewayError("validation", "; ".join(problems) + ".") from None


def as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def json_list(items: Iterable[Any]) -> msgspec.Raw:
    """Encodes a list that may be very long, a few items at a time, so that they never all exist as objects."""
    items = iter(items)
    pieces = []
    while some := list(islice(items, _ITEMS_AT_ONCE)):
        pieces.append(msgspec.json.encode(some)[1:-1])
    return msgspec.Raw(b"".join([b"[", b",".join(pieces), b"]"]))


async def rendering(items: int, render: Callable[[], _Result]) -> _Result:
    """Calls `render`, in a thread if it has many items to go through. Other requests go on meanwhile."""
    if items <= _FEW_ITEMS:
        return render()
    return await asyncio.get_running_loop().run_in_executor(_THREADS, render)


def json_response(
    body: msgspec.Struct | Sequence[msgspec.Struct] | msgspec.Raw,
    headers: Mapping[str, str] | None = None,
    status: int = 200,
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

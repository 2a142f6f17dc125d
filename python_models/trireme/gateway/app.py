"""The gateway's FastAPI application: the table of routes, and those routes that belong to no dialect."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from importlib.resources import files
from typing import TYPE_CHECKING, Any, TypeVar

import starlette.exceptions
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from opentelemetry.trace import NoOpTracer
from prometheus_client import generate_latest
from starlette.types import Scope

from trireme.gateway.catalog import Catalog
from trireme.gateway.dialects.adapters import LoadAdapterRequest, UnloadAdapterRequest, load_adapter, unload_adapter
from trireme.gateway.dialects.anthropic.requests import CountTokensRequest, MessagesRequest
from trireme.gateway.dialects.anthropic.routes import count_tokens, messages
from trireme.gateway.dialects.openai.chat import chat_completions
from trireme.gateway.dialects.openai.completions import completions
from trireme.gateway.dialects.openai.models import list_models, retrieve_model
from trireme.gateway.dialects.openai.requests import ChatRequest, CompletionRequest
from trireme.gateway.dialects.responses.requests import ResponsesRequest
from trireme.gateway.dialects.responses.routes import responses
from trireme.gateway.dialects.tgi.generate import compat_generate, generate, generate_stream
from trireme.gateway.dialects.tgi.info import info
from trireme.gateway.dialects.tgi.schema import GenerateRequest
from trireme.gateway.dialects.tokenize import (
    DetokenizeRequest,
    VllmTokenizeRequest,
    chat_tokenize,
    detokenize,
    render_chat,
    render_responses,
    tokenize,
)
from trireme.gateway.errors import ErrorBody, GatewayError
from trireme.gateway.guard import HEALTH_PATHS, Guard
from trireme.gateway.http import Body, error_response, json_response, parse_body
from trireme.gateway.observe.metrics import Metrics
from trireme.gateway.observe.middleware import Observer
from trireme.gateway.observe.router_gauges import RouterGauges
from trireme.gateway.service import Service
from trireme.gateway.settings import Settings

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

    from trireme.gateway.media.fetch import Fetcher

# The playground may load nothing, may call only this server, and may not be framed.
_PLAYGROUND_POLICY = (
    "default-src 'none'; connect-src 'self'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src data:; frame-ancestors 'none'"
)
_Body = TypeVar("_Body", bound=Body)


@dataclass(frozen=True)
class _Shared:
    """What all of a process's requests have in common."""

    settings: Settings
    catalog: Catalog
    metrics: Metrics
    fetcher: "Fetcher | None"


def make_app(settings: Settings) -> FastAPI:
    traces = _tracer_provider(settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, _Shared]]:
        catalog = Catalog(settings.triton, settings.names)  # It must be made in the loop that will use it.
        fetcher = _fetcher(settings)
        yield {"shared": _Shared(settings, catalog, Metrics(settings.shares_metrics), fetcher)}
        await catalog.close()
        if fetcher:
            await fetcher.close()
        if traces:
            traces.shutdown()

    def post(
        path: str, body: type[_Body], route: Callable[[Service, _Body], Awaitable[Response]], tokenizes: bool = False
    ) -> None:
        """FastAPI's own parsing is not used, as TGI's clients need not send a Content-Type."""

        async def endpoint(request: Request) -> Response:
            parsed = await parse_body(body, await request.body())
            return await route(await _service(request, parsed, tokenizes), parsed)

        app.add_route(path, endpoint, ["POST"])

    app = FastAPI(
        lifespan=lifespan,
        openapi_url=None,
        exception_handlers={GatewayError: _on_error, 404: _on_unknown_route, 405: _on_unknown_route, 500: _on_fault},
    )
    post("/", GenerateRequest, compat_generate)
    post("/generate", GenerateRequest, generate)
    post("/generate_stream", GenerateRequest, generate_stream)
    app.add_route("/tokenize", _tokenize, ["POST"])
    post("/detokenize", DetokenizeRequest, detokenize, tokenizes=True)
    post("/chat_tokenize", ChatRequest, chat_tokenize, tokenizes=True)
    post("/v1/completions", CompletionRequest, completions)
    post("/v1/chat/completions", ChatRequest, chat_completions)
    post("/v1/chat/completions/render", ChatRequest, render_chat, tokenizes=True)
    post("/v1/responses", ResponsesRequest, responses)
    post("/v1/responses/render", ResponsesRequest, render_responses, tokenizes=True)
    post("/v1/messages", MessagesRequest, messages)
    post("/v1/messages/count_tokens", CountTokensRequest, count_tokens)
    post("/v1/load_lora_adapter", LoadAdapterRequest, load_adapter)
    post("/v1/unload_lora_adapter", UnloadAdapterRequest, unload_adapter)
    app.add_route("/invocations", _invocations, ["POST"])
    for path in HEALTH_PATHS:
        app.add_route(path, _health)
    app.add_route("/info", _info)
    app.add_route("/metrics", _metrics)
    app.add_route("/playground", _playground)
    app.add_route("/v1/models", _list_models)
    app.add_route("/v1/models/{name:path}", _retrieve_model)

    app.add_middleware(Guard, settings=settings, takes_images=_takes_images)
    tracer = traces.get_tracer("trireme") if traces else NoOpTracer()
    app.add_middleware(Observer, tracer=tracer, log=settings.request_log)
    if origins := settings.cors_allow_origin:  # Added last, so it runs first: a preflight request carries no key.
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    return app


def _tracer_provider(settings: Settings) -> "TracerProvider | None":
    if not settings.otlp:
        return None
    from trireme.gateway.observe.otlp import tracer_provider  # A slow import.

    return tracer_provider(settings.otlp)


def _fetcher(settings: Settings) -> "Fetcher | None":
    if not settings.allowed_media_domains:
        return None
    from trireme.gateway.media.fetch import Fetcher  # A slow import.

    return Fetcher(settings.allowed_media_domains)


async def _takes_images(scope: Scope) -> bool:
    return await _shared(Request(scope)).catalog.takes_images()


def _shared(request: Request) -> _Shared:
    shared: _Shared = request.state.shared
    return shared


async def _service(request: Request, body: Body | None = None, tokenizes: bool = False) -> Service:
    """For the model that the body names, or else the path's query."""
    shared = _shared(request)
    find = shared.catalog.find_tokenizer if tokenizes else shared.catalog.find
    try:
        served = await find(getattr(body, "model", "") or request.query_params.get("model", ""))
    except GatewayError as error:
        raise error.with_field_names({} if hasattr(body, "model") else {"Set `model`, or add": "Add"}) from None
    return Service(shared.settings, shared.catalog, served, shared.metrics, request.state.observation, shared.fetcher)


class _Invocation(Body):
    """Just enough of a body to tell which route it is meant for."""

    messages: Any = None
    prompt: Any = None


async def _invocations(request: Request) -> Response:
    """SageMaker sends every kind of request to this one route."""
    body = await request.body()
    invocation = await parse_body(_Invocation, body)
    if invocation.messages:
        chat = await parse_body(ChatRequest, body)
        return await chat_completions(await _service(request, chat), chat)
    if invocation.prompt:
        completion = await parse_body(CompletionRequest, body)
        return await completions(await _service(request, completion), completion)
    return await compat_generate(await _service(request), await parse_body(GenerateRequest, body))


async def _tokenize(request: Request) -> Response:
    body = await request.body()
    parsed = await parse_body(VllmTokenizeRequest, body)
    return await tokenize(await _service(request, parsed, tokenizes=True), parsed, body)


async def _health(request: Request) -> Response:
    """Whether any model can serve, or the one in the query. It needs no key, so it does not say what is wrong."""
    with suppress(GatewayError):
        if await _shared(request).catalog.is_healthy(request.query_params.get("model", "")):
            return Response()
    return json_response(ErrorBody("unhealthy", "healthcheck"), status=503)


async def _info(request: Request) -> Response:
    return await info(await _service(request))


async def _list_models(request: Request) -> Response:
    return await list_models(_shared(request).catalog)


async def _retrieve_model(request: Request) -> Response:
    return await retrieve_model(_shared(request).catalog, request.path_params["name"])


async def _metrics(request: Request) -> Response:
    """The gateway's metrics, those for routers, and then Triton's."""
    shared = _shared(request)
    statuses = await shared.catalog.statuses()
    own = shared.metrics.render(statuses.values()) + generate_latest(RouterGauges(statuses))
    address = shared.settings.metrics
    from_triton = await asyncio.to_thread(_fetch_triton_metrics, address) if address else b""
    return Response(own + from_triton, media_type="text/plain; version=0.0.4")


def _fetch_triton_metrics(address: str) -> bytes:
    with suppress(OSError, HTTPException), closing(HTTPConnection(address, timeout=5)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read()
    return b""


async def _playground(request: Request) -> Response:
    page = files("trireme.gateway").joinpath("playground.html").read_bytes()
    return HTMLResponse(page, headers={"content-security-policy": _PLAYGROUND_POLICY})


async def _on_error(request: Request, error: GatewayError) -> Response:
    request.state.observation.fail(error.kind)
    return error_response(error, request.scope["path"])


async def _on_fault(request: Request, error: Exception) -> Response:
    """For a bug of the gateway's. Starlette goes on to log it."""
    cause = f"The gateway failed with {type(error).__name__}. Its log has the details."
    return error_response(GatewayError("generation", cause), request.scope["path"])


async def _on_unknown_route(request: Request, error: starlette.exceptions.HTTPException) -> Response:
    path = request.scope["path"]
    not_found = GatewayError("not_found", f"There is no route {request.method} {path[:100]}. Try GET /playground.")
    return json_response(not_found.body(path), error.headers, error.status_code)  # A wrong method stays a 405.

"""The gateway's routes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from http.client import HTTPConnection, HTTPException
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse

from trireme.gateway.dialects.openai import common as openai
from trireme.gateway.dialects.openai.chat import ChatRequest, chat, chat_tokenize
from trireme.gateway.dialects.openai.completions import CompletionRequest, completions
from trireme.gateway.dialects.tgi import generate as tgi
from trireme.gateway.errors import Refusal
from trireme.gateway.guard import HEALTH_PATHS, Guard
from trireme.gateway.http import Body, json_response, parse
from trireme.gateway.metrics import Metrics
from trireme.gateway.service import Service
from trireme.gateway.settings import Settings
from trireme.gateway.triton import Ensemble

_POSTS: dict[str, tuple[type[Body], Callable[[Service, Any], Awaitable[Response]]]] = {
    "/": (tgi.GenerateRequest, tgi.compatible),
    "/generate": (tgi.GenerateRequest, tgi.generate),
    "/generate_stream": (tgi.GenerateRequest, tgi.generate_stream),
    "/tokenize": (tgi.GenerateRequest, tgi.tokenize),
    "/chat_tokenize": (ChatRequest, chat_tokenize),
    "/v1/completions": (CompletionRequest, completions),
    "/v1/chat/completions": (ChatRequest, chat),
}
_PAGE_POLICY = "default-src 'none'; connect-src 'self'; script-src 'unsafe-inline'; style-src 'unsafe-inline'"


class _Invocation(Body):
    """SageMaker sends every kind of request to one route."""

    messages: Any = None
    prompt: Any = None


def make_app(settings: Settings) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Service]]:
        ensemble = Ensemble(settings.triton, settings.name)
        yield {"service": Service(settings, ensemble, Metrics())}
        await ensemble.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None, exception_handlers={Refusal: _refuse, 404: _lost, 405: _lost})
    for path in (*_POSTS, "/invocations"):
        app.add_route(path, _post, ["POST"])
    for path in HEALTH_PATHS:
        app.add_route(path, _health)
    app.add_route("/info", _info)
    app.add_route("/metrics", _metrics)
    app.add_route("/playground", _playground)
    app.add_route("/v1/models", _models)
    app.add_route("/v1/models/{name:path}", _models)
    app.add_middleware(Guard, settings=settings)
    if origins := settings.cors_allow_origin:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    return app


async def _post(request: Request) -> Response:
    path, body = request.scope["path"], await request.body()
    if path == "/invocations":
        given = parse(_Invocation, body)
        path = "/v1/chat/completions" if given.messages else "/v1/completions" if given.prompt else "/"
    kind, answer = _POSTS[path]
    return await answer(request.state.service, parse(kind, body))


async def _health(request: Request) -> Response:
    """It needs no key, so it does not say why."""
    with suppress(Refusal):
        if not (await request.state.service.ensemble.status())["trouble"]:
            return Response()
    return json_response({"error": "unhealthy", "error_type": "healthcheck"}, status=503)


async def _info(request: Request) -> Response:
    return await tgi.info(request.state.service)


async def _models(request: Request) -> Response:
    return await openai.models(request.state.service, request.path_params.get("name"))


async def _metrics(request: Request) -> Response:
    service, status = request.state.service, {}
    with suppress(Refusal):
        status = await service.ensemble.status()
    theirs = await asyncio.to_thread(_triton_metrics, service.settings.metrics) if service.settings.metrics else b""
    return Response(service.metrics.text(status) + theirs, media_type="text/plain; version=0.0.4")


def _triton_metrics(address: str) -> bytes:
    with suppress(OSError, HTTPException), closing(HTTPConnection(address, timeout=5)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read()
    return b""


async def _playground(request: Request) -> Response:
    page = files("trireme.gateway").joinpath("playground.html").read_bytes()
    return HTMLResponse(page, headers={"content-security-policy": f"{_PAGE_POLICY}; frame-ancestors 'none'"})


async def _refuse(request: Request, refusal: Refusal) -> Response:
    status, body = refusal.form(request.scope["path"])
    return json_response(body, status=status)


async def _lost(request: Request, error: Any) -> Response:
    route = f"{request.method} {request.scope['path'][:100]}"
    _, body = Refusal("not_found", f"There is no route {route}. Try GET /playground.").form(request.scope["path"])
    return json_response(body, error.headers, error.status_code)

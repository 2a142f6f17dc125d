"""Middleware before every route: checks the API key and the body's size, and cancels a route whose client has left."""

import asyncio
import base64
import hashlib
import hmac
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trireme.gateway.errors import GatewayError
from trireme.gateway.http import error_response, reading
from trireme.gateway.media.body_size import MOST_BYTES_WITH_IMAGES, is_small_besides_images
from trireme.gateway.settings import DEFAULT_PAYLOAD_LIMIT, Settings

HEALTH_PATHS = ("/health", "/ping", "/")


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, takes_images: Callable[[Scope], Awaitable[bool]]) -> None:
        """`takes_images` tells whether any of the served models does."""
        self._app = app
        self._takes_images = takes_images
        self._payload_limit = settings.payload_limit
        self._key_digest = _digest(settings.api_key.encode()) if settings.api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            self._check_key(scope, headers)
            _check_not_a_form(scope, headers)
            body = await self._read_body(scope, receive)
        except GatewayError as error:
            scope["state"]["observation"].fail(error.kind)
            challenge = _challenge(scope["path"]) if error.kind == "unauthorized" else None
            return await error_response(error, scope["path"], challenge)(scope, receive, send)
        if body is not None:
            await self._serve_until_disconnect(scope, body, receive, send)

    def _check_key(self, scope: Scope, headers: Headers) -> None:
        is_health_check = scope["method"] in ("GET", "HEAD") and scope["path"] in HEALTH_PATHS
        if self._key_digest is None or is_health_check:
            return
        # Anthropic's clients send x-api-key, and may send both.
        offered = (_authorization_key(headers), headers.get("x-api-key", "").strip().encode("latin-1"))
        if not any(hmac.compare_digest(_digest(key), self._key_digest) for key in offered):
            fix = "Send the header Authorization: Bearer KEY, or x-api-key: KEY."
            raise GatewayError("unauthorized", f"The API key is missing or wrong. {fix}")

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes | None:
        """None if the client leaves before it has sent all of it."""
        body = bytearray()
        limit = self._payload_limit or DEFAULT_PAYLOAD_LIMIT
        has_room_for_images = False
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > limit and not self._payload_limit and await self._takes_images(scope):
                limit, has_room_for_images = MOST_BYTES_WITH_IMAGES, True
            if len(body) > limit:
                raise _too_large(f"{limit} bytes")
            if not message.get("more_body"):
                whole = bytes(body)
                if has_room_for_images and not await reading(len(whole), partial(is_small_besides_images, whole)):
                    raise _too_large(f"{DEFAULT_PAYLOAD_LIMIT} bytes besides its images")
                return whole
        return None

    async def _serve_until_disconnect(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        async def receive_body() -> Message:
            return {"type": "http.request", "body": body}

        route = asyncio.ensure_future(self._app(scope, receive_body, send))
        disconnect = asyncio.ensure_future(receive())  # With the body read, no other message can come.
        try:
            await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            route.cancel()
        with suppress(asyncio.CancelledError):
            await route


def _too_large(most: str) -> GatewayError:
    return GatewayError("too_large", f"The body may have {most}. Shorten it, or raise --payload-limit.")


def _check_not_a_form(scope: Scope, headers: Headers) -> None:
    """Stops cross-site request forgery. A page of any site can post a form here, but needs CORS to post JSON."""
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    if scope["method"] == "POST" and "origin" in headers and media_type != "application/json":
        raise GatewayError("validation", "From a browser, send the header Content-Type: application/json.")


def _challenge(path: str) -> dict[str, str]:
    """A browser cannot send a bearer token when it opens a page, so the playground asks for the key as a password."""
    scheme = 'Basic realm="Trireme: the API key is the password"' if path == "/playground" else "Bearer"
    return {"www-authenticate": scheme}


def _authorization_key(headers: Headers) -> bytes:
    """The bearer token, or the password of basic authentication."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


def _digest(key: bytes) -> bytes:
    """Keys are compared as hashes, so that the time taken does not reveal even their length."""
    return hashlib.sha256(key).digest()

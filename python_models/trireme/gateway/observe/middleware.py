"""Middleware before every route: gives the request an id and an Observation, and closes that when it ends."""

import re
import uuid

from opentelemetry.trace import NoOpTracer, Tracer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trireme.backend.request_log import MOST_ID_CHARACTERS
from trireme.gateway.guard import HEALTH_PATHS
from trireme.gateway.observe.observation import Observation
from trireme.gateway.settings import RequestLog

_ID = re.compile(rf"[ -~]{{1,{MOST_ID_CHARACTERS}}}")
_ID_HEADERS = (b"x-request-id", b"request-id")  # OpenAI's clients read the first, and Anthropic's the second.
_POLLED_PATHS = (*HEALTH_PATHS, "/metrics")


class Observer:
    def __init__(self, app: ASGIApp, tracer: Tracer, log: RequestLog) -> None:
        self._app = app
        self._tracer = tracer
        self._log = log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        observation = scope["state"]["observation"] = self._observe(scope)
        status = None
        is_complete = False

        async def send_with_id(message: Message) -> None:
            nonlocal status, is_complete
            if message["type"] == "http.response.start":
                status = message["status"]
                ids = [(name, observation.request_id.encode()) for name in _ID_HEADERS]
                message["headers"] = [*message["headers"], *ids]
            elif not message.get("more_body"):
                is_complete = True
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            observation.fail("internal")
            raise
        finally:
            if not is_complete:
                observation.fail("cancelled")
            observation.close(status)

    def _observe(self, scope: Scope) -> Observation:
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        request_id = given if _ID.fullmatch(given) else uuid.uuid4().hex
        is_polled = scope["method"] in ("GET", "HEAD") and scope["path"] in _POLLED_PATHS
        tracer, log = (NoOpTracer(), RequestLog(False, 0)) if is_polled else (self._tracer, self._log)
        return Observation(request_id, scope["method"], scope["path"], headers, tracer, log)

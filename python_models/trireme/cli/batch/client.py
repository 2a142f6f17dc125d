"""Sends a batch's requests to a gateway, and tells a line's final answer from a passing failure."""

import random
import socket
import time
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import msgspec
import urllib3
from urllib3.connection import HTTPConnection

from trireme.cli.batch.input_file import LineRequest
from trireme.cli.batch.output_file import Error, Response, Result
from trireme.config.errors import EngineError, LoadError

_QUERY_SECONDS = 30
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5
_REFUSALS = (400, 404, 413, 422)  # The same body would be refused again.
_MOST_FAULTS = 2  # A line that gets 500 so often from a healthy server is itself the cause.
_MOST_IDLE_CONNECTIONS = 4096
# An answer may take hours, so no timeout can tell that the server's host is gone. TCP's probes can.
_KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)]


class _Problem(msgspec.Struct):
    message: str
    code: Any = None


class _ErrorBody(msgspec.Struct):
    error: _Problem


class GatewayClient:
    """Any number of threads may call it at once."""

    def __init__(self, url: str, api_key: str | None, retry_seconds: float) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._retry_seconds = retry_seconds
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
        self._pool = urllib3.PoolManager(
            headers=headers,
            maxsize=_MOST_IDLE_CONNECTIONS,
            retries=False,
            socket_options=[*HTTPConnection.default_socket_options, *_KEEP_ALIVE],
        )

    def models(self) -> list[str]:
        try:
            return [model["id"] for model in self._get("/v1/models")["data"]]
        except (urllib3.exceptions.HTTPError, ValueError, LookupError, TypeError) as error:
            raise LoadError(f"No model answers at {self._url} ({error}). Start the server, or check --url.") from None

    def knows(self, model: str) -> bool:
        """Also for an id that models() does not list, because several models have it."""
        with suppress(urllib3.exceptions.HTTPError):
            return self._request("GET", f"/v1/models/{quote(model)}").status in (200, 400)
        return False

    def capacity(self, model: str) -> int:
        """The model's --max-concurrent-requests."""
        try:
            return int(self._get(f"/info?model={quote(model)}")["max_concurrent_requests"])
        except (urllib3.exceptions.HTTPError, ValueError, LookupError, TypeError) as error:
            fix = "Give --max-concurrent-requests."
            raise LoadError(f"{self._url}/info does not say how much to send at once ({error}). {fix}") from None

    def answer(self, request: LineRequest) -> Result:
        """Tries until the line has its final answer. Raises if the server stays down, or refuses the key."""
        pause = _FIRST_PAUSE_SECONDS
        down_since = None
        faults = 0
        while True:
            try:
                response = self._request("POST", request.url, request.body, read_seconds=None)
            except urllib3.exceptions.HTTPError as error:
                status, failure = None, str(error)
            else:
                status, failure = response.status, _describe(response)
                faults += status == 500 and self._is_healthy()
                is_final = status == 200 or status in _REFUSALS or (status == 500 and faults >= _MOST_FAULTS)
                if is_final and (result := _result(request, response)):
                    return result
            # An overloaded server is working, so its turn will come.
            down_since = None if status == 429 else down_since or time.monotonic()
            if down_since and time.monotonic() - down_since > self._retry_seconds:
                waited = f"{self._retry_seconds:g} s (--retry-timeout)"
                raise EngineError(f"{self._url} has failed line {request.line.number} for {waited}: {failure}")
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _is_healthy(self) -> bool:
        with suppress(urllib3.exceptions.HTTPError):
            return self._request("GET", "/health").status == 200
        return False

    def _get(self, path: str) -> Any:
        response = self._request("GET", path)
        if response.status != 200:
            raise ValueError(_describe(response))
        return response.json()

    def _request(
        self, method: str, path: str, body: bytes | None = None, read_seconds: float | None = _QUERY_SECONDS
    ) -> urllib3.BaseHTTPResponse:
        timeout = urllib3.Timeout(connect=_QUERY_SECONDS, read=read_seconds)
        response = self._pool.request(method, self._url + path, body=body, timeout=timeout)
        if response.status in (401, 403):
            raise LoadError(f"{self._url} refuses the API key ({response.status}). Give its key as --api-key.")
        return response


def _describe(response: urllib3.BaseHTTPResponse) -> str:
    return f"status {response.status}, {response.data[:300].decode(errors='replace')}"


def _result(request: LineRequest, response: urllib3.BaseHTTPResponse) -> Result | None:
    """None if the response is not the gateway's JSON. Then it is a proxy's page, and says nothing about the line."""
    error = None
    try:
        body = msgspec.json.format(response.data, indent=-1)  # On one line.
        if response.status != 200:
            problem = msgspec.json.decode(body, type=_ErrorBody).error
            error = Error(str(problem.code or response.status), problem.message, request.line.number)
    except msgspec.DecodeError:
        return None
    recorded = Response(response.status, response.headers.get("x-request-id", ""), msgspec.Raw(body))
    return Result.of(request.line, request.custom_id, recorded, error)

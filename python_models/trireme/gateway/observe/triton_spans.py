"""Passes on the spans of the tritonserver that `trireme serve` starts.

Triton exports only over HTTP, and 2.51 only as JSON. Receivers may take only gRPC, or only protobuf. So Triton sends
its spans to a port on loopback, and from there they go the way that the gateway's do.
"""

import base64
import json
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any
from urllib.parse import urlsplit

import grpc
import urllib3
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import SERVICE_NAME
from opentelemetry.util.re import parse_env_headers

from trireme.gateway.observe.otlp import EXPORT_SECONDS
from trireme.gateway.settings import Otlp

log = logging.getLogger(__name__)

_GRPC_METHOD = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_ID_KEYS = {"traceId", "spanId", "parentSpanId"}


@contextmanager
def forwarding(otlp: Otlp) -> Iterator[list[str]]:
    """Yields the arguments with which Triton traces the requests that come with a traceparent, and no others."""
    export = _exporter(otlp)

    class Handler(BaseHTTPRequestHandler):
        timeout = EXPORT_SECONDS

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["content-length"]))
            try:
                export(_from_json(body) if self.headers.get_content_type() == "application/json" else body)
            except (grpc.RpcError, urllib3.exceptions.HTTPError) as error:
                cause = error.code().name if isinstance(error, grpc.RpcError) else error
                log.warning("Triton's spans did not reach --otlp-endpoint: %s", cause)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, name="triton-spans", daemon=True).start()
        settings = [
            "mode=opentelemetry",
            "level=TIMESTAMPS",
            "rate=0",
            f"opentelemetry,url=http://127.0.0.1:{server.server_port}/v1/traces",
            f"opentelemetry,resource={SERVICE_NAME}={otlp.service_name}.triton",
        ]
        try:
            yield [f"--trace-config={setting}" for setting in settings]
        finally:
            server.shutdown()


def _exporter(otlp: Otlp) -> Callable[[bytes], object]:
    """A function that sends an encoded ExportTraceServiceRequest."""
    given = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_HEADERS") or os.environ.get("OTEL_EXPORTER_OTLP_HEADERS", "")
    headers = dict(parse_env_headers(given, liberal=True))
    if not otlp.is_grpc:
        return partial(_post, otlp.url, headers | {"content-type": "application/x-protobuf"})
    url = urlsplit(otlp.url)
    if url.scheme == "https":
        channel = grpc.secure_channel(url.netloc, grpc.ssl_channel_credentials())
    else:
        channel = grpc.insecure_channel(url.netloc)
    return lambda body: channel.unary_unary(_GRPC_METHOD)(body, EXPORT_SECONDS, [*headers.items()])


def _post(url: str, headers: dict[str, str], body: bytes) -> None:
    status = urllib3.request("POST", url, body=body, headers=headers, timeout=EXPORT_SECONDS, retries=False).status
    if status >= 300:
        raise urllib3.exceptions.HTTPError(f"status {status}")


def _from_json(body: bytes) -> bytes:
    document = json.loads(body.decode(errors="replace"), object_hook=_with_base64_ids)  # A client chose some of it.
    request = json_format.ParseDict(document, ExportTraceServiceRequest(), ignore_unknown_fields=True)
    return bytes(request.SerializeToString())


def _with_base64_ids(fields: dict[str, Any]) -> dict[str, Any]:
    """OTLP's JSON has ids in hexadecimal, and is otherwise protobuf's."""
    return fields | {key: base64.b64encode(bytes.fromhex(fields[key])).decode() for key in _ID_KEYS & fields.keys()}

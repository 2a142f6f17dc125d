"""Sends spans to an OTLP receiver: the gateway's own, and those of the tritonserver that `trireme serve` starts."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import grpc
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.util.re import parse_env_headers

from trireme.gateway.settings import Otlp

log = logging.getLogger(__name__)

_EXPORT_METHOD = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_EXPORT_SECONDS = 5


def tracer_provider(otlp: Otlp) -> TracerProvider:
    """OpenTelemetry's own variables choose the sampler, the headers and the size of batches."""
    logging.getLogger("opentelemetry").handlers = logging.getLogger("trireme").handlers
    exporter = GrpcExporter if otlp.is_grpc else HttpExporter
    provider = TracerProvider(resource=Resource.create({SERVICE_NAME: otlp.service_name}), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter(otlp.url, timeout=_EXPORT_SECONDS)))
    return provider


@contextmanager
def triton_arguments(otlp: Otlp) -> Iterator[list[str]]:
    """Those with which Triton traces the requests that come with a traceparent, and no others."""
    with ExitStack() as stack:
        url = stack.enter_context(_http_to_grpc(otlp.url)) if otlp.is_grpc else otlp.url
        settings = ["mode=opentelemetry", "level=TIMESTAMPS", "rate=0", f"opentelemetry,url={url}"]
        settings.append(f"opentelemetry,resource={SERVICE_NAME}={otlp.service_name}.triton")
        yield [f"--trace-config={setting}" for setting in settings]


@contextmanager
def _http_to_grpc(url: str) -> Iterator[str]:
    """Triton exports only over HTTP. Both protocols carry the same message, so this passes its bytes on."""
    address = urlsplit(url)
    if address.scheme == "https":
        channel = grpc.secure_channel(address.netloc, grpc.ssl_channel_credentials())
    else:
        channel = grpc.insecure_channel(address.netloc)
    export = channel.unary_unary(_EXPORT_METHOD)
    headers = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_HEADERS") or os.environ.get("OTEL_EXPORTER_OTLP_HEADERS", "")
    metadata = [*parse_env_headers(headers, liberal=True).items()]

    class Forwarder(BaseHTTPRequestHandler):
        timeout = _EXPORT_SECONDS

        def do_POST(self) -> None:
            try:
                export(self.rfile.read(int(self.headers["content-length"])), _EXPORT_SECONDS, metadata)
            except grpc.RpcError as error:
                log.warning("Triton's spans did not reach --otlp-endpoint: %s", error.code().name)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with channel, HTTPServer(("127.0.0.1", 0), Forwarder) as server:
        threading.Thread(target=server.serve_forever, name="otlp", daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        finally:
            server.shutdown()

"""Sends the gateway's spans to an OTLP receiver."""

import logging

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from trireme.gateway.settings import Otlp

EXPORT_SECONDS = 5


def tracer_provider(otlp: Otlp) -> TracerProvider:
    """OpenTelemetry's own variables choose the sampler, the headers and the size of batches."""
    logging.getLogger("opentelemetry").handlers = logging.getLogger("trireme").handlers
    exporter = GrpcExporter if otlp.is_grpc else HttpExporter
    provider = TracerProvider(resource=Resource.create({SERVICE_NAME: otlp.service_name}), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter(otlp.url, timeout=EXPORT_SECONDS)))
    return provider

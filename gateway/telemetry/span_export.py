"""Sends spans to a collector."""

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from gateway import __version__
from gateway.telemetry import export


class SpanExport:
    """Samples, queues and posts spans over OTLP/HTTP, as the standard variables say."""

    def __init__(self) -> None:
        provider = TracerProvider(resource=export.resource(), shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self.tracer = provider.get_tracer("onceward", __version__)
        self.shutdown = provider.shutdown

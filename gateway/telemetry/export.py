"""Sets up the export of spans and metrics from the standard OTEL_* variables, and shuts it down.

The exporters are imported only where there is a collector, since clients of `connect` wait for a gateway's start.
"""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from prometheus_client import CollectorRegistry

from gateway import __version__

_CLOSING_SECONDS = 2


def wanted(signal: str) -> bool:
    """Whether the environment names a collector for the signal, which is TRACES or METRICS."""
    endpoint = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    exporters = os.environ.get(f"OTEL_{signal}_EXPORTER") or "otlp"
    return bool(endpoint) and not is_disabled() and "otlp" in exporters.lower()


def is_disabled() -> bool:
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def resource() -> Resource:
    found = Resource.create({"process.pid": os.getpid()})
    unnamed = str(found.attributes["service.name"]).startswith("unknown_service")
    return found.merge(Resource({"service.name": "onceward"})) if unnamed else found


def meter_provider(registry: CollectorRegistry, *, exporting: bool) -> MeterProvider:
    """Gives metrics to the Prometheus registry and, if `exporting`, to the collector."""
    # Workers answer on one port in turn. Without the pid, their counters would look like one that keeps resetting.
    prometheus = PrometheusMetricReader(
        disable_target_info=True,
        scope_info_enabled=False,
        resource_attribute_filter=lambda key: key == "process.pid",
        registry=registry,
    )
    readers: list[MetricReader] = [prometheus]
    if exporting:
        from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter

        readers.append(PeriodicExportingMetricReader(OTLPMetricExporter()))
    return MeterProvider(readers, resource(), AlwaysOffExemplarFilter(), shutdown_on_exit=False)


class _RedactingHandler(logging.Handler):
    """The exporters quote URLs, malformed headers and the collector's words. Only numbers and types are kept."""

    def emit(self, record: logging.LogRecord) -> None:
        values = record.args if isinstance(record.args, tuple) else ()
        record.args = tuple(arg if isinstance(arg, int | float) else f"<{type(arg).__name__}>" for arg in values)
        logging.getLogger().handle(record)


def hide_credentials() -> None:
    for name in ("opentelemetry", "urllib3"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_RedactingHandler()], False


async def close(*shutdowns: Callable[[], object]) -> None:
    """Waits briefly for the last export. Daemon threads are used so that a hanging collector cannot block the exit."""
    threads = [threading.Thread(target=shutdown, daemon=True) for shutdown in shutdowns]
    deadline = time.monotonic() + _CLOSING_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        await asyncio.to_thread(thread.join, max(0, deadline - time.monotonic()))


class SpanExport:
    """Samples, queues and posts spans over OTLP/HTTP, as the standard variables say."""

    def __init__(self) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        provider = TracerProvider(resource=resource(), shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self.tracer = provider.get_tracer("onceward", __version__)
        self.shutdown = provider.shutdown

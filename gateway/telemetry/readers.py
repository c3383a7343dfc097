"""The ways out for metrics: Prometheus text, and OTLP where the standard variables name an endpoint."""

import os

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from prometheus_client import CollectorRegistry

from gateway.telemetry import export
from gateway.telemetry.durations import Durations, Producer


class _Prometheus(PrometheusMetricReader):
    def __init__(self, registry: CollectorRegistry, durations: Durations) -> None:
        # Workers answer on one port in turn. Without the pid, their counters would look like one that keeps resetting.
        super().__init__(
            disable_target_info=True,
            scope_info_enabled=False,
            resource_attribute_filter=lambda key: key == "process.pid",
            registry=registry,
        )
        # Unlike the other readers, it takes no argument for this.
        self._metric_producers = () if export.disabled() else (Producer(durations),)


def provider_from_environment(registry: CollectorRegistry, durations: Durations, *, exporting: bool) -> MeterProvider:
    readers: list[MetricReader] = [_Prometheus(registry, durations)]
    if exporting:
        from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter

        wanted = os.environ.get("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "").strip().lower()
        producer = Producer(durations, delta=wanted in ("delta", "lowmemory"))
        readers.append(PeriodicExportingMetricReader(OTLPMetricExporter(), metric_producers=[producer]))
    return MeterProvider(readers, export.resource(), AlwaysOffExemplarFilter(), shutdown_on_exit=False)

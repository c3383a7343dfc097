"""The ways out for metrics: Prometheus text, and OTLP where the standard variables name an endpoint."""

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from prometheus_client import CollectorRegistry

from gateway.telemetry import export


def provider_from_environment(registry: CollectorRegistry, *, exporting: bool) -> MeterProvider:
    # Workers answer on one port in turn. Without the pid, their counters would look like one that keeps resetting.
    readers: list[MetricReader] = [
        PrometheusMetricReader(
            disable_target_info=True,
            scope_info_enabled=False,
            resource_attribute_filter=lambda key: key == "process.pid",
            registry=registry,
        )
    ]
    if exporting:
        from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter

        readers.append(PeriodicExportingMetricReader(OTLPMetricExporter()))
    return MeterProvider(readers, export.resource(), AlwaysOffExemplarFilter(), shutdown_on_exit=False)

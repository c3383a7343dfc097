"""A histogram of seconds, kept by the OpenTelemetry SDK or, if only /metrics reads it, by Prometheus's own client.

The SDK takes ten times as long to record a value. Both give /metrics the same series.
"""

import os
from collections.abc import Callable, Iterator

import prometheus_client
from opentelemetry.metrics import Meter
from prometheus_client import CollectorRegistry, Metric

_BUCKET_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)

Values = tuple[str | None, ...]
"""One for each label. None where a series lacks that label."""


class SdkHistogram:
    def __init__(self, meter: Meter, name: str, description: str, labels: tuple[str, ...]) -> None:
        self._histogram = meter.create_histogram(
            name, "s", description, explicit_bucket_boundaries_advisory=_BUCKET_SECONDS
        )
        self._labels = labels

    def series(self, values: Values) -> Callable[[float], None]:
        """The function that records a value in it."""
        labels = {label: value for label, value in zip(self._labels, values, strict=True) if value is not None}
        return lambda seconds: self._histogram.record(seconds, labels)


class ScrapedHistogram:
    def __init__(self, registry: CollectorRegistry, name: str, description: str, labels: tuple[str, ...]) -> None:
        name, *names = (dotted.replace(".", "_") for dotted in (name, *labels, "process.pid"))
        self._histogram = prometheus_client.Histogram(
            name, description, names, unit="seconds", buckets=_BUCKET_SECONDS, registry=None
        )
        registry.register(self)

    def series(self, values: Values) -> Callable[[float], None]:
        return self._histogram.labels(*(value or "" for value in values), os.getpid()).observe

    def collect(self) -> Iterator[Metric]:
        """As the SDK's exporter writes it: `le="1"` and not `le="1.0"`, and with no time of creation."""
        for family in self._histogram.collect():
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            for sample in family.samples:
                if "le" in sample.labels:
                    sample.labels["le"] = sample.labels["le"].removesuffix(".0")
            yield family


Histogram = SdkHistogram | ScrapedHistogram

"""A histogram of seconds, kept by the OpenTelemetry SDK or, if only /metrics reads it, as plain counts.

The SDK takes about 15 microseconds to record a value, twice in each call. Both give /metrics the same series.
"""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate

from opentelemetry.metrics import Meter
from prometheus_client import CollectorRegistry
from prometheus_client.core import HistogramMetricFamily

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


class _Series:
    def __init__(self) -> None:
        self.counts, self.total = [0] * (len(_BUCKET_SECONDS) + 1), 0.0

    def record(self, seconds: float) -> None:
        self.counts[bisect_left(_BUCKET_SECONDS, seconds)] += 1
        self.total += seconds


class ScrapedHistogram:
    def __init__(self, registry: CollectorRegistry, name: str, description: str, labels: tuple[str, ...]) -> None:
        self._name, *self._labels = (dotted.replace(".", "_") for dotted in (name, *labels, "process.pid"))
        self._description = description
        self._series: dict[Values, _Series] = {}
        registry.register(self)

    def series(self, values: Values) -> Callable[[float], None]:
        return self._series.setdefault(values, _Series()).record

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._description, labels=self._labels, unit="seconds")
        # This runs in another thread, so it takes a copy first.
        for values, series in self._series.copy().items():
            buckets = zip([*map(str, _BUCKET_SECONDS), "+Inf"], accumulate(series.counts), strict=True)
            family.add_metric([*(value or "" for value in values), str(os.getpid())], list(buckets), series.total)
        yield family


Histogram = SdkHistogram | ScrapedHistogram

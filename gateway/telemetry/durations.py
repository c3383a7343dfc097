"""How long requests took, as histograms for one of the SDK's readers. Its own would take a tenth of a read's time."""

import bisect
import time
from collections.abc import Iterable

from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    Histogram,
    HistogramDataPoint,
    Metric,
    MetricProducer,
    ScopeMetrics,
)
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanKind

from gateway import __version__

Labels = tuple[tuple[str, str], ...]

_BOUNDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_METRICS = {
    SpanKind.SERVER: ("mcp.server.operation.duration", "How long callers waited."),
    SpanKind.CLIENT: ("mcp.client.operation.duration", "How long upstreams took."),
}


class Durations:
    def __init__(self) -> None:
        self.series: dict[tuple[SpanKind, Labels], list[float]] = {}
        """The count in each bucket, and then the sum. Readers on other threads take copies."""

    def record(self, kind: SpanKind, labels: Labels, seconds: float) -> None:
        series = self.series.get((kind, labels)) or self.series.setdefault((kind, labels), [0] * (len(_BOUNDS) + 2))
        series[bisect.bisect_left(_BOUNDS, seconds)] += 1
        series[-1] += seconds


class Producer(MetricProducer):
    def __init__(self, durations: Durations, *, delta: bool = False) -> None:
        self._durations, self._delta = durations, delta
        self._since = time.time_ns()
        self._before: dict[tuple[SpanKind, Labels], list[float]] = {}

    def produce(self, timeout_millis: float = 10_000) -> Iterable[ScopeMetrics]:
        now, taken = time.time_ns(), {key: series.copy() for key, series in self._durations.series.copy().items()}
        points: dict[SpanKind, list[HistogramDataPoint]] = {}
        for (kind, labels), series in taken.items():
            before = self._before.get((kind, labels), [0] * len(series))
            *buckets, total = (figure - earlier for figure, earlier in zip(series, before, strict=True))
            if any(counts := [int(count) for count in buckets]):
                point = HistogramDataPoint(
                    dict(labels), self._since, now, sum(counts), total, counts, _BOUNDS, None, None
                )
                points.setdefault(kind, []).append(point)
        if self._delta:
            self._since, self._before = now, taken
        temporality = AggregationTemporality.DELTA if self._delta else AggregationTemporality.CUMULATIVE
        metrics = [Metric(*_METRICS[kind], "s", Histogram(found, temporality)) for kind, found in points.items()]
        return [ScopeMetrics(InstrumentationScope("onceward.durations", __version__), metrics, "")] if metrics else []

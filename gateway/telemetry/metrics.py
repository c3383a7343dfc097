"""The counts of decisions and the durations of requests, by the OpenTelemetry conventions for MCP."""

import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

from opentelemetry.metrics import Meter, NoOpMeter, Observation
from opentelemetry.trace import SpanKind
from prometheus_client import CollectorRegistry
from prometheus_client.core import HistogramMetricFamily

OTHER = "_OTHER"
MOST_NAMES = 100

_LOOP_ACTIONS = ("recorded", "warned", "blocked")
_MOST_SERIES = 2000
_DURATION_LABELS = ("upstream", "mcp.method.name", "gen_ai.tool.name", "error.type")
_DURATIONS = {
    SpanKind.SERVER: ("mcp.server.operation.duration", "How long callers waited."),
    SpanKind.CLIENT: ("mcp.client.operation.duration", "How long upstreams took."),
}
_NO_METER = NoOpMeter("onceward")
_BUCKET_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)

_Labels = tuple[str | None, ...]
"""A value for each label. None where a series lacks that label."""


class _LabelValues:
    """The values of one label. The first few that are admitted keep their names, and the rest count as OTHER."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._known: set[str] = set()

    def label(self, name: str, *, admit: bool) -> str:
        if admit and len(self._known) < self._limit:
            self._known.add(name)
        return name if name in self._known else OTHER


class Metrics:
    """Counts decisions and times requests. No caller or upstream can make the number of series grow without limit."""

    def __init__(self, meter: Meter = _NO_METER, scraped_only: CollectorRegistry | None = None) -> None:
        """`scraped_only` is the registry of /metrics, if it is on and no collector reads the meter too."""
        self._decisions = _counts(
            meter, "onceward.decisions", "Tool calls, by what was decided.", ("upstream", "decision", "reason")
        )
        self._stops = _counts(meter, "onceward.budget.stops", "Calls that a budget refused.", ("upstream",))
        self._loops = _counts(meter, "onceward.loops", "Calls that were part of a loop.", ("upstream", "action"))
        self._durations: dict[SpanKind, _SdkHistogram | _ScrapedHistogram] = {
            kind: _ScrapedHistogram(scraped_only, name, description, _DURATION_LABELS)
            if scraped_only
            else _SdkHistogram(meter, name, description, _DURATION_LABELS)
            for kind, (name, description) in _DURATIONS.items()
        }
        self._series: dict[tuple[object, ...], Callable[[float], None]] = {}
        self._methods, self._tools, self._codes = _LabelValues(30), _LabelValues(MOST_NAMES), _LabelValues(20)

    def start_at_zero(self, upstreams: Iterable[str]) -> None:
        """Prometheus sees no increase in a series that begins at 1, so an alert would miss its first event."""
        for upstream in upstreams:
            self._stops[upstream,] += 0
            for action in _LOOP_ACTIONS:
                self._loops[upstream, action] += 0

    def decided(self, upstream: str, decision: str, reason: str | None, loop: str | None) -> None:
        self._decisions[upstream, decision, reason or ""] += 1
        if reason == "budget_exhausted":
            self._stops[upstream,] += 1
        if loop:
            self._loops[upstream, loop] += 1

    def timed(
        self, upstream: str, method: str, tool: str | None, kind: SpanKind, error: str | None, seconds: float
    ) -> None:
        known = self._series.get((kind is SpanKind.SERVER, upstream, method, tool, error))
        (known or self._series_for(upstream, method, tool, kind, error))(seconds)

    def _series_for(
        self, upstream: str, method: str, tool: str | None, kind: SpanKind, error: str | None
    ) -> Callable[[float], None]:
        # Only a success admits a name, so that names which a caller invents do not crowd out the real ones.
        if tool is None:
            method = self._methods.label(method, admit=not error)
        else:
            tool = self._tools.label(tool, admit=not error)
        if error and error[-1].isdigit():
            # The upstream chooses numeric codes, so they are limited. The words are the gateway's own.
            error = self._codes.label(error, admit=True)
        labels, is_server = (upstream, method, tool, error), kind is SpanKind.SERVER
        if (is_server, *labels) not in self._series and len(self._series) >= _MOST_SERIES:
            labels = upstream, OTHER, None, error and OTHER
        if (key := (is_server, *labels)) not in self._series:
            self._series[key] = self._durations[kind].series(labels)
        return self._series[key]


def _counts(meter: Meter, name: str, description: str, labels: tuple[str, ...]) -> Counter[tuple[str, ...]]:
    """Counts by the labels' values. The SDK reads them when it is asked, and so costs a call nothing."""
    counts: Counter[tuple[str, ...]] = Counter()

    def observe(_: object) -> list[Observation]:
        # This runs in another thread, so it takes a copy first.
        return [Observation(count, dict(zip(labels, key, strict=True))) for key, count in dict(counts).items()]

    meter.create_observable_counter(name, [observe], description=description)
    return counts


class _SdkHistogram:
    """A histogram of seconds that the SDK keeps, so that a collector can read it."""

    def __init__(self, meter: Meter, name: str, description: str, labels: tuple[str, ...]) -> None:
        self._histogram = meter.create_histogram(
            name, "s", description, explicit_bucket_boundaries_advisory=_BUCKET_SECONDS
        )
        self._labels = labels

    def series(self, values: _Labels) -> Callable[[float], None]:
        """The function that records a value in it."""
        labels = {label: value for label, value in zip(self._labels, values, strict=True) if value is not None}
        return lambda seconds: self._histogram.record(seconds, labels)


class _Series:
    def __init__(self) -> None:
        self.counts, self.total = [0] * (len(_BUCKET_SECONDS) + 1), 0.0

    def record(self, seconds: float) -> None:
        self.counts[bisect_left(_BUCKET_SECONDS, seconds)] += 1
        self.total += seconds


class _ScrapedHistogram:
    """The same series as plain counts, for /metrics alone. The SDK takes about 15 microseconds to record a value."""

    def __init__(self, registry: CollectorRegistry, name: str, description: str, labels: tuple[str, ...]) -> None:
        self._name, *self._labels = (dotted.replace(".", "_") for dotted in (name, *labels, "process.pid"))
        self._description = description
        self._series: dict[_Labels, _Series] = {}
        registry.register(self)

    def series(self, values: _Labels) -> Callable[[float], None]:
        return self._series.setdefault(values, _Series()).record

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._description, labels=self._labels, unit="seconds")
        # This runs in another thread, so it takes a copy first.
        for values, series in self._series.copy().items():
            buckets = zip([*map(str, _BUCKET_SECONDS), "+Inf"], accumulate(series.counts), strict=True)
            family.add_metric([*(value or "" for value in values), str(os.getpid())], list(buckets), series.total)
        yield family

"""Counts decisions and times requests, under labels that no peer can multiply."""

from collections import Counter
from collections.abc import Iterable

from opentelemetry.metrics import Meter, NoOpMeter, Observation

from gateway.telemetry.durations import Durations, Labels
from gateway.telemetry.spans import Span

OTHER = "_OTHER"
MOST_NAMES = 100

_LOOP_ACTIONS = ("recorded", "warned", "blocked")
_NO_METER = NoOpMeter("onceward")


class _Names:
    """The values that one label may take."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._known: set[str] = set()

    def label(self, name: str, *, admit: bool) -> str:
        if admit and len(self._known) < self._most:
            self._known.add(name)
        return name if name in self._known else OTHER


class Metrics:
    def __init__(self, meter: Meter = _NO_METER, durations: Durations | None = None) -> None:
        # Every call adds to it, and the SDK's own counter costs more than reading this one now and then.
        self._decisions: Counter[tuple[str, str, str]] = Counter()
        meter.create_observable_counter(
            "onceward.decisions", [self._decided], description="Tool calls, by what was decided."
        )
        self._stops = meter.create_counter("onceward.budget.stops", description="Calls that a budget refused.")
        self._loops = meter.create_counter("onceward.loops", description="Calls that were part of a loop.")
        self._durations = durations or Durations()
        self._settled: dict[tuple[str, str, str | None, str | None], Labels] = {}
        self._methods, self._tools, self._codes = _Names(30), _Names(MOST_NAMES), _Names(20)

    def _decided(self, _: object) -> Iterable[Observation]:
        for (upstream, decision, reason), count in self._decisions.copy().items():
            yield Observation(count, {"upstream": upstream, "decision": decision, "reason": reason})

    def start_at_zero(self, upstreams: Iterable[str]) -> None:
        """Prometheus sees no increase in a series that begins at 1, so an alert would miss its first event."""
        for upstream in upstreams:
            self._stops.add(0, {"upstream": upstream})
            for action in _LOOP_ACTIONS:
                self._loops.add(0, {"upstream": upstream, "action": action})

    def decided(self, upstream: str, decision: str, reason: str | None, loop: str | None) -> None:
        self._decisions[upstream, decision, reason or ""] += 1
        if reason == "budget_exhausted":
            self._stops.add(1, {"upstream": upstream})
        if loop:
            self._loops.add(1, {"upstream": upstream, "action": loop})

    def timed(self, upstream: str, span: Span) -> None:
        method, tool, error = span.attributes["mcp.method.name"], span.attributes.get("gen_ai.tool.name"), span.error
        labels = self._settled.get((upstream, method, tool, error)) or self._labels(upstream, method, tool, error)
        self._durations.record(span.kind, labels, span.nanoseconds / 1e9)

    def _labels(self, upstream: str, method: str, tool: str | None, error: str | None) -> Labels:
        # A name earns its label by a success, so that those a caller invents do not crowd out the real ones.
        labels: Labels = (("upstream", upstream),)
        if tool is None:
            labels += (("mcp.method.name", self._methods.label(method, admit=not error)),)
        else:
            labels += (("mcp.method.name", method), ("gen_ai.tool.name", self._tools.label(tool, admit=not error)))
        if error:
            # A number is the upstream's choice. A word is the gateway's own.
            labels += (("error.type", self._codes.label(error, admit=True) if error[-1].isdigit() else error),)
        if all(value != OTHER for _, value in labels):
            self._settled[upstream, method, tool, error] = labels
        return labels

"""Counts decisions and times requests, under labels that no peer can multiply."""

from collections.abc import Iterable

from opentelemetry.metrics import Meter, NoOpMeter
from opentelemetry.trace import SpanKind

from gateway.telemetry.spans import Span

OTHER = "_OTHER"
MOST_NAMES = 100

_LOOP_ACTIONS = ("recorded", "warned", "blocked")
_BUCKET_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_NO_METER = NoOpMeter("onceward")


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

    def __init__(self, meter: Meter = _NO_METER) -> None:
        self._decisions = meter.create_counter("onceward.decisions", description="Tool calls, by what was decided.")
        self._stops = meter.create_counter("onceward.budget.stops", description="Calls that a budget refused.")
        self._loops = meter.create_counter("onceward.loops", description="Calls that were part of a loop.")
        self._durations = {
            kind: meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=_BUCKET_SECONDS)
            for kind, name, description in (
                (SpanKind.SERVER, "mcp.server.operation.duration", "How long callers waited."),
                (SpanKind.CLIENT, "mcp.client.operation.duration", "How long upstreams took."),
            )
        }
        self._methods, self._tools, self._codes = _LabelValues(30), _LabelValues(MOST_NAMES), _LabelValues(20)

    def start_at_zero(self, upstreams: Iterable[str]) -> None:
        """Prometheus sees no increase in a series that begins at 1, so an alert would miss its first event."""
        for upstream in upstreams:
            self._stops.add(0, {"upstream": upstream})
            for action in _LOOP_ACTIONS:
                self._loops.add(0, {"upstream": upstream, "action": action})

    def decided(self, upstream: str, decision: str, reason: str | None, loop: str | None) -> None:
        self._decisions.add(1, {"upstream": upstream, "decision": decision, "reason": reason or ""})
        if reason == "budget_exhausted":
            self._stops.add(1, {"upstream": upstream})
        if loop:
            self._loops.add(1, {"upstream": upstream, "action": loop})

    def timed(self, upstream: str, span: Span) -> None:
        method, tool, error = span.attributes["mcp.method.name"], span.attributes.get("gen_ai.tool.name"), span.error
        labels = {"upstream": upstream, "mcp.method.name": method}
        # Only a success admits a name, so that names which a caller invents do not crowd out the real ones.
        if tool is None:
            labels["mcp.method.name"] = self._methods.label(method, admit=not error)
        else:
            labels["gen_ai.tool.name"] = self._tools.label(tool, admit=not error)
        if error:
            # The upstream chooses numeric codes, so they are limited. The words are the gateway's own.
            labels["error.type"] = self._codes.label(error, admit=True) if error[-1].isdigit() else error
        self._durations[span.kind].record(span.seconds, labels)

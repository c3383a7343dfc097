"""A request's spans and metrics, by the OpenTelemetry conventions for MCP, and the trace context that goes upstream."""

import hashlib
import random
import time
from collections.abc import Callable, Iterable, Mapping

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.metrics import Meter, NoOpMeter
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, StatusCode, TraceFlags, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.protocol import jsonvalue, messages
from gateway.protocol.constants import PROTOCOL_VERSION_META_KEY
from gateway.protocol.headers import SESSION, VERSION
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.protocol.messages import TOOLS_CALL, Message
from gateway.telemetry.export import SpanExport


class Span:
    """Wraps an SDK span. Without a tracer nothing is recorded, but the span still has ids and is timed."""

    def __init__(
        self,
        tracer: Tracer | None,
        name: str,
        kind: SpanKind,
        parent: SpanContext | None,
        attributes: dict[str, str],
        on_end: Callable[["Span"], None],
    ) -> None:
        self.name, self.kind, self.attributes = name, kind, attributes
        self.error: str | None = None
        """The `error.type` attribute."""
        self.seconds = 0.0
        self._on_end, self._started = on_end, time.perf_counter()
        if tracer:
            context = trace.set_span_in_context(NonRecordingSpan(parent), Context()) if parent else Context()
            self.sdk_span = tracer.start_span(name, context, kind)
        else:
            # The API's no-op tracer makes no ids, and receipts, logs and upstreams need them.
            trace_id = parent.trace_id if parent else random.getrandbits(128) or 1
            flags = parent.trace_flags if parent else TraceFlags(TraceFlags.SAMPLED)
            self.sdk_span = NonRecordingSpan(SpanContext(trace_id, random.getrandbits(64) or 1, False, flags))
        self.context = self.sdk_span.get_span_context()
        self.id = trace.format_span_id(self.context.span_id)

    def end(self) -> None:
        self.seconds = time.perf_counter() - self._started
        self._on_end(self)
        if self.sdk_span.is_recording():
            self.sdk_span.set_attributes(self.attributes)
            if self.error:
                self.sdk_span.set_attribute("error.type", self.error)
                self.sdk_span.set_status(StatusCode.ERROR)
            self.sdk_span.end()


_PROPAGATOR = TraceContextTextMapPropagator()
_LONGEST_VALUE = 255


class Trace:
    """A request's SERVER span, and the CLIENT spans under it. `timer` is given each span as that span ends."""

    def __init__(
        self, export: SpanExport | None, message: Message, headers: Mapping[str, str], timer: Callable[[Span], None]
    ) -> None:
        in_meta, in_http = _context_in(message.meta), _context_in(headers)
        parent = in_meta or in_http
        name, self._attributes = _name_and_attributes(message, headers)
        self._tracer, self._timer = export.tracer if export else None, timer
        self.span = Span(self._tracer, name, SpanKind.SERVER, parent, self._attributes.copy(), timer)
        self.id = trace.format_trace_id(self.span.context.trace_id)
        self.continued = parent is not None
        """Whether the caller began the trace."""
        self.exported = self.span.sdk_span.is_recording()
        if in_meta and in_http:
            self.span.sdk_span.add_link(in_http)
        # Of the flags that go upstream, the gateway decides only `sampled`. The others are the caller's.
        callers_flags = parent.trace_flags & ~TraceFlags.SAMPLED if parent else 0
        self._flags = callers_flags | self.span.context.trace_flags.sampled
        # A tracestate belongs to the traceparent that it came with.
        carried = ("baggage", "tracestate") if in_http and not in_meta else ("baggage",)
        self._forwarded = {key: headers[key] for key in carried if key in headers and key not in message.meta}

    def link(self, trace_id: str, span_id: str) -> None:
        """Links to the SERVER span of the call that sent an earlier operation."""
        original = SpanContext(int(trace_id, 16), int(span_id, 16), is_remote=True)
        self.span.sdk_span.add_link(original, {"onceward.link": "original"})

    def client(self) -> tuple[Span, dict[str, str]]:
        """Starts a CLIENT span, and returns it with the `_meta` keys that make the upstream's work its child."""
        span = Span(self._tracer, self.span.name, SpanKind.CLIENT, self.span.context, self._attributes, self._timer)
        return span, {"traceparent": f"00-{self.id}-{span.id}-{self._flags:02x}", **self._forwarded}


def untraced() -> Span:
    """A span that is neither exported nor measured, for a message that is not a request."""
    return Span(None, "", SpanKind.CLIENT, None, {}, lambda _: None)


def _context_in(carrier: Mapping[str, object]) -> SpanContext | None:
    traceparent = carrier.get("traceparent")
    if not isinstance(traceparent, str):
        return None
    found = trace.get_current_span(_PROPAGATOR.extract({"traceparent": traceparent}, Context())).get_span_context()
    return found if found.is_valid else None


def _name_and_attributes(message: Message, headers: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    name = (message.method or "")[:_LONGEST_VALUE]
    request_id = message.id if isinstance(message.id, str) else jsonvalue.encode(message.id).decode()
    attributes = {"mcp.method.name": name, "jsonrpc.request.id": request_id[:_LONGEST_VALUE]}
    if isinstance(version := message.meta.get(PROTOCOL_VERSION_META_KEY) or headers.get(VERSION), str):
        attributes["mcp.protocol.version"] = version[:_LONGEST_VALUE]
    if SESSION in headers:
        attributes["mcp.session.id"] = _session_digest(headers[SESSION])
    if name != TOOLS_CALL:
        return name, attributes
    attributes["gen_ai.operation.name"] = "execute_tool"
    attributes["gen_ai.tool.name"] = tool = message.params["name"][:_LONGEST_VALUE]
    if isinstance(call_id := message.meta.get("claudecode/toolUseId"), str):
        attributes["gen_ai.tool.call.id"] = call_id[:_LONGEST_VALUE]
    return f"{name} {tool}", attributes


def _session_digest(session: str) -> str:
    """Groups a session's spans without showing the session's id, with which anyone could use the session."""
    return hashlib.sha256(session.encode()).hexdigest()[:32]


def note_response(span: Span, response: JsonObject) -> None:
    """Marks the span as failed if the response is a JSON-RPC error or a tool error."""
    if response.get("error") is not None:
        code = as_object(response["error"]).get("code")
        span.error = str(code) if isinstance(code, int) else "_OTHER"
    elif messages.failed(response):
        span.error = "tool_error"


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

"""A request's spans, by the OpenTelemetry conventions for MCP, and the trace context that goes upstream."""

import hashlib
import random
import time
from collections.abc import Callable, Mapping
from functools import partial

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.protocol import jsonvalue, messages
from gateway.protocol.constants import PROTOCOL_VERSION_META_KEY
from gateway.protocol.headers import SESSION, VERSION
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.protocol.messages import TOOLS_CALL, Message
from gateway.telemetry.export import SpanExport
from gateway.telemetry.metrics import OTHER, Metrics

Timer = Callable[[SpanKind, str | None, float], None]
"""Is given a span's kind, error and seconds as the span ends."""


class Span:
    """Has an id and is timed, as receipts, upstreams and metrics need. With a collector, it wraps an SDK span too."""

    error: str | None = None
    """The `error.type` attribute."""

    def __init__(self, timer: Timer | None, kind: SpanKind, sdk_span: trace.Span | None = None) -> None:
        self._timer, self._kind, self._started = timer, kind, time.perf_counter()
        self.attributes: dict[str, str] = {}
        """Those that it has beyond its request's."""
        self.sdk_span = sdk_span
        self._id = sdk_span.get_span_context().span_id if sdk_span else random.getrandbits(64) or 1

    @property
    def id(self) -> str:
        return self._id.to_bytes(8).hex()

    def end(self) -> None:
        if self._timer:
            self._timer(self._kind, self.error, time.perf_counter() - self._started)
        if self.sdk_span:
            if self.error:
                self.attributes["error.type"] = self.error
                self.sdk_span.set_status(StatusCode.ERROR)
            if self.attributes:
                self.sdk_span.set_attributes(self.attributes)
            self.sdk_span.end()


_PROPAGATOR = TraceContextTextMapPropagator()
_LONGEST_VALUE = 255


class Trace:
    """A request's SERVER span, and the CLIENT spans under it."""

    exported = False

    def __init__(
        self, export: SpanExport | None, metrics: Metrics, upstream: str, message: Message, headers: Mapping[str, str]
    ) -> None:
        self.method = (message.method or "")[:_LONGEST_VALUE]
        self.tool: str | None = message.params["name"][:_LONGEST_VALUE] if self.method == TOOLS_CALL else None
        self._timer = partial(metrics.timed, upstream, self.method, self.tool)
        in_meta = _context_in(message.meta["traceparent"]) if "traceparent" in message.meta else None
        in_http = _context_in(headers["traceparent"]) if "traceparent" in headers else None
        parent = in_meta or in_http
        self.continued = parent is not None
        """Whether the caller began the trace."""
        self._flags: int = parent.trace_flags if parent else TraceFlags.SAMPLED
        self._export = export
        if export:
            self._attributes = _attributes_of(self, message, headers)
            sdk_span = self._start(export, SpanKind.SERVER, NonRecordingSpan(parent) if parent else None)
            if in_meta and in_http:
                sdk_span.add_link(in_http)
            self.span, self.exported = Span(self._timer, SpanKind.SERVER, sdk_span), sdk_span.is_recording()
            self.id = trace.format_trace_id(sdk_span.get_span_context().trace_id)
            # Of the flags that go upstream, the gateway decides only `sampled`. The others are the caller's.
            self._flags = self._flags & ~TraceFlags.SAMPLED | sdk_span.get_span_context().trace_flags.sampled
        else:
            self.span = Span(self._timer, SpanKind.SERVER)
            self.id = (parent.trace_id if parent else random.getrandbits(128) or 1).to_bytes(16).hex()
        self._forwarded = {}
        # A tracestate belongs to the traceparent that it came with.
        for key in ("baggage", "tracestate") if in_http and not in_meta else ("baggage",):
            if key in headers and key not in message.meta:
                self._forwarded[key] = headers[key]

    def _start(self, export: SpanExport, kind: SpanKind, parent: trace.Span | None) -> trace.Span:
        name = self.method if self.tool is None else f"{self.method} {self.tool}"
        context = trace.set_span_in_context(parent, Context()) if parent else Context()
        return export.tracer.start_span(name, context, kind, self._attributes)

    def link(self, trace_id: str, span_id: str) -> None:
        """Links to the SERVER span of the call that sent an earlier operation."""
        if self.span.sdk_span:
            original = SpanContext(int(trace_id, 16), int(span_id, 16), is_remote=True)
            self.span.sdk_span.add_link(original, {"onceward.link": "original"})

    def client(self) -> tuple[Span, dict[str, str]]:
        """Starts a CLIENT span, and returns it with the `_meta` keys that make the upstream's work its child."""
        sdk_span = self._start(self._export, SpanKind.CLIENT, self.span.sdk_span) if self._export else None
        span = Span(self._timer, SpanKind.CLIENT, sdk_span)
        return span, {"traceparent": f"00-{self.id}-{span.id}-{self._flags:02x}", **self._forwarded}


def untraced() -> Span:
    """A span that is neither exported nor measured, for a message that is not a request."""
    return Span(None, SpanKind.CLIENT)


def _context_in(traceparent: object) -> SpanContext | None:
    if not isinstance(traceparent, str):
        return None
    found = trace.get_current_span(_PROPAGATOR.extract({"traceparent": traceparent}, Context())).get_span_context()
    return found if found.is_valid else None


def _attributes_of(request: Trace, message: Message, headers: Mapping[str, str]) -> dict[str, str]:
    request_id = message.id if isinstance(message.id, str) else jsonvalue.encode(message.id).decode()
    attributes = {"mcp.method.name": request.method, "jsonrpc.request.id": request_id[:_LONGEST_VALUE]}
    if isinstance(version := message.meta.get(PROTOCOL_VERSION_META_KEY) or headers.get(VERSION), str):
        attributes["mcp.protocol.version"] = version[:_LONGEST_VALUE]
    if SESSION in headers:
        attributes["mcp.session.id"] = _session_digest(headers[SESSION])
    if request.tool is None:
        return attributes
    attributes["gen_ai.operation.name"] = "execute_tool"
    attributes["gen_ai.tool.name"] = request.tool
    if isinstance(call_id := message.meta.get("claudecode/toolUseId"), str):
        attributes["gen_ai.tool.call.id"] = call_id[:_LONGEST_VALUE]
    return attributes


def _session_digest(session: str) -> str:
    """Groups a session's spans without showing the session's id, with which anyone could use the session."""
    return hashlib.sha256(session.encode()).hexdigest()[:32]


def note_response(span: Span, response: JsonObject) -> None:
    """Marks the span as failed if the response is a JSON-RPC error or a tool error."""
    if not messages.failed(response):
        return
    if response.get("error") is None:
        span.error = "tool_error"
    else:
        code = as_object(response["error"]).get("code")
        span.error = str(code) if isinstance(code, int) else OTHER

"""SERVER and CLIENT spans by the MCP conventions, and the trace context that goes upstream."""

import hashlib
from collections.abc import Callable, Mapping

from mcp_types import PROTOCOL_VERSION_META_KEY
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanContext, SpanKind, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.protocol import answers, jsonvalue
from gateway.protocol.headers import SESSION, VERSION
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.protocol.messages import TOOLS_CALL, Message
from gateway.telemetry.span_export import SpanExport
from gateway.telemetry.spans import Span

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
    elif answers.failed(response):
        span.error = "tool_error"

"""SERVER and CLIENT spans by the MCP conventions, and the trace context that goes upstream."""

import hashlib
from collections.abc import Callable, Mapping

from mcp_types import PROTOCOL_VERSION_META_KEY
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanContext, SpanKind
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.protocol import answers, jsonvalue
from gateway.protocol.headers import SESSION, VERSION
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.protocol.messages import TOOLS_CALL, Message
from gateway.telemetry.span_export import SpanExport
from gateway.telemetry.spans import SAMPLED, Link, Span, new_trace_id

_PROPAGATOR = TraceContextTextMapPropagator()
_LONGEST_VALUE = 255


class Trace:
    """A request's SERVER span, and what its CLIENT span needs.

    With no `export` the upstream is still owed a valid traceparent, an operation its trace id, and `timer` each span.
    """

    __slots__ = ("_attributes", "_on_end", "_passed_on", "continued", "exported", "id", "span")

    def __init__(
        self, export: SpanExport | None, message: Message, headers: Mapping[str, str], timer: Callable[[Span], None]
    ) -> None:
        in_meta, in_http = _context_in(message.meta), _context_in(headers)
        parent = in_meta or in_http
        name, self._attributes = _describe(message, headers)
        self.continued = parent is not None
        """The trace is the caller's, and did not begin here."""
        self.id, parent_id = _ids_of(parent) if parent else (new_trace_id(), None)
        self.exported = exported = export is not None and export.samples(self.id, parent, name)
        flags = int(parent.trace_flags) if parent else SAMPLED

        def ended(span: Span) -> None:
            timer(span)
            if export and exported:
                export.add(span)

        self._on_end = ended
        flags = flags & ~SAMPLED | exported if export else flags
        self.span = Span(name, SpanKind.SERVER, self.id, parent_id, flags, self._attributes.copy(), ended)
        if in_meta and in_http:
            self.span.links = (Link(*_ids_of(in_http)),)
        # A tracestate belongs to the traceparent that it came with.
        carried = ("baggage", "tracestate") if in_http and not in_meta else ("baggage",)
        self._passed_on = {key: headers[key] for key in carried if key in headers and key not in message.meta}

    def link(self, trace_id: str, span_id: str) -> None:
        """Points at the SERVER span of the call that sent an earlier operation."""
        self.span.links += (Link(trace_id, span_id, "original"),)

    def client(self) -> tuple[Span, dict[str, str]]:
        """Starts the CLIENT span, and gives the `_meta` keys that make the upstream's work its child."""
        server = self.span
        span = Span(server.name, SpanKind.CLIENT, self.id, server.id, server.flags, self._attributes, self._on_end)
        return span, {"traceparent": span.traceparent, **self._passed_on}


def untraced() -> Span:
    """For what is not a request. It goes nowhere."""
    return Span("", SpanKind.CLIENT, "", None, 0, {}, lambda _: None)


def _ids_of(context: SpanContext) -> tuple[str, str]:
    return f"{context.trace_id:032x}", f"{context.span_id:016x}"


def _context_in(carrier: Mapping[str, object]) -> SpanContext | None:
    traceparent = carrier.get("traceparent")
    if not isinstance(traceparent, str):
        return None
    found = trace.get_current_span(_PROPAGATOR.extract({"traceparent": traceparent}, Context())).get_span_context()
    return found if found.is_valid else None


def _describe(message: Message, headers: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    name = (message.method or "")[:_LONGEST_VALUE]
    request_id = message.id if isinstance(message.id, str) else jsonvalue.encode(message.id).decode()
    attributes = {"mcp.method.name": name, "jsonrpc.request.id": request_id[:_LONGEST_VALUE]}
    if isinstance(version := message.meta.get(PROTOCOL_VERSION_META_KEY) or headers.get(VERSION), str):
        attributes["mcp.protocol.version"] = version[:_LONGEST_VALUE]
    if SESSION in headers:
        attributes["mcp.session.id"] = _digest(headers[SESSION])
    if name != TOOLS_CALL:
        return name, attributes
    attributes["gen_ai.operation.name"] = "execute_tool"
    attributes["gen_ai.tool.name"] = tool = message.params["name"][:_LONGEST_VALUE]
    if isinstance(call_id := message.meta.get("claudecode/toolUseId"), str):
        attributes["gen_ai.tool.call.id"] = call_id[:_LONGEST_VALUE]
    return f"{name} {tool}", attributes


def _digest(session: str) -> str:
    """Whoever has an MCP session's id can use the session. This still groups its spans."""
    return hashlib.sha256(session.encode()).hexdigest()[:32]


def note_response(span: Span, response: JsonObject) -> None:
    if response.get("error") is not None:
        code = as_object(response["error"]).get("code")
        span.error = str(code) if isinstance(code, int) else "_OTHER"
    elif answers.failed(response):
        span.error = "tool_error"

"""One timed span of a request."""

import random
import time
from collections.abc import Callable

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, StatusCode, TraceFlags, Tracer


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

"""Sends spans over OTLP/HTTP. The SDK samples, queues and posts them by its standard variables, and this encodes."""

import functools
from collections.abc import Sequence
from typing import Any, cast

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, TracerProvider, sampling
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.trace import SpanContext, SpanKind

from gateway import __version__
from gateway.telemetry import export
from gateway.telemetry.spans import Span

_SERVER = SpanKind.SERVER
_LOCAL = trace_pb2.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_REMOTE = _LOCAL | trace_pb2.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK
_LONGEST_KEPT = 255


class SpanExport:
    def __init__(self) -> None:
        self._sampler = TracerProvider(shutdown_on_exit=False).sampler
        self._queue = BatchSpanProcessor(_Exporter(export.resource()))

    def samples(self, trace_id: str, parent: SpanContext | None, name: str) -> bool:
        if self._sampler is sampling.DEFAULT_ON:
            return parent is None or parent.trace_flags.sampled
        context = trace.set_span_in_context(trace.NonRecordingSpan(parent), Context()) if parent else Context()
        result = self._sampler.should_sample(context, int(trace_id, 16), name, SpanKind.SERVER)
        return result.decision is sampling.Decision.RECORD_AND_SAMPLE

    def add(self, span: Span) -> None:
        self._queue.on_end(span)  # type: ignore[arg-type]

    def shutdown(self) -> None:
        self._queue.shutdown()  # type: ignore[no-untyped-call]


class _Exporter(OTLPSpanExporter):
    def __init__(self, resource: Resource) -> None:
        super().__init__()
        self._resource = resource
        self._longest = SpanLimits().max_span_attribute_length

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        request = ExportTraceServiceRequest()
        source = request.resource_spans.add(schema_url=self._resource.schema_url)
        for key, value in self._resource.attributes.items():
            source.resource.attributes.add(key=key, value=_any_value(value))
        batch = source.scope_spans.add(scope={"name": "onceward", "version": __version__})
        for span in cast(Sequence[Span], spans):
            _encode(span, batch.spans.add(), self._longest)
        # The exporter has no public way to post bytes, and so its version is held in pyproject.toml.
        posted = self._client.export(request.SerializeToString())
        return SpanExportResult.SUCCESS if posted.success else SpanExportResult.FAILURE


def _any_value(value: object) -> dict[str, Any]:
    kinds = {bool: "bool_value", int: "int_value", float: "double_value"}
    return {kinds[type(value)]: value} if type(value) in kinds else {"string_value": str(value)}


def _encode(span: Span, into: trace_pb2.Span, longest: int | None) -> None:
    # Protobuf messages that follow each other parse as one, and most of a span's parts are those of the last.
    values = span.attributes.values() if longest is None else [it[:longest] for it in span.attributes.values()]
    parts = map(_kept_attribute if max(map(len, values)) <= _LONGEST_KEPT else _attribute, span.attributes, values)
    opening = _opening(span.name, span.kind is _SERVER, span.parent_id is not None, span.error)
    into.MergeFromString(opening + b"".join(parts))
    into.trace_id, into.span_id = bytes.fromhex(span.trace_id), bytes.fromhex(span.id)
    into.start_time_unix_nano, into.end_time_unix_nano = span.started_at, span.started_at + span.nanoseconds
    if span.parent_id:
        into.parent_span_id = bytes.fromhex(span.parent_id)
    for link in span.links:
        added = into.links.add(
            trace_id=bytes.fromhex(link.trace_id), span_id=bytes.fromhex(link.span_id), flags=_REMOTE
        )
        if link.relation:
            added.attributes.add(key="onceward.link", value=_any_value(link.relation))


@functools.lru_cache(256)
def _opening(name: str, serves: bool, has_parent: bool, error: str | None) -> bytes:
    span = trace_pb2.Span(
        name=name,
        kind=trace_pb2.Span.SPAN_KIND_SERVER if serves else trace_pb2.Span.SPAN_KIND_CLIENT,
        flags=_REMOTE if has_parent and serves else _LOCAL,
    )
    span.status.code = trace_pb2.Status.STATUS_CODE_ERROR if error else trace_pb2.Status.STATUS_CODE_UNSET
    return bytes(span.SerializeToString()) + (_attribute("error.type", error) if error else b"")


def _attribute(key: str, value: str) -> bytes:
    span = trace_pb2.Span()
    attribute = span.attributes.add()
    attribute.key, attribute.value.string_value = key, value
    return bytes(span.SerializeToString())


_kept_attribute = functools.lru_cache(1024)(_attribute)

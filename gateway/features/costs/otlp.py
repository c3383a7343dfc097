"""Decodes an OTLP/HTTP trace export, and encodes the answer to it, as protobuf or JSON."""

import gzip
import io
import zlib
from collections.abc import Container, Iterator
from typing import Any

import msgspec

PROTOBUF, JSON = "application/x-protobuf", "application/json"
PROTOBUF_MODULES = ("opentelemetry.proto.collector.trace.v1.trace_service_pb2", "google.rpc.status_pb2")
"""Imported where they are used, so that a gateway that is sent no protobuf does without them."""
MOST_BYTES = 16 * 1024 * 1024
MOST_SPANS = 20_000
SIZE_ADVICE = "Send smaller batches (OTEL_BSP_MAX_EXPORT_BATCH_SIZE), or leave message contents out"


class BadExport(Exception):
    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class ExportedSpan(msgspec.Struct, frozen=True, gc=False):
    """One span. Its ids are in lower-case hex if the sender kept to the format."""

    trace: str
    id: str
    parent: str
    started: int
    ended: int
    scope: str
    attributes: dict[str, object]
    of_resource: dict[str, object]


# The JSON form of the fields that are read. They have the protobuf classes' names, so one reader serves both forms.
class _CamelCase(msgspec.Struct, rename="camel", gc=False):
    pass


class _JsonValue(_CamelCase):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None


_JSON_VALUE = msgspec.json.Decoder(_JsonValue, strict=False)


class _Attribute(_CamelCase):
    key: str = ""
    value: msgspec.Raw = msgspec.Raw(b"{}")


class _JsonSpan(_CamelCase):
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str | None = None
    start_time_unix_nano: int | None = None
    end_time_unix_nano: int | None = None
    attributes: list[_Attribute] | None = None


class _ResourceOrScope(_CamelCase):
    name: str | None = None
    attributes: list[_Attribute] | None = None


class _ScopeSpans(_CamelCase):
    scope: _ResourceOrScope | None = None
    spans: list[_JsonSpan] | None = None


class _ResourceSpans(_CamelCase):
    resource: _ResourceOrScope | None = None
    scope_spans: list[_ScopeSpans] | None = None


class _JsonExport(_CamelCase):
    resource_spans: list[_ResourceSpans] | None = None


def decompress(body: bytes, encoding: str) -> bytes:
    """The body, decompressed. Raises BadExport."""
    try:
        if encoding == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MOST_BYTES + 1)
        elif encoding == "deflate":
            stream = zlib.decompressobj()
            body = stream.decompress(body, MOST_BYTES + 1)
            if not stream.eof and len(body) <= MOST_BYTES:
                raise EOFError
        elif encoding not in ("", "identity"):
            raise BadExport(415, "the Content-Encoding must be gzip, deflate or none")
    except (OSError, EOFError, zlib.error):
        raise BadExport(400, f"the body is not valid {encoding}, which its Content-Encoding says it is") from None
    if len(body) > MOST_BYTES:
        raise BadExport(413, f"decompressed, the body is larger than the limit of {MOST_BYTES} bytes. {SIZE_ADVICE}")
    return body


def decode(body: bytes, media_type: str, wanted: Container[str]) -> list[ExportedSpan]:
    """The spans, with only the wanted attributes, so that prompts are never kept. Raises BadExport."""
    found: list[ExportedSpan] = []
    try:
        if media_type == JSON:
            request: Any = msgspec.json.decode(body or b"{}", type=_JsonExport, strict=False)
        else:
            request = _from_protobuf(body)
        for span in _spans_in(request, wanted):
            if len(found) == MOST_SPANS:
                raise BadExport(413, f"the export has more than the limit of {MOST_SPANS} spans. {SIZE_ADVICE}")
            found.append(span)
    except (ValueError, RecursionError) as error:
        raise BadExport(400, f"the body is not an OTLP trace export in {media_type}: {error}") from None
    return found


def _from_protobuf(body: bytes) -> Any:
    """Raises ValueError."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    try:
        return ExportTraceServiceRequest.FromString(body)
    except DecodeError as error:
        raise ValueError(error) from None


def _spans_in(request: Any, wanted: Container[str]) -> Iterator[ExportedSpan]:
    for of_resource in request.resource_spans or ():
        shared = _attributes(of_resource.resource, wanted)
        for of_scope in of_resource.scope_spans or ():
            scope = getattr(of_scope.scope, "name", None) or ""
            for span in of_scope.spans or ():
                ids = _hex(span.trace_id), _hex(span.span_id), _hex(span.parent_span_id or "")
                times = span.start_time_unix_nano or 0, span.end_time_unix_nano or 0
                yield ExportedSpan(*ids, *times, scope, _attributes(span, wanted), shared)


def _hex(value: bytes | str) -> str:
    return value.hex() if isinstance(value, bytes) else value.lower()


def _attributes(owner: Any, wanted: Container[str]) -> dict[str, object]:
    return {pair.key: _value(pair.value) for pair in getattr(owner, "attributes", None) or () if pair.key in wanted}


def _value(value: Any) -> object:
    """None for what is neither text nor a number."""
    if isinstance(value, msgspec.Raw):
        try:
            given = _JSON_VALUE.decode(value)
        except (msgspec.DecodeError, UnicodeError):
            return None
        number = given.double_value if given.int_value is None else given.int_value
        return number if given.string_value is None else given.string_value
    kind = value.WhichOneof("value")
    return getattr(value, kind) if kind in _JsonValue.__struct_fields__ else None


def success_body(media_type: str, rejected: int, why: str) -> bytes:
    if media_type == JSON:
        partial = {"rejectedSpans": str(rejected), "errorMessage": why}
        return msgspec.json.encode({"partialSuccess": partial} if rejected else {})
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

    response = ExportTraceServiceResponse()
    if rejected:
        response.partial_success.rejected_spans = rejected
        response.partial_success.error_message = why
    return bytes(response.SerializeToString())


def failure_body(media_type: str, why: str) -> bytes:
    if media_type == JSON:
        return msgspec.json.encode({"message": why})
    from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]

    return bytes(Status(message=why).SerializeToString())

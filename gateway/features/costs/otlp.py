"""The bytes of an OTLP/HTTP trace export and of its answers, as protobuf or JSON."""

import gzip
import io
import zlib
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

PROTOBUF, JSON = "application/x-protobuf", "application/json"
LARGEST = 16 * 1024 * 1024
MOST_SPANS = 20_000
SMALLER = "Send smaller batches (OTEL_BSP_MAX_EXPORT_BATCH_SIZE), or leave message contents out"


class BadExport(Exception):
    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


@dataclass(frozen=True, slots=True)
class Exported:
    """One span. Its ids are in lower-case hex if the sender kept to the format."""

    trace: str
    id: str
    parent: str
    started: int
    ended: int
    scope: str
    attributes: dict[str, object]
    of_resource: dict[str, object]


# The fields that are read, under the names that the protobuf classes give them.
class _Json(msgspec.Struct, rename="camel"):
    pass


class _Value(_Json):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None


class _Attribute(_Json):
    key: str = ""
    value: msgspec.Raw = msgspec.Raw(b"{}")


class _Span(_Json):
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str | None = None
    start_time_unix_nano: int | None = None
    end_time_unix_nano: int | None = None
    attributes: list[_Attribute] | None = None


class _Source(_Json):
    name: str | None = None
    attributes: list[_Attribute] | None = None


class _ScopeSpans(_Json):
    scope: _Source | None = None
    spans: list[_Span] | None = None


class _ResourceSpans(_Json):
    resource: _Source | None = None
    scope_spans: list[_ScopeSpans] | None = None


class _Request(_Json):
    resource_spans: list[_ResourceSpans] | None = None


def inflated(body: bytes, encoding: str) -> bytes:
    """Raises BadExport."""
    try:
        if encoding == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(LARGEST + 1)
        elif encoding == "deflate":
            stream = zlib.decompressobj()
            body = stream.decompress(body, LARGEST + 1)
            if not stream.eof and len(body) <= LARGEST:
                raise EOFError
        elif encoding not in ("", "identity"):
            raise BadExport(415, "the Content-Encoding must be gzip, deflate or none")
    except (OSError, EOFError, zlib.error):
        raise BadExport(400, f"the body is not valid {encoding}, which its Content-Encoding says it is") from None
    if len(body) > LARGEST:
        raise BadExport(413, f"decompressed, the body is larger than the limit of {LARGEST} bytes. {SMALLER}")
    return body


def decode(body: bytes, media_type: str, wanted: Container[str]) -> list[Exported]:
    """Only the wanted attributes are looked at, so prompts go no further. Raises BadExport."""
    found: list[Exported] = []
    try:
        if media_type == JSON:
            request: Any = msgspec.json.decode(body or b"{}", type=_Request, strict=False)
        else:
            request = ExportTraceServiceRequest.FromString(body)
        for span in _spans_in(request, wanted):
            if len(found) == MOST_SPANS:
                raise BadExport(413, f"the export has more than the limit of {MOST_SPANS} spans. {SMALLER}")
            found.append(span)
    except (DecodeError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadExport(400, f"the body is not an OTLP trace export in {media_type}: {error}") from None
    return found


def _spans_in(request: Any, wanted: Container[str]) -> Iterator[Exported]:
    for of_resource in request.resource_spans or ():
        shared = _attributes(of_resource.resource, wanted)
        for of_scope in of_resource.scope_spans or ():
            scope = getattr(of_scope.scope, "name", None) or ""
            for span in of_scope.spans or ():
                ids = _hex(span.trace_id), _hex(span.span_id), _hex(span.parent_span_id or "")
                times = span.start_time_unix_nano or 0, span.end_time_unix_nano or 0
                yield Exported(*ids, *times, scope, _attributes(span, wanted), shared)


def _hex(value: bytes | str) -> str:
    return value.hex() if isinstance(value, bytes) else value.lower()


def _attributes(owner: Any, wanted: Container[str]) -> dict[str, object]:
    return {it.key: _value(it.value) for it in getattr(owner, "attributes", None) or () if it.key in wanted}


def _value(value: Any) -> object:
    """None for what is neither text nor a number."""
    if isinstance(value, msgspec.Raw):
        try:
            given = msgspec.structs.astuple(msgspec.json.decode(value, type=_Value, strict=False))
        except (msgspec.DecodeError, UnicodeError):
            return None
        return next((it for it in given if it is not None), None)
    kind = value.WhichOneof("value")
    return getattr(value, kind) if kind in _Value.__struct_fields__ else None


def success(media_type: str, rejected: int, why: str) -> bytes:
    if media_type == JSON:
        partial = {"rejectedSpans": str(rejected), "errorMessage": why}
        return msgspec.json.encode({"partialSuccess": partial} if rejected else {})
    response = ExportTraceServiceResponse()
    if rejected:
        response.partial_success.rejected_spans = rejected
        response.partial_success.error_message = why
    return bytes(response.SerializeToString())


def failure(media_type: str, why: str) -> bytes:
    return msgspec.json.encode({"message": why}) if media_type == JSON else Status(message=why).SerializeToString()

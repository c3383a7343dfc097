"""What is said of the gateway as a whole."""

from typing import Annotated, Any

from pydantic import Field
from typing_extensions import TypeAliasType, TypedDict

from gateway.ledger.inbox import ItemKind
from gateway.operator.api.models.common import Paged, Time


class WriteStop(TypedDict):
    upstream: Annotated[str | None, Field(description="Null for all of them.")]
    cause: str
    at: Time
    by: str | None
    note: str | None


class WriteStopList(Paged):
    items: list[WriteStop]


class ObservedStop(TypedDict):
    upstream: str
    tool: str
    would: Annotated[str, Field(description="`replayed`, or the reason of a refusal.")]
    count: int
    last_at: Time
    last_run: str | None


class ObservedStopList(Paged):
    items: list[ObservedStop]


InboxCounts = TypeAliasType("InboxCounts", dict[ItemKind, int])


class ConsoleLink(TypedDict):
    path: str


class TraceExport(TypedDict, total=False):
    """OTLP's ExportTraceServiceRequest."""

    resourceSpans: list[dict[str, Any]]


class RejectedSpans(TypedDict):
    rejectedSpans: str
    errorMessage: str


class TraceExportAnswer(TypedDict, total=False):
    """OTLP's ExportTraceServiceResponse."""

    partialSuccess: RejectedSpans


class TraceExportFailure(TypedDict):
    message: str

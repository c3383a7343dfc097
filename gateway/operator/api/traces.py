"""The route that takes usage as OTLP/HTTP spans."""

import asyncio
from collections import Counter
from dataclasses import replace
from functools import partial

from starlette.responses import Response

from gateway.config.config import ANONYMOUS
from gateway.core.identity import digest
from gateway.db.database import LedgerUnavailable
from gateway.features.costs import otlp, span_store
from gateway.features.costs import rules as cost_rules
from gateway.features.costs import settings as cost_settings
from gateway.features.costs.otlp import BadExport
from gateway.features.costs.rules import UsageSpan
from gateway.operator.actions import OPERATORS_AND_AGENTS
from gateway.operator.api import export_decoding
from gateway.operator.api.models.common import Binary
from gateway.operator.api.models.gateways import TraceExport, TraceExportAnswer, TraceExportFailure
from gateway.operator.api.routing import ApiRequest, Route
from gateway.telemetry import logs

# Tool calls wait for the same writer, so a large export goes in several transactions.
_SPANS_PER_TRANSACTION = 50
_TOO_MANY_WAITING = "too many spans are waiting for a call to carry their trace: name the run in onceward.run"


async def receive_traces(request: ApiRequest) -> Response:
    """Counts the usage in an OTLP/HTTP export of spans, which is protobuf or JSON."""
    media_type = request.http.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type not in (otlp.PROTOBUF, otlp.JSON):
        return _failure(otlp.JSON, 415, f"the Content-Type must be {otlp.PROTOBUF} or {otlp.JSON}")
    whose = request.whose
    try:
        found, rejected = await asyncio.to_thread(_usage_spans, request, await _read_body(request), media_type)
        for principal, own in (await _by_principal(request, whose, found, rejected)).items():
            rejected += Counter({_TOO_MANY_WAITING: await _store(request, principal, own)})
    except BadExport as error:
        return _failure(media_type, error.status, str(error))
    except LedgerUnavailable:
        return _failure(media_type, 503, "the ledger is unavailable. Send it again: no span is counted twice")
    reason = "; ".join(cause for cause, _ in rejected.most_common(5))
    if rejected:
        # Few exporters show a partial success to anyone.
        logs.warning("spans_rejected", principal=request.principal.name, spans=rejected.total(), cause=reason)
    return Response(otlp.success_body(media_type, rejected.total(), reason), media_type=media_type)


def _failure(media_type: str, status: int, reason: str) -> Response:
    return Response(
        otlp.failure_body(media_type, reason), status, {"retry-after": "1"} if status == 503 else None, media_type
    )


async def _read_body(request: ApiRequest) -> bytes:
    body = bytearray()
    async for chunk in request.http.stream():
        body += chunk
        if len(body) > otlp.MOST_BYTES:
            raise BadExport(413, f"the body is larger than the limit of {otlp.MOST_BYTES} bytes. {otlp.SIZE_ADVICE}")
    return bytes(body)


def _usage_spans(request: ApiRequest, body: bytes, media_type: str) -> tuple[list[UsageSpan], Counter[str]]:
    body = otlp.decompress(body, request.http.headers.get("content-encoding", "").strip().lower())
    prices = request.gateway.config.allowance_of(request.principal.name).prices
    found, rejected = cost_rules.spans_with_usage(
        export_decoding.decode(body, media_type, cost_rules.ATTRIBUTES), prices
    )
    if found:
        cost_settings.load_price_list()
    # Only a JWT's pin puts a run in the query.
    if pinned := request.query.get("run"):
        own = [span for span in found if span.named in (None, pinned)]
        rejected += Counter({"the JWT is pinned to another run than onceward.run names": len(found) - len(own)})
        # The spans get a trace id of their own, so that they cannot displace another run's spans.
        found = [replace(span, named=pinned, trace=digest(pinned, span.trace).hex()) for span in own]
    return found, rejected


async def _by_principal(
    request: ApiRequest, whose: dict[str, str], found: list[UsageSpan], rejected: Counter[str]
) -> dict[str, list[UsageSpan]]:
    if not found:
        return {}
    # Reads outside any budget are recorded in the background, and the lookup below needs their trace ids.
    await request.gateway.call_recorder.flush()
    if whose or not request.gateway.config.has_agents:
        return {whose.get("principal", ANONYMOUS): found}
    alike = {(span.trace, span.named, span.conversation): span for span in found}
    owners, by_principal = {}, dict[str, list[UsageSpan]]()
    for key, span in alike.items():
        owners[key] = await request.gateway.ledger.read(partial(span_store.owners, span=span))
    for span in found:
        match owners[span.trace, span.named, span.conversation]:
            case [principal]:
                by_principal.setdefault(principal, []).append(span)
            case _:
                rejected["the span's run is new, or several principals have one like it: add ?principal="] += 1
    return by_principal


async def _store(request: ApiRequest, principal: str, found: list[UsageSpan]) -> int:
    """Stores the spans, and returns how many were dropped because too many are waiting for their trace."""
    ledger, allowance, dropped = request.gateway.ledger, request.gateway.config.allowance_of(principal), 0
    for start in range(0, len(found), _SPANS_PER_TRANSACTION):
        batch = found[start : start + _SPANS_PER_TRANSACTION]
        locks = await ledger.read(partial(span_store.locks_of, principal=principal, batch=batch, allowance=allowance))
        receive = partial(span_store.receive, principal=principal, batch=batch, allowance=allowance)
        dropped += await ledger.write(receive, locks)
    return dropped


ROUTE = Route(
    "POST",
    "/v1/traces",
    receive_traces,
    OPERATORS_AND_AGENTS,
    query=("principal",),
    body={otlp.JSON: TraceExport, otlp.PROTOBUF: Binary},
    gives={otlp.JSON: TraceExportAnswer, otlp.PROTOBUF: Binary},
    errors={otlp.JSON: TraceExportFailure, otlp.PROTOBUF: Binary},
)

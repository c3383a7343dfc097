"""The route that takes usage as OTLP/HTTP spans."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncGenerator
from functools import partial

from msgspec.structs import replace
from starlette.responses import Response

from gateway import libraries, slices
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
_SPANS_PER_TRANSACTION = 500
_TURN_SECONDS = 10
_TOO_MANY_WAITING = "too many spans are waiting for a call to carry their trace: name the run in onceward.run"


async def receive_traces(request: ApiRequest) -> Response:
    """Counts the usage in an OTLP/HTTP export of spans, which is protobuf or JSON."""
    media_type = request.http.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type not in (otlp.PROTOBUF, otlp.JSON):
        return _failure(otlp.JSON, 415, f"the Content-Type must be {otlp.PROTOBUF} or {otlp.JSON}")
    whose = request.whose
    for module in otlp.PROTOBUF_MODULES if media_type == otlp.PROTOBUF else ():
        await libraries.load(module)
    try:
        found, rejected = await _usage_spans(request, await _read_body(request), media_type)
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


def _decode(body: bytes, media_type: str, encoding: str) -> list[otlp.ExportedSpan]:
    return export_decoding.decode(otlp.decompress(body, encoding), media_type, cost_rules.ATTRIBUTES)


async def _usage_spans(request: ApiRequest, body: bytes, media_type: str) -> tuple[list[UsageSpan], Counter[str]]:
    encoding = request.http.headers.get("content-encoding", "").strip().lower()
    exported, _ = await asyncio.gather(
        asyncio.to_thread(_decode, body, media_type, encoding), asyncio.to_thread(cost_settings.load_price_list)
    )
    prices = request.gateway.config.allowance_of(request.principal.name).prices
    found, rejected = await slices.run(cost_rules.spans_with_usage(exported, prices))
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
    by_principal = dict[str, list[UsageSpan]]()
    owners = await request.gateway.ledger.read(partial(span_store.owners, batch=found))
    for span, principals in zip(found, owners, strict=True):
        match principals:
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
        async with _turn(request):
            dropped += await ledger.write(receive, locks, brief=True)
    return dropped


@contextlib.asynccontextmanager
async def _turn(request: ApiRequest) -> AsyncGenerator[None]:
    """Exports take turns. Several batches in one commit would hold up calls, and could fill PostgreSQL's lock table."""
    state = request.http.app.state
    state.span_turn = turn = getattr(state, "span_turn", None) or asyncio.Lock()
    try:
        async with asyncio.timeout(_TURN_SECONDS):
            await turn.acquire()
    except TimeoutError:
        raise LedgerUnavailable("too many exports are waiting") from None
    try:
        yield
    finally:
        turn.release()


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

"""The result of a write that was recorded in shadow, and never sent."""

import contextlib

from gateway.catalog import cache
from gateway.config.conditions import CannotEvaluate
from gateway.core.operation import Operation
from gateway.core.outcome import variables_of
from gateway.db.database import LedgerUnavailable
from gateway.features.probes.rules import Preflight, evaluated
from gateway.ledger import operations
from gateway.ledger.operations import Payload
from gateway.pipeline import notes
from gateway.pipeline.claim import Claim
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Request
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry import logs


async def shadow_result(gateway: Gateway, request: Request, claim: Claim, operation: Operation) -> JsonObject:
    call, repeat, preflight = claim.call, claim.decision.repeat, claim.request.preflight
    text = (
        f"[onceward:shadowed] {call.intent.tool} was not sent, and nothing has changed: this is shadow mode. "
        f"The call {'was already' if repeat else 'passed the checks and is'} recorded as {operation.id}. "
        "Carry on as if it had worked. Reads will not show its effect."
    )
    result: JsonObject = {"content": [{"type": "text", "text": text}]}
    if repeat and call.rule.shadow_result:
        with contextlib.suppress(LedgerUnavailable):
            before = await gateway.ledger.read(lambda tx: operations.get_payload(tx, operation, Payload.BEFORE))
            preflight = Preflight(before=before or {})
    try:
        variables = variables_of(call.intent, operation, None) | preflight.variables(call.intent)
        if made_up := evaluated(call.rule.shadow_result, variables):
            result["content"].append({"type": "text", "text": jsonvalue.encode(made_up).decode()})
            result["structuredContent"] = made_up
    except CannotEvaluate as error:
        logs.warning("condition_failed", tool=call.intent.tool, cause=str(error))
    # An SDK's client throws on a success that lacks the structured content which the tool's schema promises.
    catalog, session = gateway.catalog_for(request), request.upstream_session
    if "structuredContent" not in result and await cache.promises_structure(catalog, session, call.intent.tool):
        result["isError"] = True
    return notes.in_structure(result, text)

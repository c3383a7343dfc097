"""The answer to a write that was recorded in shadow, and never sent."""

import contextlib

from gateway.ledger import payloads
from gateway.ledger.claims import Verdict
from gateway.ledger.database import LedgerUnavailable
from gateway.ledger.payloads import Payload
from gateway.operations.consequences import variables_of
from gateway.operations.sights import Sight, evaluated
from gateway.operations.states import Operation
from gateway.policy.conditions import CannotEvaluate
from gateway.protocol import jsonvalue, messages
from gateway.protocol.jsonvalue import JsonObject
from gateway.proxy import catalog, notes, replies
from gateway.proxy.exchange import Exchange
from gateway.telemetry import logs


async def answer(exchange: Exchange, verdict: Verdict, operation: Operation, sight: Sight | None) -> None:
    call, repeat = verdict.call, verdict.decision.repeat
    text = (
        f"[onceward:shadowed] {call.intent.tool} was not sent, and nothing has changed: this is shadow mode. "
        f"The call {'was already' if repeat else 'passed the checks and is'} recorded as {operation.id}. "
        "Carry on as if it had worked. Reads will not show its effect."
    )
    result: JsonObject = {"content": [{"type": "text", "text": text}]}
    if repeat and call.rule.shadow_result:
        with contextlib.suppress(LedgerUnavailable):
            before = await exchange.gateway.ledger.read(lambda tx: payloads.get(tx, operation, Payload.BEFORE))
            sight = Sight(before=before or {})
    try:
        variables = variables_of(call.intent, operation, None) | (sight or Sight()).variables(call.intent)
        if made_up := evaluated(call.rule.shadow_result, variables):
            result["content"].append({"type": "text", "text": jsonvalue.encode(made_up).decode()})
            result["structuredContent"] = made_up
    except CannotEvaluate as error:
        logs.warning("condition_failed", tool=call.intent.tool, cause=str(error))
    # An SDK's client throws on a success that lacks the structured content which the tool's schema promises.
    if "structuredContent" not in result and await catalog.promises_structure(exchange, call.intent.tool):
        result["isError"] = True
    exchange.receipt = replies.receipt("shadowed", operation, exchange.run)
    result = replies.with_receipt(notes.in_structure(result, text), exchange.receipt) | (
        {"resultType": "complete"} if exchange.message.modern else {}
    )
    await exchange.answer(messages.result_response(exchange.message.id, result))

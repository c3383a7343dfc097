"""Observe mode: what enforcing would have stopped is noted, and goes ahead."""

import contextlib

from gateway.catalog import cache
from gateway.config.conditions import CannotEvaluate
from gateway.core.operation import Operation
from gateway.core.outcome import variables_of
from gateway.core.refusals import ORDERED, Refusal
from gateway.db.database import LedgerUnavailable
from gateway.features.modes import store as mode_store
from gateway.features.probes.rules import Preflight, evaluated
from gateway.ledger import payloads
from gateway.ledger.payloads import Payload
from gateway.pipeline import answers, notes
from gateway.pipeline.claim import ClaimResult
from gateway.pipeline.exchange import Exchange
from gateway.protocol import jsonvalue, messages
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry import logs


def note(exchange: Exchange, would: str) -> None:
    """Only the first counts: enforcing would have stopped the call there."""
    if exchange.would is None:
        exchange.would = would
        upstream, tool, run = exchange.upstream.name, exchange.message.params["name"], exchange.run
        exchange.gateway.ledger.write_later(
            lambda tx: mode_store.add(tx, upstream, tool, would, run), [mode_store.LOCK]
        )


def overlooks(exchange: Exchange, refusal: Refusal) -> bool:
    """An operator's stop is no part of the policy that is being tried out."""
    if not exchange.observing or refusal.cause in ORDERED:
        return False
    note(exchange, refusal.cause.reason)
    return True


async def answer(exchange: Exchange, verdict: ClaimResult, operation: Operation, sight: Preflight | None) -> None:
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
            sight = Preflight(before=before or {})
    try:
        variables = variables_of(call.intent, operation, None) | (sight or Preflight()).variables(call.intent)
        if made_up := evaluated(call.rule.shadow_result, variables):
            result["content"].append({"type": "text", "text": jsonvalue.encode(made_up).decode()})
            result["structuredContent"] = made_up
    except CannotEvaluate as error:
        logs.warning("condition_failed", tool=call.intent.tool, cause=str(error))
    # An SDK's client throws on a success that lacks the structured content which the tool's schema promises.
    if "structuredContent" not in result and await cache.promises_structure(exchange, call.intent.tool):
        result["isError"] = True
    exchange.receipt = answers.receipt("shadowed", operation, exchange.run)
    result = answers.with_receipt(notes.in_structure(result, text), exchange.receipt) | (
        {"resultType": "complete"} if exchange.message.modern else {}
    )
    await exchange.answer(messages.result_response(exchange.message.id, result))

"""Replays recorded calls through the gateway's own decisions, on a scratch ledger. Nothing is sent."""

import contextlib
import itertools
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from gateway.config.conditions import CannotEvaluate
from gateway.config.config import Config
from gateway.config.rules import Rule
from gateway.core.identity import Call, RunContext, digest
from gateway.core.operation import Operation, State
from gateway.core.outcome import REFUSED_BY_SDK, Ending, Outcome, Wording, judge_answer, judge_by_rule, releaser
from gateway.core.refusals import Cause, Refusal
from gateway.db.migrate import migrate
from gateway.db.sql import Transaction
from gateway.db.sqlite import Sqlite
from gateway.features.loops import rules as loop_rules
from gateway.features.loops.rules import Loop, LoopWatch, loop_refusal, repeats_refusal
from gateway.ledger import call_log, outcomes, replicas, runs
from gateway.ledger.outcomes import Waiter
from gateway.ledger.runs import CallRecord, Spent
from gateway.pipeline import claim
from gateway.pipeline.claim import ClaimRequest
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.protocol.messages import Received
from gateway.times import system_clock
from gateway.tools.authoring.explain import call_for
from gateway.tools.authoring.recordings import EXECUTED, FORWARDED, REPLAYED, SENT, STOPPED, Recorded

_REPLICA = "replay"
_Answer = JsonObject | Refusal | None
# A recording has no schemas to check an error against, so the wordings that name an SDK are believed.
_SDK_REFUSALS = (Wording.NO_SUCH_TOOL, Wording.STRICT_VALIDATOR, Wording.COERCING_VALIDATOR)


@dataclass(frozen=True, slots=True)
class Decided:
    call: Recorded
    decision: str
    """`forwarded`, `executed`, `replayed`, or the reason for a refusal."""
    operation: str | None = None
    """The call's own operation, or the earlier one that stopped the call."""
    warnings: tuple[str, ...] = ()
    errored: bool = False
    """The call was sent, and the policy took its answer for a failure."""

    @property
    def stopped(self) -> bool:
        return self.decision not in (FORWARDED, EXECUTED)


def replay(config: Config, calls: Sequence[Recorded]) -> list[Decided]:
    """Decides each call, a millisecond after the previous one was answered. Every mode is taken as `enforce`."""
    with tempfile.TemporaryDirectory(prefix="onceward-replay-") as folder:
        database = Sqlite(Path(folder) / "ledger.db", itertools.count(system_clock()).__next__)
        migrate(database, check=False)
        with contextlib.closing(database.connect()) as connection:
            connection.execute("PRAGMA synchronous = OFF")
            decided = []
            # By call, the operation that a model would hold a token for.
            tokens: dict[bytes, str | None] = {}
            for number, call in enumerate(calls):
                intent = call.intent
                same = digest(intent.principal, intent.run, intent.upstream, intent.tool, intent.arguments)
                confirmed = msgspec.structs.replace(intent, repeats=tokens.get(same)) if call.confirmed else intent
                waiter, tx = Waiter(str(number), _REPLICA, b"", str(number)), database.begin(connection, [])
                decided.append(last := _decide(tx, config, replace(call, intent=confirmed), waiter))
                connection.execute("COMMIT")
                if last.decision == Cause.REPEAT_UNCONFIRMED.reason:
                    tokens[same] = last.operation
    return decided


def _decide(tx: Transaction, config: Config, recorded: Recorded, waiter: Waiter) -> Decided:
    intent, upstream = recorded.intent, config.upstreams[recorded.intent.upstream]
    allowance, traffic = config.allowance_of(intent.principal), len(jsonvalue.encode(intent.arguments))
    run_context = RunContext(intent.principal, intent.run, turn=recorded.turn, allowance=allowance)
    rule, call = call_for(upstream.policy, intent)
    run, loops = runs.enter(tx, run_context), LoopWatch(config.loops, intent, rule, tx.now, observing=False)
    (recent,) = call_log.recent_of_each(tx, [run])
    loops.look_back(recent)
    run_context = msgspec.structs.replace(run_context, traffic=traffic)
    if isinstance(call, Call):
        # A recording holds no state for a probe to read.
        call = msgspec.structs.replace(call, rule=replace(call.rule, before=None, expect=(), verify=None, learn=()))
        replicas.renew_lease(tx, _REPLICA)
        agent = config.agent_named(intent.principal)
        ceiling = upstream.ceiling_for(agent) if agent else upstream.autonomy
        request = ClaimRequest(call, run_context, waiter, loop=loops.blocking, ceiling=ceiling)
        decided, answer = _decide_write(tx, config, recorded, request)
    else:
        decided, answer = _decide_read(tx, recorded, run_context, call, loops.blocking)
        if config.loops and loops.blocking and isinstance(answer, dict):
            looped = loop_rules.refusal_after_read(config.loops, recent, loops.call, answer)
            decided = Decided(recorded, looped.cause.reason) if looped else decided
    if isinstance(answer, Refusal):
        loops.answer(tx.now, {}, answer, executed=False)
    elif answer:
        loops.answer(tx.now, answer, None, executed=decided.decision == EXECUTED, errored=decided.errored)
        runs.add(tx, runs.get(tx, run.id), Spent(traffic=len(jsonvalue.encode(answer))), allowance)
    runs.add_calls(tx, run, [CallRecord(loops.call, decided.decision)])
    return decided


def _response(recorded: Recorded) -> JsonObject | None:
    return None if recorded.result is None else {"jsonrpc": "2.0", "id": 0, "result": recorded.result}


def _decide_read(
    tx: Transaction, recorded: Recorded, run_context: RunContext, refusal: Refusal | None, loop: Loop | None
) -> tuple[Decided, _Answer]:
    """Decides a read, or a call that is refused before it becomes a write."""
    limit = claim.claim_read(tx, recorded.intent, Rule(), run_context)[1]
    refusal = refusal or limit
    if loop and refusal and repeats_refusal(loop, refusal):
        refusal = loop_refusal(loop)
    return Decided(recorded, refusal.cause.reason if refusal else FORWARDED), refusal or _response(recorded)


def _decide_write(
    tx: Transaction, config: Config, recorded: Recorded, request: ClaimRequest
) -> tuple[Decided, _Answer]:
    verdict = claim.claim(tx, request)
    operation, refusal = verdict.decision.operation, verdict.decision.refusal
    if verdict.decision.sends and operation:
        failures: list[CannotEvaluate] = []
        ended = _finish(tx, config, recorded, request.call, operation, failures)
        outcomes.delivered(tx, ended, request.waiter)
        warnings, errored = tuple(dict.fromkeys(map(str, failures))), ended.state in (State.ERRORED, State.NOT_APPLIED)
        return Decided(recorded, EXECUTED, operation.id, warnings, errored), _response(recorded)
    if verdict.awaited:
        outcomes.delivered(tx, verdict.awaited, request.waiter)
    earlier = operation or (refusal.operation if refusal else None)
    decided = Decided(recorded, refusal.cause.reason if refusal else REPLAYED, earlier.id if earlier else None)
    return decided, refusal or verdict.result


def _finish(
    tx: Transaction, config: Config, recorded: Recorded, call: Call, sent: Operation, failures: list[CannotEvaluate]
) -> Operation:
    intent, body = call.intent, _response(recorded)
    outcome = Outcome(Ending.LOST, "its reply was lost")
    if body is not None:
        outcome = judge_answer(call, Received(jsonvalue.encode(body), body))
    if outcome.wording in _SDK_REFUSALS:
        outcome = Outcome(Ending.NO_EFFECT, REFUSED_BY_SDK, outcome.answer)
    if outcome.ending in (Ending.BECAME_TASK, Ending.ASKED_FOR_INPUT):
        outcome = Outcome(Ending.LOST, "the recording does not say how it ended")
    outcome = judge_by_rule(intent, call.rule, sent, outcome, failures.append)
    undoing = releaser(intent, sent, outcome, config.upstreams[intent.upstream].policy, failures.append)
    return outcomes.finish(tx, sent, outcome, undoing)


def report(decided: Sequence[Decided], *, strict: bool) -> JsonObject:
    """`strict`: a call that succeeded in the recording, and has no expectation, is expected to be sent."""
    senders = {item.operation: item.call for item in reversed(decided) if item.decision == EXECUTED}

    def expected(call: Recorded) -> str | None:
        return call.expect or (SENT if strict and call.outcome == "succeeded" else None)

    def row(item: Decided) -> JsonObject:
        call, earlier = item.call, senders.get(item.operation) if item.stopped else None
        return {
            "place": call.place,
            "run": call.intent.run,
            "call": call.index,
            "tool": call.intent.tool,
            "decision": item.decision,
            "recorded": call.outcome,
            "earlier": earlier and {"run": earlier.intent.run, "call": earlier.index},
            "expect": expected(call),
        }

    checked = [item for item in decided if expected(item.call)]
    return {
        "runs": len({item.call.intent.run for item in decided}),
        "calls": len(decided),
        "decisions": dict(Counter(item.decision for item in decided).most_common()),
        "stopped": [row(item) for item in decided if item.stopped],
        "expectations": len(checked),
        "mismatches": [
            row(item)
            for item in checked
            if expected(item.call) not in (item.decision, STOPPED if item.stopped else SENT)
        ],
        "warnings": [f"{item.call.place}: {text}" for item in decided for text in item.warnings],
    }

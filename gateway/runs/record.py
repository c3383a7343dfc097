"""The record of a run, as the lines of a JSON Lines file. Each has a `type`."""

import asyncio
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial

import msgspec

from gateway import amounts
from gateway.config.config import Config
from gateway.core.operation import State
from gateway.features.approvals import store as approval_store
from gateway.features.probes.store import ProbeRecord
from gateway.ledger import call_log
from gateway.ledger.operations import Payload
from gateway.ledger.runs import CallRecord, Run
from gateway.pipeline.gateway import Gateway
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import failures, settlement, steps
from gateway.runs.history import OperationHistory, RunHistory, events_of
from gateway.runs.safeguards import safeguards_of
from gateway.telemetry.masking import Mask
from gateway.times import format_time

_AT_ONCE = 5000


@dataclass(frozen=True, slots=True)
class RunRecord:
    history: RunHistory
    calls: list[tuple[int, CallRecord]]
    failures: list[JsonObject]


async def record_of(gateway: Gateway, run: Run) -> RunRecord:
    """Raises LedgerUnavailable."""
    calls: list[tuple[int, CallRecord]] = []
    page = partial(call_log.entries, run=run, limit=_AT_ONCE)
    while more := await gateway.ledger.read(partial(page, after=calls[-1][0] if calls else 0)):
        calls += more
    history = await settlement.history_of(gateway, run, afresh=False)
    corrected = await gateway.ledger.read(lambda tx: failures.corrections_of(tx, run))
    return RunRecord(history, calls, await asyncio.to_thread(failures.find_failures, history, calls, corrected))


def lines_of(record: RunRecord, config: Config, *, contents: bool) -> Iterator[JsonObject]:
    """The record's lines. Without `contents`, they hold arguments and results only where the policy captures them."""
    history, run_steps = record.history, steps.steps_of(record.history)
    body = list(_body(record, run_steps, config, contents=contents))
    # With the count, a reader can tell a record that was cut short from a run that did less.
    yield _head(history, steps.outstanding(history, run_steps), config) | {"lines": len(body) + 1}
    yield from body


def _body(record: RunRecord, run_steps: steps.RunSteps, config: Config, *, contents: bool) -> Iterator[JsonObject]:
    history, name = record.history, record.history.run.name
    writes = {write.operation.id: write for write in history.writes}
    applied = {(entry.seen.upstream, entry.seen.tool, entry.rule, entry.effect): None for _, entry in record.calls}
    yield from (
        {"type": "rule", "run": name, "upstream": upstream, "tool": tool, "origin": origin, "effect": effect}
        | {"safeguards": msgspec.to_builtins(safeguards_of(config, upstream, tool, history.run.principal))}
        for upstream, tool, origin, effect in applied
    )
    for number, entry in record.calls:
        yield _call(history.run, number, entry, writes.get(entry.operation or ""), config if contents else None)
    for planned, group in ((True, run_steps.steps), (False, run_steps.unplanned)):
        for run_step in group:
            tool = run_step.planned.tool if run_step.planned else run_step.writes[0].operation.tool
            facts = {"id": run_step.id, "tool": tool, "status": run_step.status, "unplanned": not planned}
            operations = [write.operation.id for write in run_step.writes]
            yield {
                "type": "step",
                "run": name,
                **facts,
                "planned": run_step.planned is not None,
                "after": run_step.planned.after if run_step.planned else (),
                "operations": operations,
            }
    for write in history.writes:
        yield {
            "type": "operation",
            "run": name,
            **_operation(write),
            **(_contents(write, config) if contents else {}),
        }
        yield from ({"type": "approval", "run": name, **approval_json(request)} for request in write.approvals)
    yield from events_of(history)
    yield from ({"type": "failure", "run": name, **failure} for failure in record.failures)


def _head(history: RunHistory, items: list[JsonObject], config: Config) -> JsonObject:
    run, plan, spent = history.run, history.plan, history.run.spent
    return {
        "type": "run",
        "run": run.name,
        "principal": run.principal,
        "group": run.group,
        **{name: getattr(plan, name, None) for name in ("goal", "task", "variant")},
        "owners": steps.owners_of(history, None),
        "shadow": any(write.operation.state is State.SHADOWED for write in history.writes) or run.shadow,
        "started_at": format_time(run.started_at),
        "as_of": format_time(history.read_at),
        "outcome": steps.outcome_of(history, items),
        "end": steps.end_conditions(history),
        "outstanding": items,
        "usage": {name: getattr(spent, name) for name in ("turns", "calls", "writes", "tokens", "estimated")}
        | {
            "cost": amounts.as_json(spent.cost) if spent.reports > spent.unpriced else None,
            "unpriced": spent.unpriced > 0,
        },
        "policy_digest": config.digest,
    }


def _call(
    run: Run, number: int, entry: CallRecord, write: OperationHistory | None, config: Config | None
) -> JsonObject:
    seen, captured = entry.seen, entry.captured or {}
    line = {"type": "call", "id": number, "at": format_time(seen.at), "run": run.name, "principal": run.principal}
    line |= {"upstream": seen.upstream, "tool": seen.tool, "step": entry.step, "content": seen.content.hex()}
    line |= {
        name: getattr(entry, name) for name in ("decision", "reason", "cause", "operation", "rule", "loop", "trace_id")
    }
    answer = seen.answer_digest
    line |= {"hash": answer and answer.hex(), "err": entry.failed and entry.decision != "refused"}
    lost = (entry.cause or "").startswith(("reply_lost", "seen_applied"))
    # Any other refusal names an operation that stood in the call's way, and is not the call's own.
    if write and (entry.cause in (None, "approval_required", "already_applied", "repeat_unconfirmed") or lost):
        line |= {"key": write.operation.key, "lost": lost}
        captured = (_contents(write, config) if config else {}) | captured
    arguments, result = captured.get("arguments"), captured.get("result")
    return line | ({"args": arguments} if isinstance(arguments, dict) else {}) | ({"result": result} if result else {})


def _operation(write: OperationHistory) -> JsonObject:
    operation, undo_action = write.operation, write.payload(Payload.UNDO_ACTION)
    names = ("id", "upstream", "tool", "effect", "state", "detail", "key", "rule", "undoes", "accepted_by", "probed")
    return {name: getattr(operation, name) for name in names} | {
        "step": write.step or operation.step,
        "content": operation.content.hex(),
        "shared": bool(write.other_runs),
        "check": operation.checked,
        "sent_at": format_time(operation.first_sent_at),
        "undo": undo_action and undo_action["kind"],
        "owners": operation.owners_by_role,
        "looks": [probe_json(probe) for probe in write.looks],
    }


def _contents(write: OperationHistory, config: Config) -> JsonObject:
    kinds = (Payload.ARGUMENTS, Payload.RESULT, Payload.PLANNED)
    arguments, response, planned = (write.payload(kind) for kind in kinds)
    mask = Mask(config.sensitive_in(write.operation.upstream, write.operation.tool), arguments, response)
    return {
        "arguments": mask(arguments),
        "result": mask((response or {}).get("result")),
        "planned_change": mask(planned),
    }


def probe_json(probe: ProbeRecord) -> JsonObject:
    return asdict(probe) | {"at": format_time(probe.at), "last_at": format_time(probe.last_at)}


def approval_json(request: approval_store.ApprovalRequest) -> JsonObject:
    times = ("asked_at", "expires_at", "shown_at", "decided_at")
    return (
        {
            name: getattr(request, name)
            for name in ("operation", "round", "status", "digest", "decided_by", "note", "formality")
        }
        | {name: (moment := getattr(request, name)) and format_time(moment) for name in times}
        | {"then": request.terms.then, "approvers": request.terms.by}
    )

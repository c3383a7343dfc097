"""What a run's certificate says. It holds no argument and no result, so it can be shown to anyone."""

import asyncio
import hashlib
from functools import partial

import msgspec

from gateway.core.operation import Operation
from gateway.db.sql import Transaction
from gateway.ledger import operations as ledger_operations
from gateway.ledger import runs
from gateway.ledger.runs import Run
from gateway.pipeline.gateway import Gateway
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import envelopes, history, outstanding, settling, sheet, signing_keys, steps
from gateway.runs.account import Account, Member
from gateway.runs.steps import Line, Status
from gateway.times import DAY, format_time

VALID_FOR = DAY
"""With anything outstanding."""

_AT_ONCE = 500
_BY_A_PERSON = ("resolved", "released", "accepted", "approved", "denied", "undo_ordered")


async def certify(gateway: Gateway, run: Run, actor: str) -> JsonObject:
    """Raises LedgerUnavailable."""
    account = await settling.account_of(gateway, run, afresh=True)
    said, fenced = await asyncio.to_thread(statement, account, gateway.config.digest)
    # The ranges hold before anyone is told that they do.
    for start in range(0, len(fenced), _AT_ONCE):
        await gateway.ledger.write(partial(_fence, run=run, operations=fenced[start : start + _AT_ONCE]), [run.lock])

    def issue(tx: Transaction) -> bytes:
        runs.add_event(tx, run.id, "certified", actor=actor, subject=said["outcome"])
        return signing_keys.current(tx)

    return envelopes.seal(said, await gateway.ledger.write(issue, [signing_keys.LOCK]))


def _fence(tx: Transaction, run: Run, operations: list[Operation]) -> None:
    runs.save_flags(tx, msgspec.structs.replace(runs.reread(tx, run), fenced=True))
    for operation in operations:
        ledger_operations.fence(tx, operation, run.id)


def statement(account: Account, policy: str) -> tuple[JsonObject, list[Operation]]:
    """The payload, and the operations in the ranges that it names."""
    lines, run = steps.lines_of(account), account.run
    items, events, end = outstanding.of(account, lines), history.events_of(account), outstanding.end_of(account)
    ranges, outcome = _ranges(lines.all), outstanding.outcome(account, items)
    compensations = (sheet.compensation(it, lines.acts.get(it.operation.id), account.read_at) for it in account.members)
    said = {
        "run": run.name,
        "run_id": run.id,
        "principal": run.principal,
        "issued_at": format_time(account.read_at),
        "expires": format_time(account.read_at + VALID_FOR) if items else None,
        "complete": outcome == "complete",
        "outcome": outcome,
        "steps": [_final(line) for line in lines.steps],
        "unplanned": [_final(line) for line in lines.unplanned],
        "end": end,
        "outstanding": items,
        "compensations": list(filter(None, compensations)),
        "choices": sheet.choices(account),
        "handoffs": [handoff for member in account.members for handoff in _handoffs(member)],
        "must_not_resume": [
            {"why": span[0].status, "from": span[0].id, "to": span[-1].id, "steps": [line.id for line in span]}
            for span in ranges
        ],
        "policy_digest": policy,
        "plan_digest": run.plan,
        "events": len(events),
        "events_digest": hashlib.sha256(b"".join(jsonvalue.canonical(event) + b"\n" for event in events)).hexdigest(),
    }
    return said, [member.operation for span in ranges for line in span for member in line.members if _stands(member)]


def _final(line: Line) -> JsonObject:
    operation = member.operation if (member := line.decisive) else None
    return {
        "id": line.id,
        "status": line.status,
        "tool": operation.tool if operation else line.planned and line.planned.tool,
        "operation": operation and operation.id,
        "check": operation and operation.checked,
        "accepted_by": operation and operation.accepted_by,
    }


def _stands(member: Member) -> bool:
    """A write that is normal or harmless to repeat is barred only if it was undone, or may not have happened."""
    status, operation = steps.status_of(member), member.operation
    return status not in (Status.PLANNED, Status.NOT_EXECUTED) and (
        status is not Status.EXECUTED or operation.never_twice
    )


def _ranges(lines: list[Line]) -> list[list[Line]]:
    """Each is the steps in a row that must not be sent again, for one reason."""
    ranges: list[list[Line]] = [[]]
    for line in lines:
        barred = any(map(_stands, line.members))
        if ranges[-1] and not (barred and line.status is ranges[-1][0].status):
            ranges.append([])
        if barred:
            ranges[-1].append(line)
    return [span for span in ranges if span]


def _handoffs(member: Member) -> list[JsonObject]:
    operation = member.operation
    taken = (it for it in member.events if it.kind in _BY_A_PERSON and it.actor != operation.principal)
    return [
        {"operation": operation.id, "what": it.kind, "taken_by": it.actor, "at": format_time(it.at), "note": it.note}
        for it in taken
    ]

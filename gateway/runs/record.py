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
from gateway.ledger.call_log import CallRecord
from gateway.ledger.payloads import Payload
from gateway.ledger.runs import Run
from gateway.pipeline.gateway import Gateway
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import failures, history, outstanding, settling, steps
from gateway.runs.account import Account, Member
from gateway.telemetry.masking import Mask
from gateway.times import format_time
from gateway.tools.reliability.safeguards import safeguards_of

_AT_ONCE = 5000


@dataclass(frozen=True, slots=True)
class Record:
    account: Account
    calls: list[tuple[int, CallRecord]]
    failures: list[JsonObject]


async def record_of(gateway: Gateway, run: Run) -> Record:
    """Raises LedgerUnavailable."""
    calls: list[tuple[int, CallRecord]] = []
    page = partial(call_log.entries, run=run, limit=_AT_ONCE)
    while more := await gateway.ledger.read(partial(page, after=calls[-1][0] if calls else 0)):
        calls += more
    account = await settling.account_of(gateway, run, afresh=False)
    corrected = await gateway.ledger.read(lambda tx: failures.corrections_of(tx, run))
    return Record(account, calls, await asyncio.to_thread(failures.failures, account, calls, corrected))


def lines_of(record: Record, config: Config, *, contents: bool) -> Iterator[JsonObject]:
    """Without `contents`, arguments and results are there only as far as the policy captures them."""
    account, lines = record.account, steps.lines_of(record.account)
    body = list(_body(record, lines, config, contents=contents))
    # With the count, a reader can tell a record that was cut short from a run that did less.
    yield _head(account, outstanding.of(account, lines), config) | {"lines": len(body) + 1}
    yield from body


def _body(record: Record, lines: steps.Lines, config: Config, *, contents: bool) -> Iterator[JsonObject]:
    account, name = record.account, record.account.run.name
    members = {member.operation.id: member for member in account.members}
    applied = {(it.seen.upstream, it.seen.tool, it.rule, it.effect): None for _, it in record.calls}
    yield from (
        {"type": "rule", "run": name, "upstream": it[0], "tool": it[1], "origin": it[2], "effect": it[3]}
        | {"safeguards": msgspec.to_builtins(safeguards_of(config, it[0], it[1], account.run.principal))}
        for it in applied
    )
    for number, entry in record.calls:
        yield _call(account.run, number, entry, members.get(entry.operation or ""), config if contents else None)
    for planned, group in ((True, lines.steps), (False, lines.unplanned)):
        for line in group:
            tool = line.planned.tool if line.planned else line.members[0].operation.tool
            facts = {"id": line.id, "tool": tool, "status": line.status, "unplanned": not planned}
            operations = [member.operation.id for member in line.members]
            yield {
                "type": "step",
                "run": name,
                **facts,
                "planned": line.planned is not None,
                "after": line.planned.after if line.planned else (),
                "operations": operations,
            }
    for member in account.members:
        yield {
            "type": "operation",
            "run": name,
            **_operation(member),
            **(_contents(member, config) if contents else {}),
        }
        yield from ({"type": "approval", "run": name, **approval(request)} for request in member.approvals)
    yield from history.events_of(account)
    yield from ({"type": "failure", "run": name, **failure} for failure in record.failures)


def _head(account: Account, items: list[JsonObject], config: Config) -> JsonObject:
    run, plan, spent = account.run, account.plan, account.run.spent
    return {
        "type": "run",
        "run": run.name,
        "principal": run.principal,
        "group": run.group,
        **{name: getattr(plan, name, None) for name in ("goal", "task", "variant")},
        "owners": steps.owners_of(account, None),
        "shadow": any(member.operation.state is State.SHADOWED for member in account.members) or run.shadow,
        "started_at": format_time(run.started_at),
        "as_of": format_time(account.read_at),
        "outcome": outstanding.outcome(account, items),
        "end": outstanding.end_of(account),
        "outstanding": items,
        "usage": {name: getattr(spent, name) for name in ("turns", "calls", "writes", "tokens", "estimated")}
        | {
            "cost": amounts.as_json(spent.cost) if spent.reports > spent.unpriced else None,
            "unpriced": spent.unpriced > 0,
        },
        "policy_digest": config.digest,
    }


def _call(run: Run, number: int, entry: CallRecord, member: Member | None, config: Config | None) -> JsonObject:
    seen, captured = entry.seen, entry.captured or {}
    line = {"type": "call", "id": number, "at": format_time(seen.at), "run": run.name, "principal": run.principal}
    line |= {"upstream": seen.upstream, "tool": seen.tool, "step": entry.step, "content": seen.content.hex()}
    line |= {
        name: getattr(entry, name) for name in ("decision", "reason", "cause", "operation", "rule", "loop", "trace_id")
    }
    line |= {"hash": seen.result and seen.result.hex(), "err": entry.failed and entry.decision != "refused"}
    lost = (entry.cause or "").startswith(("reply_lost", "seen_applied"))
    # Any other refusal names an operation that stood in the call's way, and is not the call's own.
    if member and (entry.cause in (None, "approval_required", "already_applied") or lost):
        line |= {"key": member.operation.key, "lost": lost}
        captured = (_contents(member, config) if config else {}) | captured
    arguments, result = captured.get("arguments"), captured.get("result")
    return line | ({"args": arguments} if isinstance(arguments, dict) else {}) | ({"result": result} if result else {})


def _operation(member: Member) -> JsonObject:
    it, remedy = member.operation, member.payload(Payload.REMEDY)
    names = ("id", "upstream", "tool", "effect", "state", "detail", "key", "rule", "undoes", "accepted_by", "probed")
    return {name: getattr(it, name) for name in names} | {
        "step": member.step or it.step,
        "content": it.content.hex(),
        "shared": bool(member.other_runs),
        "check": it.checked,
        "sent_at": format_time(it.first_sent_at),
        "undo": remedy and remedy["kind"],
        "owners": it.owners_by_role,
        "looks": [look(it) for it in member.looks],
    }


def _contents(member: Member, config: Config) -> JsonObject:
    kinds = (Payload.ARGUMENTS, Payload.RESULT, Payload.PLANNED)
    arguments, response, planned = (member.payload(kind) for kind in kinds)
    mask = Mask(config.sensitive_in(member.operation.upstream, member.operation.tool), arguments, response)
    return {
        "arguments": mask(arguments),
        "result": mask((response or {}).get("result")),
        "planned_change": mask(planned),
    }


def look(it: ProbeRecord) -> JsonObject:
    return asdict(it) | {"at": format_time(it.at), "last_at": format_time(it.last_at)}


def approval(request: approval_store.ApprovalRequest) -> JsonObject:
    times = ("asked_at", "expires_at", "shown_at", "decided_at")
    return (
        {
            name: getattr(request, name)
            for name in ("operation", "round", "status", "digest", "decided_by", "note", "formality")
        }
        | {name: (moment := getattr(request, name)) and format_time(moment) for name in times}
        | {"then": request.terms.then, "approvers": request.terms.by}
    )

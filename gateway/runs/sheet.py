"""A run's settlement sheet. It rests on the ledger and on what probes saw, never on the agent's word."""

from collections import Counter

from gateway.config.checks import UndoKind
from gateway.config.config import Config, Principal
from gateway.core.operation import State, Verification
from gateway.features.probes import store as probe_store
from gateway.ledger.payloads import Payload
from gateway.protocol import answers, jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import handoffs, outstanding, steps
from gateway.runs.account import Account, Member
from gateway.runs.checkpoints import checkpoint
from gateway.runs.steps import Line, Status
from gateway.telemetry.masking import Mask
from gateway.times import format_time

_LONGEST_ANSWER = 300


def sheet(account: Account, config: Config, reader: Principal) -> JsonObject:
    lines, plan, run = steps.lines_of(account), account.plan, account.run
    handed = handoffs.handed_on(lines.all)
    built_on = {name for it in lines.steps if it.planned and it.status is Status.EXECUTED for name in it.planned.after}

    def row(line: Line) -> JsonObject:
        member, owners = line.decisive, steps.owners_of(account, line.decisive)
        act = lines.acts.get(member.operation.id) if member else None
        return {
            "id": line.id,
            "status": line.status,
            **_planned(line, config),
            **(_done(member, config, reader) if member else _NOT_DONE),
            "operations": [it.operation.id for it in line.members],
            "duplicates": sum(
                it.run == run.name and it.stopped_a_duplicate for one in line.members for it in one.events
            ),
            "handed_on": handed.get(line.id, []),
            "remains": _remains(line, member),
            "compensation": member and compensation(member, act, account.read_at),
            "checkpoint": checkpoint(line, owners, handed_on=line.id in built_on or bool(handed.get(line.id))),
            "owners": owners,
        }

    planned, unplanned, items = (
        [row(it) for it in lines.steps],
        [row(it) for it in lines.unplanned],
        outstanding.of(account, lines),
    )
    return {
        "run": run.name,
        "principal": run.principal,
        "group": run.group,
        "goal": plan and plan.goal,
        "as_of": format_time(account.read_at),
        "settled": not any(it["status"] in steps.UNSETTLED for it in (*planned, *unplanned)),
        "outcome": outstanding.outcome(account, items),
        "totals": dict.fromkeys(Status, 0) | Counter(it["status"] for it in (*planned, *unplanned)),
        "steps": planned,
        "unplanned": unplanned,
        "end": outstanding.end_of(account),
        "outstanding": items,
        "choices": choices(account),
    }


def choices(account: Account) -> list[JsonObject]:
    return [
        {"choice": steps.CHOICES[it.kind], "by": it.actor, "at": format_time(it.at), "reason": it.note}
        for it in account.events
        if it.kind in steps.CHOICES
    ]


def _planned(line: Line, config: Config) -> JsonObject:
    step, member = line.planned, line.decisive
    tool = member.operation.tool if member else step and step.tool
    upstream = member.operation.upstream if member else step and step.upstream
    mask = Mask(config.sensitive_in(upstream or "", tool or ""), step and step.args)
    return {"upstream": upstream, "tool": tool, "planned": step and {"args": mask(step.args), "after": step.after}}


_NOT_DONE = dict.fromkeys("operation state answer check verified seen checked_at rule drift accepted_by".split())


def _done(member: Member, config: Config, reader: Principal) -> JsonObject:
    operation, seen = member.operation, member.payload(Payload.SEEN)
    mask = member.mask(config.sensitive_in(operation.upstream, operation.tool), seen)
    shown = seen if seen and config.probes_are_open_to(reader, operation.upstream, operation.tool) else {}
    look = max((it for it in member.looks if it.probe != "before"), key=lambda it: it.last_at, default=None)
    unchecked = "unconfirmed" if operation.state is State.SUCCEEDED else None
    return {
        "operation": operation.id,
        "state": operation.state,
        "answer": _answer(member, mask),
        "check": operation.checked,
        "verified": unchecked if operation.checked is Verification.UNCHECKED else operation.checked,
        "seen": look
        and {"answer": look.answer, "detail": look.detail} | {name: mask(it) for name, it in shown.items()},
        "checked_at": look and format_time(look.last_at),
        "rule": look.rule if look else operation.rule,
        "drift": probe_store.has_drifted(operation, member.looks),
        "accepted_by": operation.accepted_by,
    }


def _answer(member: Member, mask: Mask) -> str | None:
    if (response := member.payload(Payload.RESULT)) is None:
        return member.operation.detail
    text = str(mask(answers.text_of(response) or jsonvalue.encode(answers.value_of(response)).decode()))
    return text if len(text) <= _LONGEST_ANSWER else f"{text[:_LONGEST_ANSWER]}…"


def _remains(line: Line, member: Member | None) -> str:
    status = line.status
    if member is None or status in (Status.PLANNED, Status.NOT_EXECUTED):
        return "nothing"
    if status is Status.COMPENSATED:
        closed_by = member.order.closed_by if member.order else member.operation.accepted_by
        return f"what {closed_by} has accepted" if closed_by else "nothing"
    return "not known" if status is Status.UNKNOWN else f"the effect of {member.operation.tool}"


def compensation(member: Member, act: Member | None, now: int) -> JsonObject | None:
    order, remedy = member.order, member.payload(Payload.REMEDY) or {}
    if order is None:
        return None
    return {
        "operation": member.operation.id,
        "kind": order.kind,
        "tool": remedy.get("tool"),
        "task": remedy.get("task") if order.kind is UndoKind.MANUAL else None,
        "status": order.status,
        "detail": order.detail,
        "act": act and {"operation": act.operation.id, "state": act.operation.state, "check": act.operation.checked},
        "ordered_by": order.ordered_by,
        "ordered_at": format_time(order.ordered_at),
        "deadline": format_time(order.deadline),
        "overdue": steps.status_of(member) is Status.PENDING_CANCEL and now >= order.deadline,
        "accepted_by": order.closed_by,
    }

"""What keeps a run from being complete."""

from collections.abc import Iterator
from dataclasses import replace

from gateway.core.operation import State, Verification
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import steps
from gateway.runs.account import Account, Member
from gateway.runs.steps import Line, Lines, Status


def of(account: Account, lines: Lines) -> list[JsonObject]:
    back, items = steps.went_back(account), []
    for line in lines.all:
        for kind, member in _of_line(line, lines, back=back):
            operation = member and member.operation.id
            items.append(
                {"kind": kind, "step": line.id, "operation": operation, "owners": steps.owners_of(account, member)}
            )
    for member in steps.left_standing(account):
        where = {"step": member.step or member.operation.step, "operation": member.operation.id}
        items.append({"kind": "not_compensated", **where, "owners": steps.owners_of(account, member)})
    # A run that was undone is not meant to reach its end state.
    unmet = [] if back else [it for it in end_of(account) if not it["holds"]]
    return items + [
        {"kind": "end_state", "detail": it["detail"], "owners": steps.owners_of(account, None)} for it in unmet
    ]


def _of_line(line: Line, lines: Lines, *, back: bool) -> Iterator[tuple[str, Member | None]]:
    for member in line.members:
        for one in filter(None, (member, lines.acts.get(member.operation.id))):
            if kind := _of_write(one, is_act=one is not member, closed=bool(member.order and member.order.closed_by)):
                yield kind, one
    for part in _parts(line):
        yield from _of_part(part, back=back)


def _parts(line: Line) -> list[Line]:
    """A step may hold several writes, and one that worked must not hide another. A plan's step asks for just one."""
    parts: dict[bytes, Line] = {}
    for member in line.members:
        own = line.planned is None or member.operation.state is State.HELD
        parts.setdefault(member.operation.identity if own else b"", replace(line, members=[])).members.append(member)
    return list(parts.values()) or [line]


def _of_part(line: Line, *, back: bool) -> Iterator[tuple[str, Member | None]]:
    decisive = line.decisive
    excused = back or (decisive is not None and decisive.operation.accepted_by is not None)
    if line.status is Status.PLANNED:
        yield "awaiting_approval" if decisive else "planned", decisive
    elif line.status is Status.NOT_EXECUTED and not excused:
        yield "not_executed", decisive
    # With no plan, what the agent itself has cancelled may be just what was wanted.
    elif line.status is Status.COMPENSATED and not excused and (line.planned or (decisive and decisive.order)):
        yield "undone", decisive


def _of_write(member: Member, *, is_act: bool, closed: bool) -> str | None:
    """`closed`: an operator has accepted how the write's compensation came out."""
    operation, status = member.operation, steps.status_of(member)
    if (
        operation.checked is Verification.CONTRADICTED
        and not operation.accepted_by
        and operation.state is not State.RELEASED
    ):
        return "contradicted"
    if status in (Status.UNKNOWN, Status.PENDING_CANCEL):
        return status
    if status is not Status.EXECUTED or (is_act and closed):
        return None
    return None if steps.is_vouched_for(member) else "unconfirmed"


def end_of(account: Account) -> list[JsonObject]:
    """A reading from before the run's latest change says nothing of its end."""
    conditions = account.plan.end if account.plan else ()
    changed = max((member.operation.changed_at for member in account.members), default=0)
    if account.end is not None and all(it["read_at"] >= changed for it in account.end):
        return [{name: value for name, value in it.items() if name != "read_at"} for it in account.end]
    unread = {"holds": None, "detail": "it has not been checked since the run last changed", "checked_at": None}
    return [{"tool": it.tool, "require": it.require} | unread for it in conditions]


def outcome(account: Account, items: list[JsonObject]) -> str:
    return "incomplete" if items else "compensated" if steps.went_back(account) else "complete"

"""Sorts a run's operations into its steps, and says where each step stands."""

from dataclasses import dataclass, field
from enum import StrEnum

from gateway.core.operation import State, Verification
from gateway.features.plans.settings import Step
from gateway.features.probes.rules import ProbeAnswer
from gateway.features.undo import store as undo_store
from gateway.runs.account import Account, Member


class Status(StrEnum):
    """A step with several operations has the first of these that any has."""

    UNKNOWN = "unknown"
    PENDING_CANCEL = "pending_cancel"
    EXECUTED = "executed"
    PLANNED = "planned"
    COMPENSATED = "compensated"
    NOT_EXECUTED = "not_executed"


UNSETTLED = (Status.PLANNED, Status.UNKNOWN, Status.PENDING_CANCEL)
CHOICES = {undo_store.ORDERED: "go_back", "resumed": "go_on"}

_BY_STATE = {
    State.HELD: Status.PLANNED,
    State.SUCCEEDED: Status.EXECUTED,
    State.RELEASED: Status.COMPENSATED,
    State.NOT_APPLIED: Status.NOT_EXECUTED,
    State.DENIED: Status.NOT_EXECUTED,
    State.SHADOWED: Status.NOT_EXECUTED,
}
_RANKS = {status: rank for rank, status in enumerate(Status)}


def status_of(member: Member) -> Status:
    if member.order and member.operation.state is not State.NOT_APPLIED:
        return Status.COMPENSATED if member.order.status is undo_store.UndoStatus.DONE else Status.PENDING_CANCEL
    it = member.operation
    refuted = (
        it.state is State.SUCCEEDED
        and it.checked is Verification.CONTRADICTED
        and member.verified is ProbeAnswer.ABSENT
    )
    return (
        Status.UNKNOWN
        if it.landed_late or (refuted and not it.accepted_by)
        else _BY_STATE.get(it.state, Status.UNKNOWN)
    )


def is_vouched_for(member: Member) -> bool:
    return member.operation.checked is Verification.CONFIRMED or member.operation.accepted_by is not None


def went_back(account: Account) -> bool:
    """Whether the latest choice was to compensate, rather than to go on."""
    return next((CHOICES[it.kind] for it in reversed(account.events) if it.kind in CHOICES), None) == "go_back"


@dataclass(slots=True)
class Line:
    """One step, or one write that is part of none, with every try at it."""

    id: str
    planned: Step | None = None
    members: list[Member] = field(default_factory=list)
    abandoned: bool = False

    @property
    def decisive(self) -> Member | None:
        """The latest of the operations that give it its status."""
        return min(reversed(self.members), key=lambda member: _RANKS[status_of(member)], default=None)

    @property
    def status(self) -> Status:
        status = status_of(member) if (member := self.decisive) else Status.PLANNED
        return Status.NOT_EXECUTED if status is Status.PLANNED and self.abandoned else status


@dataclass(frozen=True, slots=True)
class Lines:
    steps: list[Line]
    unplanned: list[Line]
    acts: dict[str, Member]
    """The latest undo of each operation that has one."""

    @property
    def all(self) -> list[Line]:
        return [*self.steps, *self.unplanned]


def lines_of(account: Account) -> Lines:
    plan, abandoned = account.plan, went_back(account)
    has_steps = plan is not None and (bool(plan.steps) or plan.strict)
    steps = {step.id: Line(step.id, step, abandoned=abandoned) for step in (plan.steps if plan else ())}
    others: list[Line] = []
    latest: dict[str | bytes, Line] = {}
    acts = {member.operation.undoes: member for member in account.members if member.operation.undoes}
    for member in (member for member in account.members if not member.operation.undoes):
        operation, name = member.operation, member.step or member.operation.step
        line = steps.get(member.step or "") or latest.get(name or operation.content)
        # With no step to tie them, identical calls are one write only while the earlier ones had no effect.
        if line is None or not (line.planned or name or line.members[-1].operation.state is State.NOT_APPLIED):
            others.append(line := Line(name or operation.id, abandoned=abandoned))
            latest[name or operation.content] = line
        line.members.append(member)
    return Lines(list(steps.values()), others, acts) if has_steps else Lines(others, [], acts)


def owners_of(account: Account, member: Member | None) -> dict[str, str]:
    return (account.plan.owners_by_role if account.plan else {}) | (member.operation.owners_by_role if member else {})


def writes_after(account: Account, step: str | None) -> list[Member] | None:
    """With no step, all of them. None if that step has not been sent."""
    writes = [member for member in account.members if not member.operation.undoes]
    if step is None:
        return writes
    line = next((line for line in lines_of(account).all if line.id == step and line.members), None)
    return writes[[it.operation.id for it in writes].index(line.members[-1].operation.id) + 1 :] if line else None


def left_standing(account: Account) -> list[Member]:
    """The writes that a compensation was to undo, and for which nothing has been ordered."""
    ordered = next((it for it in reversed(account.events) if it.kind == undo_store.ORDERED), None)
    writes = writes_after(account, ordered.subject) if ordered and went_back(account) else None
    return [member for member in writes or () if status_of(member) is Status.EXECUTED]

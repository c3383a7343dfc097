"""Sorts a run's operations into steps, and says where each stands and what keeps the run from being complete."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum

from gateway.core.operation import State, Verification
from gateway.features.plans.settings import Step
from gateway.features.probes.rules import ProbeAnswer
from gateway.features.undo import store as undo_store
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs.history import OperationHistory, RunHistory


class StepStatus(StrEnum):
    """Where a step stands. One with several operations has the first status in this list that any of them has."""

    UNKNOWN = "unknown"
    PENDING_CANCEL = "pending_cancel"
    EXECUTED = "executed"
    PLANNED = "planned"
    COMPENSATED = "compensated"
    NOT_EXECUTED = "not_executed"


UNSETTLED = (StepStatus.PLANNED, StepStatus.UNKNOWN, StepStatus.PENDING_CANCEL)
CHOICES = {undo_store.ORDERED: "go_back", "resumed": "go_on"}

_BY_STATE = {
    State.HELD: StepStatus.PLANNED,
    State.SUCCEEDED: StepStatus.EXECUTED,
    State.RELEASED: StepStatus.COMPENSATED,
    State.NOT_APPLIED: StepStatus.NOT_EXECUTED,
    State.DENIED: StepStatus.NOT_EXECUTED,
    State.SHADOWED: StepStatus.NOT_EXECUTED,
}
_RANKS = {status: rank for rank, status in enumerate(StepStatus)}


def status_of(write: OperationHistory) -> StepStatus:
    if write.order and write.operation.state is not State.NOT_APPLIED:
        return StepStatus.COMPENSATED if write.order.status is undo_store.UndoStatus.DONE else StepStatus.PENDING_CANCEL
    operation = write.operation
    refuted = (
        operation.state is State.SUCCEEDED
        and operation.checked is Verification.CONTRADICTED
        and write.verified is ProbeAnswer.ABSENT
    )
    if operation.landed_late or (refuted and not operation.accepted_by):
        return StepStatus.UNKNOWN
    return _BY_STATE.get(operation.state, StepStatus.UNKNOWN)


def _is_confirmed_or_accepted(write: OperationHistory) -> bool:
    return write.operation.checked is Verification.CONFIRMED or write.operation.accepted_by is not None


def chose_to_compensate(history: RunHistory) -> bool:
    """Whether the latest choice was to compensate, rather than to go on."""
    return next((CHOICES[event.kind] for event in reversed(history.events) if event.kind in CHOICES), None) == "go_back"


@dataclass(slots=True)
class RunStep:
    """A step of a run, with every operation that tried it. A write that belongs to no step counts as its own step."""

    id: str
    planned: Step | None = None
    writes: list[OperationHistory] = field(default_factory=list)
    abandoned: bool = False

    @property
    def decisive(self) -> OperationHistory | None:
        """The latest of the operations that give the step its status."""
        if len(self.writes) == 1:
            return self.writes[0]
        return min(reversed(self.writes), key=lambda write: _RANKS[status_of(write)], default=None)

    @property
    def status(self) -> StepStatus:
        status = status_of(write) if (write := self.decisive) else StepStatus.PLANNED
        return StepStatus.NOT_EXECUTED if status is StepStatus.PLANNED and self.abandoned else status


@dataclass(frozen=True, slots=True)
class RunSteps:
    steps: list[RunStep]
    unplanned: list[RunStep]
    undos: dict[str, OperationHistory]
    """The latest undo of each operation that has one, by that operation's id."""

    @property
    def all(self) -> list[RunStep]:
        return [*self.steps, *self.unplanned]


def steps_of(history: RunHistory) -> RunSteps:
    plan, abandoned = history.plan, chose_to_compensate(history)
    has_steps = plan is not None and (bool(plan.steps) or plan.strict)
    steps = {step.id: RunStep(step.id, step, abandoned=abandoned) for step in (plan.steps if plan else ())}
    others: list[RunStep] = []
    latest: dict[str | bytes, RunStep] = {}
    undos = {write.operation.undoes: write for write in history.writes if write.operation.undoes}
    for write in (write for write in history.writes if not write.operation.undoes):
        operation, name = write.operation, write.step or write.operation.step
        run_step = steps.get(write.step or "") or latest.get(name or operation.content)
        # Identical calls with no step are tries of one write only while the earlier ones had no effect.
        if run_step is None or not (
            run_step.planned or name or run_step.writes[-1].operation.state is State.NOT_APPLIED
        ):
            others.append(run_step := RunStep(name or operation.id, abandoned=abandoned))
            latest[name or operation.content] = run_step
        run_step.writes.append(write)
    return RunSteps(list(steps.values()), others, undos) if has_steps else RunSteps(others, [], undos)


def owners_of(history: RunHistory, write: OperationHistory | None) -> dict[str, str]:
    return (history.plan.owners_by_role if history.plan else {}) | (write.operation.owners_by_role if write else {})


def writes_after(history: RunHistory, step: str | None) -> list[OperationHistory] | None:
    """The writes sent after `step`, or all writes if there is no step. None if the step has not been sent."""
    writes = [write for write in history.writes if not write.operation.undoes]
    if step is None:
        return writes
    found = next((other for other in steps_of(history).all if other.id == step and other.writes), None)
    ids = [write.operation.id for write in writes]
    return writes[ids.index(found.writes[-1].operation.id) + 1 :] if found else None


def left_uncompensated(history: RunHistory) -> list[OperationHistory]:
    """The writes that a compensation was to undo, and for which nothing has been ordered."""
    ordered = next((event for event in reversed(history.events) if event.kind == undo_store.ORDERED), None)
    writes = writes_after(history, ordered.subject) if ordered and chose_to_compensate(history) else None
    return [write for write in writes or () if status_of(write) is StepStatus.EXECUTED]


def outstanding(history: RunHistory, run_steps: RunSteps) -> list[JsonObject]:
    compensated, items = chose_to_compensate(history), []
    for run_step in run_steps.all:
        for kind, write in _outstanding_in_step(run_step, run_steps, compensated=compensated):
            operation = write and write.operation.id
            items.append(
                {"kind": kind, "step": run_step.id, "operation": operation, "owners": owners_of(history, write)}
            )
    for write in left_uncompensated(history):
        where = {"step": write.step or write.operation.step, "operation": write.operation.id}
        items.append({"kind": "not_compensated", **where, "owners": owners_of(history, write)})
    # A run that was undone is not meant to reach its end state.
    unmet = [] if compensated else [condition for condition in end_conditions(history) if not condition["holds"]]
    return items + [
        {"kind": "end_state", "detail": condition["detail"], "owners": owners_of(history, None)} for condition in unmet
    ]


def _outstanding_in_step(
    run_step: RunStep, run_steps: RunSteps, *, compensated: bool
) -> Iterator[tuple[str, OperationHistory | None]]:
    for write in run_step.writes:
        if kind := _outstanding_in_write(write):
            yield kind, write
        undo, accepted = run_steps.undos.get(write.operation.id), bool(write.order and write.order.closed_by)
        if undo and (kind := _outstanding_in_write(undo, accepted=accepted)):
            yield kind, undo
    for part in _parts(run_step):
        yield from _outstanding_in_part(part, compensated=compensated)


def _parts(run_step: RunStep) -> list[RunStep]:
    """Splits a step by write, so that a success hides no failure. A planned step needs only one success."""
    parts: dict[bytes, RunStep] = {}
    for write in run_step.writes:
        own = run_step.planned is None or write.operation.state is State.HELD
        parts.setdefault(write.operation.identity if own else b"", replace(run_step, writes=[])).writes.append(write)
    return list(parts.values()) or [run_step]


def _outstanding_in_part(run_step: RunStep, *, compensated: bool) -> Iterator[tuple[str, OperationHistory | None]]:
    decisive = run_step.decisive
    excused = compensated or (decisive is not None and decisive.operation.accepted_by is not None)
    if run_step.status is StepStatus.PLANNED:
        yield "awaiting_approval" if decisive else "planned", decisive
    elif run_step.status is StepStatus.NOT_EXECUTED and not excused:
        yield "not_executed", decisive
    # With no plan, a write that the agent itself cancelled may have been meant to be cancelled.
    elif (
        run_step.status is StepStatus.COMPENSATED
        and not excused
        and (run_step.planned or (decisive and decisive.order))
    ):
        yield "undone", decisive


def _outstanding_in_write(write: OperationHistory, *, accepted: bool = False) -> str | None:
    """`accepted`: the write is an undo, and an operator has accepted how the compensation came out."""
    operation, status = write.operation, status_of(write)
    if (
        operation.checked is Verification.CONTRADICTED
        and not operation.accepted_by
        and operation.state is not State.RELEASED
    ):
        return "contradicted"
    if status in (StepStatus.UNKNOWN, StepStatus.PENDING_CANCEL):
        return status
    if status is not StepStatus.EXECUTED or accepted:
        return None
    return None if _is_confirmed_or_accepted(write) else "unconfirmed"


def end_conditions(history: RunHistory) -> list[JsonObject]:
    """The plan's end conditions with their readings. A reading older than the run's latest change does not count."""
    conditions = history.plan.end if history.plan else ()
    changed = max((write.operation.changed_at for write in history.writes), default=0)
    if history.end is not None and all(reading["read_at"] >= changed for reading in history.end):
        return [{name: value for name, value in reading.items() if name != "read_at"} for reading in history.end]
    unread = {"holds": None, "detail": "it has not been checked since the run last changed", "checked_at": None}
    return [{"tool": condition.tool, "require": condition.require} | unread for condition in conditions]


def outcome_of(history: RunHistory, items: list[JsonObject]) -> str:
    return "incomplete" if items else "compensated" if chose_to_compensate(history) else "complete"

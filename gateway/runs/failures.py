"""Finds what went wrong in a run, proposes a class for each failure, and keeps operators' corrections."""

from collections.abc import Iterator, Mapping
from enum import StrEnum

from sqlalchemy import bindparam, delete, select

from gateway.core.operation import State, Verification
from gateway.core.outcome import REFUSED_BY_SDK
from gateway.core.refusals import CONFLICTS, Cause
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.reviews import failure_classes as classes
from gateway.ledger import runs
from gateway.ledger.runs import CallRecord, Run
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import steps
from gateway.runs.history import OperationHistory, RunHistory
from gateway.runs.steps import StepStatus

_OF_RUN = classes.c.run == bindparam("run")
_ALL = Statement(select(classes.c.failure, classes.c.name, classes.c.actor).where(_OF_RUN))
_DROP = Statement(delete(classes).where(_OF_RUN, classes.c.failure == bindparam("failure")))
_ADD = inserting(classes)


def corrections_of(tx: Transaction, run: Run) -> dict[str, tuple[str, str]]:
    """The class and the operator, by failure."""
    return {failure: (name, actor) for failure, name, actor in tx.rows(_ALL, run=run.id)}


def correct(tx: Transaction, run: Run, failure: str, name: str, actor: str, note: str | None) -> None:
    tx.lock([run.lock])
    tx.run(_DROP, run=run.id, failure=failure)
    tx.run(_ADD, run=run.id, failure=failure, name=name, actor=actor)
    runs.add_event(tx, run.id, "classified", actor=actor, subject=f"{failure}: {name}", note=note)


class Class(StrEnum):
    OBSERVATION = "observation"
    PLANNING = "planning"
    RULE_LOOKUP = "rule_lookup"
    ARGUMENT_GENERATION = "argument_generation"
    TOOL = "tool"
    VERIFICATION = "verification"


CANNOT_TELL = "cannot_tell"

_OF_REFUSAL = {
    Cause.DENIED: Class.RULE_LOOKUP,
    Cause.NO_KEY: Class.RULE_LOOKUP,
    Cause.PRECONDITION: Class.OBSERVATION,
    Cause.OFF_PLAN: Class.PLANNING,
    Cause.OUT_OF_TURN: Class.PLANNING,
    Cause.FENCED: Class.PLANNING,
    Cause.LOOP: Class.PLANNING,
    Cause.LOOP_OF_READS: Class.PLANNING,
    Cause.NO_KEY_PART: Class.ARGUMENT_GENERATION,
    Cause.NO_AMOUNT: Class.ARGUMENT_GENERATION,
    **dict.fromkeys(CONFLICTS, Class.ARGUMENT_GENERATION),
    Cause.TOOL_CHANGED: Class.TOOL,
    Cause.BUDGET: None,
}
_BY_NAME = {cause.name.lower(): proposed for cause, proposed in _OF_REFUSAL.items()}

_Failure = tuple[str, str | None, str | None, str, Class | None]
"""A failure's id, step, tool, evidence and proposed class."""


def find_failures(
    history: RunHistory, calls: list[tuple[int, CallRecord]], corrected: Mapping[str, tuple[str, str]]
) -> list[JsonObject]:
    """Lists the failures. `corrected` has the class and the operator for each one that has been corrected."""
    rows = []
    for name, step, tool, evidence, proposed in (*_of_steps(history), *_of_calls(calls)):
        final, by = corrected.get(name, (proposed or CANNOT_TELL, None))
        facts = {"id": name, "step": step, "tool": tool, "evidence": evidence}
        rows.append(facts | {"class": final, "proposed": proposed or CANNOT_TELL, "corrected_by": by})
    return rows


def _of_steps(history: RunHistory) -> Iterator[_Failure]:
    run_steps = steps.steps_of(history)
    for run_step in run_steps.all:
        for write in run_step.writes:
            if found := _of_write(write):
                yield write.operation.id, run_step.id, write.operation.tool, *found
        if run_step.planned and not run_step.writes:
            yield (
                f"step-{run_step.id}",
                run_step.id,
                run_step.planned.tool,
                "this planned step was never sent",
                Class.PLANNING,
            )
    for run_step in run_steps.unplanned:
        if run_step.status is not StepStatus.NOT_EXECUTED:
            tool = run_step.writes[0].operation.tool
            yield f"unplanned-{run_step.id}", run_step.id, tool, "no step asked for it", Class.PLANNING
    for number, condition in enumerate(() if steps.chose_to_compensate(history) else steps.end_conditions(history), 1):
        if condition["holds"] is False:
            yield f"end-{number}", None, condition["tool"], condition["detail"], None


def _of_write(write: OperationHistory) -> tuple[str, Class | None] | None:
    operation, events = write.operation, {event.kind: event for event in write.events}
    if operation.checked is Verification.CONTRADICTED:
        evidence = (events["contradicted"].note or "") if "contradicted" in events else "it was contradicted"
        return evidence, Class.VERIFICATION
    if operation.state is State.DENIED:
        return "an approver denied it", None
    if operation.state is State.UNKNOWN or "unknown" in events:
        return "its reply was lost", Class.TOOL
    if operation.state is State.ERRORED or "errored" in events:
        return "the tool answered with an error, which may be its own fault or that of its arguments", None
    if operation.state is not State.NOT_APPLIED:
        return None
    if operation.detail == REFUSED_BY_SDK:
        return REFUSED_BY_SDK, Class.ARGUMENT_GENERATION
    unsure = write.approvals or "no_effect" in (operation.detail or "")
    return operation.detail or "it had no effect", None if unsure else Class.TOOL


def _of_calls(calls: list[tuple[int, CallRecord]]) -> Iterator[_Failure]:
    for number, entry in calls:
        if entry.cause in _BY_NAME:
            evidence = f"it was refused with {entry.reason}"
            yield f"call-{number}", entry.step, entry.seen.tool, evidence, _BY_NAME[entry.cause]
        elif entry.failed and entry.decision == "forwarded":
            yield f"call-{number}", None, entry.seen.tool, "a read answered with an error", None

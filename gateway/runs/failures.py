"""The classes that operators have given to a run's failures."""

from collections.abc import Iterator, Mapping
from enum import StrEnum

from sqlalchemy import bindparam, delete, select

from gateway.core.operation import State, Verification
from gateway.core.outcome import REFUSED_BY_SDK
from gateway.core.refusals import CONFLICTS, Cause
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.reviews import failure_classes as classes
from gateway.ledger import runs
from gateway.ledger.call_log import CallRecord
from gateway.ledger.runs import Run
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import outstanding, steps
from gateway.runs.account import Account, Member
from gateway.runs.steps import Status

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
    Cause.NO_KEY_PART: Class.ARGUMENT_GENERATION,
    Cause.NO_AMOUNT: Class.ARGUMENT_GENERATION,
    **dict.fromkeys(CONFLICTS, Class.ARGUMENT_GENERATION),
    Cause.TOOL_CHANGED: Class.TOOL,
    Cause.BUDGET: None,
}
_BY_NAME = {cause.name.lower(): proposed for cause, proposed in _OF_REFUSAL.items()}

_Found = tuple[str, str | None, str | None, str, Class | None]
"""Its id, step and tool, the evidence, and the class."""


def failures(
    account: Account, calls: list[tuple[int, CallRecord]], corrected: Mapping[str, tuple[str, str]]
) -> list[JsonObject]:
    """`corrected` has the class and the operator for each failure that one has classed."""
    rows = []
    for name, step, tool, evidence, proposed in (*_of_steps(account), *_of_calls(calls)):
        final, by = corrected.get(name, (proposed or CANNOT_TELL, None))
        facts = {"id": name, "step": step, "tool": tool, "evidence": evidence}
        rows.append(facts | {"class": final, "proposed": proposed or CANNOT_TELL, "corrected_by": by})
    return rows


def _of_steps(account: Account) -> Iterator[_Found]:
    lines = steps.lines_of(account)
    for line in lines.all:
        for member in line.members:
            if found := _of_write(member):
                yield member.operation.id, line.id, member.operation.tool, *found
        if line.planned and not line.members:
            yield f"step-{line.id}", line.id, line.planned.tool, "this planned step was never sent", Class.PLANNING
    for line in lines.unplanned:
        if line.status is not Status.NOT_EXECUTED:
            yield (
                f"unplanned-{line.id}",
                line.id,
                line.members[0].operation.tool,
                "no step asked for it",
                Class.PLANNING,
            )
    for number, it in enumerate(() if steps.went_back(account) else outstanding.end_of(account), 1):
        if it["holds"] is False:
            yield f"end-{number}", None, it["tool"], it["detail"], None


def _of_write(member: Member) -> tuple[str, Class | None] | None:
    operation, events = member.operation, {event.kind: event for event in member.events}
    if operation.checked is Verification.CONTRADICTED:
        return events[
            "contradicted"
        ].note or "" if "contradicted" in events else "it was contradicted", Class.VERIFICATION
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
    unsure = member.approvals or "no_effect" in (operation.detail or "")
    return operation.detail or "it had no effect", None if unsure else Class.TOOL


def _of_calls(calls: list[tuple[int, CallRecord]]) -> Iterator[_Found]:
    for number, entry in calls:
        if entry.cause in _BY_NAME:
            yield (
                f"call-{number}",
                entry.step,
                entry.seen.tool,
                f"it was refused with {entry.reason}",
                _BY_NAME[entry.cause],
            )
        elif entry.failed and entry.decision == "forwarded":
            yield f"call-{number}", None, entry.seen.tool, "a read answered with an error", None

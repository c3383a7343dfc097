"""What a page says after an action. Each notice is made from the state that the action left, as read afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gateway.core.operation import Operation, State
from gateway.db.sql import Transaction
from gateway.features.approvals.store import ApprovalStatus
from gateway.features.probes.finding_store import LatestFinding
from gateway.features.undo import store as undo_store
from gateway.ledger import operations
from gateway.ledger.runs import BY_OPERATOR, Run, Stop
from gateway.operator.actions import OperationFacts, RunFacts
from gateway.operator.console import explanations, wording
from gateway.operator.console.formats import sentence
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs.status import Obstacle
from gateway.text import counted

_MAY_STAND = (State.SUCCEEDED, State.ERRORED, State.UNKNOWN, State.SENT, State.AWAITING_INPUT)


@dataclass(frozen=True, slots=True)
class PageNotice:
    text: str
    tone: Literal["good", "warn"] = "good"


def _unless_held_up(text: str, obstacles: Sequence[Obstacle]) -> PageNotice:
    if obstacles:
        return PageNotice(f"{text} Its run is still held up: {obstacles[0].text}", "warn")
    return PageNotice(text)


def after_check(operation: Operation, finding: LatestFinding) -> PageNotice:
    if finding.failure:
        return PageNotice(explanations.failed_probe(finding.failure), "warn")
    if finding.answer is None:
        return PageNotice("No probe has had anything to say about it.", "warn")
    state = operation.state.replace("_", " ")
    return PageNotice(
        f"{explanations.finding_in_words(finding)} It is on record as {state}.",
        "good" if finding.is_as_intended else "warn",
    )


def after_decision(facts: OperationFacts, obstacles: Sequence[Obstacle]) -> PageNotice:
    operation = facts.operation
    if operation.state is State.SUCCEEDED:
        return _unless_held_up("It is on record as having happened.", obstacles)
    return _unless_held_up(wording.STATES[operation.state], obstacles)


def after_approval(held: Operation, status: ApprovalStatus, fate: str, obstacles: Sequence[Obstacle]) -> PageNotice:
    if status is ApprovalStatus.DENIED:
        return PageNotice("Denied. The call will not be sent.")
    if status in (ApprovalStatus.APPROVED, ApprovalStatus.USED):
        is_fine = held.state in (State.SENT, State.SUCCEEDED) or (held.state is State.HELD and not obstacles)
        return PageNotice(f"Approved. {fate}", "good" if is_fine else "warn")
    return PageNotice(f"The request is {status}.", "warn")


def after_stop(facts: RunFacts) -> PageNotice:
    if BY_OPERATOR in facts.causes:
        return PageNotice("The run is stopped, and its calls are refused.")
    return PageNotice("The run is not stopped: it has been resumed since.", "warn")


def after_resume(view: JsonObject, obstacles: Sequence[Obstacle], *, with_limits: bool) -> PageNotice:
    limits = ", ".join(f"{name} {limit}" for name, limit in view["budgets"].items())
    first = (f"Its limits are now {limits}. " if limits else "It now has no limits. ") if with_limits else ""
    if obstacles:
        return PageNotice(f"{first}The run is still held up: {obstacles[0].text}", "warn")
    return PageNotice(f"{first}The run {'has ended' if view['status'] == 'ended' else 'can go on'}.")


def after_settling(sheet: JsonObject | None) -> PageNotice:
    if sheet is None:
        return PageNotice("The run is too long for this page. Download its sheet to see what the probes found.", "warn")
    lines = (*sheet["steps"], *sheet["unplanned"])
    failed = sum(bool(line["seen"]) and line["seen"]["answer"] == "cannot_tell" for line in lines)
    failed += sum(end["holds"] is None for end in sheet["end"])
    text = f"The run is {sheet['outcome']}." + (f" {counted(failed, 'probe')} could not tell." if failed else "")
    return PageNotice(text, "warn" if failed or sheet["outstanding"] else "good")


def after_compensation(tx: Transaction, run: Run) -> PageNotice:
    orders = {order.operation: order.status for order in undo_store.of_run(tx, run.id)}
    done = sum(status is undo_store.UndoStatus.DONE for status in orders.values())
    left = len(orders) - done
    others = (write for write, _ in operations.of_run(tx, run.id) if not write.undoes and write.id not in orders)
    standing = sum(write.state in _MAY_STAND for write in others)
    if not (left or standing):
        return PageNotice("Every write has been compensated." if done else "There was nothing to undo.")
    parts = [f"{counted(done, 'write')} compensated" if done else f"nothing has been compensated{' yet' * bool(left)}"]
    parts += [f"{left:,} not finished"] if left else []
    parts += [f"{standing:,} left standing"] if standing else []
    return PageNotice(f"{sentence(', '.join(parts))} The sheet says which.", "warn" if left or not done else "good")


def after_group_switch(group: str, stop: Stop | None, *, has_runs: bool, held_up: int) -> PageNotice:
    """`held_up` counts the listed runs that something refuses."""
    if stop and not has_runs:
        return PageNotice(
            f"No run is in a group named {group}, so none has been stopped. Any that joins it will be.", "warn"
        )
    if stop:
        return PageNotice("The group is stopped, and its runs' calls are refused.")
    if held_up:
        return PageNotice(
            f"The group is not stopped, but something else holds up {held_up:,} of the runs below.", "warn"
        )
    return PageNotice("The group is not stopped.")


def after_write_switch(stops: Sequence[Stop], *, stopping: bool) -> PageNotice:
    if not stops:
        return PageNotice("No writes are stopped.", "warn" if stopping else "good")
    names = [stop.upstream for stop in stops if stop.upstream]
    what = f"Writes to {', '.join(names)}" if len(names) == len(stops) else "All writes"
    return PageNotice(f"{what} are stopped.") if stopping else PageNotice(f"{what} are still stopped.", "warn")

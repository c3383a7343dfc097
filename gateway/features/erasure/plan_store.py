"""Takes values out of plans: one subject's for an erasure, and all of them once the plan is past its retention.

A value is replaced and never left out, since a step that names no arguments would admit any.
"""

from collections.abc import Callable
from enum import StrEnum

from sqlalchemy import bindparam, exists, func, or_, select, text, update

from gateway.core.identity import Intent
from gateway.core.operation import State
from gateway.db.sql import Row, Statement, Transaction
from gateway.db.tables.operations import memberships
from gateway.db.tables.operations import operations as operations_table
from gateway.db.tables.runs import plans
from gateway.db.tables.runs import runs as runs_table
from gateway.features.erasure import operation_store
from gateway.features.erasure.rules import ERASED
from gateway.features.erasure.search_store import Pages, SubjectSearch
from gateway.features.plans import store as plan_store
from gateway.features.plans.settings import REMOVED_CONDITION, Condition, Plan, Step
from gateway.ledger import operations, runs
from gateway.ledger.runs import Run
from gateway.times import DAY

PRUNED = "[pruned]"

PAGES = Pages(select(plans.c.by_operator), [plans.c.run], 100)


def _without_values(plan: Plan, mark: str, goes: Callable[[Step | Condition], bool]) -> Plan:
    """The goal always goes. An argument's name can be a value too, so one marker stands for all of a step's."""
    steps = (it.model_copy(update={"args": {mark: mark}}) if it.args and goes(it) else it for it in plan.steps)
    removed = {"args": {}, "require": REMOVED_CONDITION}
    start, end = (
        tuple(it.model_copy(update=removed) if goes(it) else it for it in part) for part in (plan.start, plan.end)
    )
    return plan.model_copy(update={"goal": plan.goal and mark, "steps": tuple(steps), "start": start, "end": end})


def _changed(plan: Plan, mark: str, goes: Callable[[Step | Condition], bool]) -> Plan | None:
    # A copy keeps the original's cached indexes, so the plan is read afresh.
    new = Plan.model_validate(_without_values(plan, mark, goes).as_json)
    return None if new.as_json == plan.as_json else new


def _is_about(search: SubjectSearch, run: Run, part: Step | Condition) -> bool | None:
    serving = [it for it in search.config.upstreams.values() if part.upstream in (None, it.name)]
    verdicts = {
        search.is_about_subject(upstream, Intent(run.principal, upstream.name, part.tool, part.args, run.given_name))
        for upstream in serving
    }
    if True in verdicts or search.subject.is_surely_named_in(part.model_dump(include={"args", "require"})):
        return True
    return False if False in verdicts else None


def look(search: SubjectSearch, tx: Transaction, row: Row) -> Run | None:
    """The plan's run, if it has to do with the subject, even if it has made no call yet."""
    run = runs.get(tx, row[-1])
    if run.id not in search.runs and (plan := plan_store.of_run(tx, run)):
        parts: tuple[Step | Condition, ...] = (*plan.steps, *plan.start, *plan.end)
        if search.subject.is_surely_named_in(plan.goal) or any(_is_about(search, run, part) for part in parts):
            search.runs.add(run.id)
    return run if run.id in search.runs else None


def erase(search: SubjectSearch, tx: Transaction, found: Run) -> bool:
    """Steps about others keep their values, so that a run with several subjects can go on."""
    run = runs.reread(tx, found)
    members = operations.of_run(tx, run.id)
    own_steps = {step for operation, step in members if operation.id in search.operations}

    def goes(part: Step | Condition) -> bool:
        about = _is_about(search, run, part)
        if isinstance(part, Condition):
            # It usually names an order or a booking, and so does not say whose that is.
            return about is not False
        return part.id in own_steps or bool(about)

    plan = plan_store.of_run(tx, run)
    if plan is None or (new := _changed(plan, ERASED, goes)) is None or not plan_store.rewrite(tx, run, new):
        return False
    for operation, _ in members if plan.goal else ():
        operation_store.take_out_of_evidence(tx, search.subject, operation, goal=True)
    return True


class Pruned(StrEnum):
    DONE_STEPS = "done_steps"
    ALL = "all"


_AT_ONCE = 20
_LAST_USED = (runs_table.c.seen_at, func.coalesce(plans.c.declared_at, 0))
_LONG_IDLE = [moment <= bindparam("long_before") for moment in _LAST_USED]
_HAS_UNPRUNED = exists().where(
    memberships.c.run == plans.c.run, memberships.c.operation == operations_table.c.id, ~operations_table.c.pruned
)
_DUE = Statement(
    select(*runs.COLUMNS, _LONG_IDLE[0] & _LONG_IDLE[1])
    .select_from(plans.join(runs_table))
    .where(text("(pruned IS NULL OR pruned <> 'all')"), *(moment <= bindparam("before") for moment in _LAST_USED))
    .where(or_(plans.c.pruned.is_(None), _LONG_IDLE[0] & _LONG_IDLE[1]), ~_HAS_UNPRUNED)
    .limit(_AT_ONCE)
)
_SET_PRUNED = Statement(update(plans).where(plans.c.run == bindparam("id")).values(pruned=bindparam("pruned")))


def prune(tx: Transaction, retention: int) -> bool:
    """Prunes some plans of idle runs whose operations have all been pruned. True if more may be due."""
    rows = tx.rows(_DUE, before=tx.now - retention, long_before=tx.now - max(retention, DAY))
    due = [(runs.from_row(row), bool(row[-1])) for row in rows]
    tx.lock(run.lock for run, _ in due)
    for run, long_idle in due:
        if runs.get(tx, run.id) == run:
            _prune_one(tx, run, long_idle=long_idle)
    return len(due) == _AT_ONCE


def _prune_one(tx: Transaction, run: Run, *, long_idle: bool) -> None:
    """A short retention must not break a run that only pauses, so what it has yet to do is kept for a day."""
    plan = plan_store.of_run(tx, run) or Plan()
    done = {step for step, state in operations.step_states(tx, run.id) if state in (State.SUCCEEDED, State.SHADOWED)}
    whole = long_idle or (operations.any_in_run(tx, run.id) and done >= plan.by_id.keys())
    if new := _changed(plan, PRUNED, lambda part: whole or (isinstance(part, Step) and part.id in done)):
        plan_store.rewrite(tx, run, new)
    tx.run(_SET_PRUNED, id=run.id, pruned=Pruned.ALL if whole else Pruned.DONE_STEPS)

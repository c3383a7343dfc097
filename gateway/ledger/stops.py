"""Stops and resumes a run, a group of runs, all writes to one upstream, or all writes."""

from sqlalchemy import bindparam, delete, select

from gateway.config.config import Topic
from gateway.db.database import HOW_TO_ACCEPT
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.runs import stops as stops_table
from gateway.ledger import outbox, runs
from gateway.ledger.runs import (
    ALL_WRITES,
    BY_OPERATOR,
    FAILOVER,
    GROUP_SCOPE,
    LEDGER_IN_DOUBT,
    Run,
    Stop,
    stop_on,
    stops_of,
)

_GATEWAY = "onceward"
# LIKE alone would read the stop of every run. The bounds are letters, which every collation sorts alike.
_NEAR_SWITCHES = stops_table.c.scope.between(ALL_WRITES[0], chr(ord(ALL_WRITES[0]) + 1))
_SWITCHES = Statement(
    select(stops_table).where(_NEAR_SWITCHES, stops_table.c.scope.like(f"{ALL_WRITES}%")).order_by(stops_table.c.scope)
)
_ADD = inserting(stops_table)
_LIFT = Statement(
    delete(stops_table).where(stops_table.c.scope == bindparam("scope"), stops_table.c.cause == bindparam("cause"))
)


def of_group(tx: Transaction, group: str) -> Stop | None:
    return stop_on(tx, GROUP_SCOPE + group)


def switches(tx: Transaction) -> list[Stop]:
    return [Stop(*row) for row in tx.rows(_SWITCHES)]


def _put(tx: Transaction, scope: str, cause: str, actor: str | None, note: str | None) -> bool:
    """Returns False if the stop was there already, and was only updated."""
    was_there = tx.run(_LIFT, scope=scope, cause=cause) > 0
    tx.run(_ADD, scope=scope, cause=cause, at=tx.now, actor=actor, note=note)
    return not was_there


def stop_run(tx: Transaction, run: Run, actor: str, note: str | None) -> None:
    tx.lock([run.lock])
    runs.add_event(tx, run.id, "stopped", actor=actor, note=note)
    if _put(tx, run.id, BY_OPERATOR, actor, note):
        outbox.about_run(tx, Topic.RUN_STOPPED, run, cause=BY_OPERATOR, by=actor, note=note)


def resume_run(tx: Transaction, run: Run, actor: str, note: str | None) -> None:
    tx.lock([run.lock])
    runs.add_event(tx, run.id, "resumed", actor=actor, note=note)
    for stop in stops_of(tx, run):
        lift(tx, run.id, stop.cause)


def halt(tx: Transaction, run_id: str, cause: str, actor: str | None, note: str | None) -> None:
    """Stops a run's writes, but not its reads."""
    tx.lock([f"stop/{run_id}/{cause}".encode()])
    _put(tx, run_id, cause, actor, note)


def lift(tx: Transaction, scope: str, cause: str) -> None:
    tx.run(_LIFT, scope=scope, cause=cause)


def switch_group(tx: Transaction, group: str, actor: str, note: str | None, *, stopped: bool) -> None:
    """Stops or resumes a group of runs, including runs that join the group later."""
    scope = GROUP_SCOPE + group
    tx.lock([scope.encode()])
    runs.add_event(tx, None, "group_stopped" if stopped else "group_resumed", actor=actor, subject=group, note=note)
    if not stopped:
        tx.run(_LIFT, scope=scope, cause=BY_OPERATOR)
    elif _put(tx, scope, BY_OPERATOR, actor, note):
        outbox.add(tx, Topic.RUN_STOPPED, group=group, cause=BY_OPERATOR, by=actor, note=note)


def switch(tx: Transaction, upstream: str | None, actor: str, note: str | None, *, stopped: bool) -> None:
    """Stops or resumes writes to one upstream, or to all if `upstream` is None."""
    scope = ALL_WRITES + (upstream or "")
    tx.lock([scope.encode()])
    kind = "writes_stopped" if stopped else "writes_resumed"
    runs.add_event(tx, None, kind, actor=actor, subject=upstream, note=note)
    if not stopped:
        tx.run(_LIFT, scope=scope, cause=BY_OPERATOR)
    elif _put(tx, scope, BY_OPERATOR, actor, note):
        outbox.add(tx, Topic.WRITES_STOPPED, upstream=upstream, by=actor, note=note)


def _on_all_writes(tx: Transaction, cause: str) -> Stop | None:
    return next((stop for stop in switches(tx) if (stop.scope, stop.cause) == (ALL_WRITES, cause)), None)


def ledger_doubt(tx: Transaction) -> Stop | None:
    return _on_all_writes(tx, LEDGER_IN_DOUBT)


def doubt_ledger(tx: Transaction, seen: str) -> None:
    """Stops all writes, because the ledger may have forgotten some."""
    if _put(tx, ALL_WRITES, LEDGER_IN_DOUBT, _GATEWAY, note := f"{seen} {HOW_TO_ACCEPT}"):
        runs.add_event(tx, None, "writes_stopped", actor=_GATEWAY, note=seen)
        outbox.add(tx, Topic.WRITES_STOPPED, upstream=None, by=_GATEWAY, note=note)


def trust_ledger(tx: Transaction, actor: str, note: str | None) -> None:
    runs.add_event(tx, None, "writes_resumed", actor=actor, note=f"Accepted the ledger. {note or ''}".strip())
    lift(tx, ALL_WRITES, LEDGER_IN_DOUBT)


def await_replicas(tx: Transaction) -> Stop:
    note = "PostgreSQL has failed over. Writes go on once every gateway has found its commits on the new primary."
    if (stop := _on_all_writes(tx, FAILOVER)) is None:
        _put(tx, ALL_WRITES, FAILOVER, _GATEWAY, note)
    return stop or Stop(ALL_WRITES, FAILOVER, tx.now, _GATEWAY, note)

"""What stops a run, a group of runs, all writes to one upstream, or all writes."""

from dataclasses import dataclass
from itertools import starmap

from sqlalchemy import bindparam, delete, select, union_all

from gateway.config.config import Topic
from gateway.core.refusals import Cause, Refusal
from gateway.db.database import HOW_TO_ACCEPT
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.runs import stops
from gateway.ledger import outbox, runs
from gateway.ledger.runs import Run

BY_OPERATOR = "operator"
COMPENSATION = "compensation"
CONTRADICTION = "contradiction/"
LEDGER_IN_DOUBT = "ledger_in_doubt"
FAILOVER = "failover"

ALL_WRITES = "writes/"
"""The scope of a stop on all writes. Followed by an upstream's name, the scope of a stop on writes to that upstream."""
_GATEWAY = "onceward"
_GROUP = "group/"
_SCOPES = ("run", "group", "upstream", "all")
# For IN, SQLite would build a table at each call.
_IN_SCOPES = Statement(union_all(*(select(stops).where(stops.c.scope == bindparam(name)) for name in _SCOPES)))
_SWITCHES = Statement(select(stops).where(stops.c.scope.like(f"{ALL_WRITES}%")).order_by(stops.c.scope))
_ADD = inserting(stops)
_LIFT = Statement(delete(stops).where(stops.c.scope == bindparam("scope"), stops.c.cause == bindparam("cause")))


@dataclass(frozen=True, slots=True)
class Stop:
    scope: str
    """A run's id, a group, or a switch."""
    cause: str
    at: int
    actor: str | None
    note: str | None

    @property
    def upstream(self) -> str | None:
        return self.scope.removeprefix(ALL_WRITES) or None if self.scope.startswith(ALL_WRITES) else None

    @property
    def refusal(self) -> Refusal:
        note = f" Their note: {self.note}" if self.note else ""
        if self.cause == COMPENSATION:
            return Refusal(Cause.RUN_UNDONE, detail=note)
        if self.cause == LEDGER_IN_DOUBT:
            return Refusal(Cause.LEDGER_IN_DOUBT, detail=self.note or "")
        if self.cause == FAILOVER:
            return Refusal(Cause.LEDGER_UNAVAILABLE)
        if self.cause != BY_OPERATOR:
            return Refusal(Cause.CONTRADICTED, detail=self.note or "")
        what = {ALL_WRITES: "all writes"}.get(
            self.scope, "this run's group" if self.scope.startswith(_GROUP) else "this run"
        )
        what = f"all writes to {self.upstream}" if self.upstream else what
        return Refusal(Cause.STOPPED, detail=f"An operator has stopped {what}.{note}")

    @property
    def in_words(self) -> str:
        detail = self.refusal.detail
        return f"An operator has ordered its compensation.{detail}" if self.cause == COMPENSATION else detail


def _applying_to(tx: Transaction, run: Run | None, upstream: str | None) -> list[Stop]:
    scopes = (
        run and run.id,
        run and run.group and _GROUP + run.group,
        upstream and ALL_WRITES + upstream,
        upstream and ALL_WRITES,
    )
    return sorted(starmap(Stop, tx.rows(_IN_SCOPES, **dict(zip(_SCOPES, scopes, strict=True)))), key=_precedence)


def _precedence(stop: Stop) -> tuple[bool, bool, bool, str, str]:
    """An operator's stops come first, since they hold in every mode."""
    return stop.cause != BY_OPERATOR, stop.cause != COMPENSATION, stop.cause == FAILOVER, stop.scope, stop.cause


def of_run(tx: Transaction, run: Run) -> list[Stop]:
    return _applying_to(tx, run, None)


def on(tx: Transaction, scope: str) -> Stop | None:
    row = tx.row(_IN_SCOPES, **dict.fromkeys(_SCOPES) | {"run": scope})
    return Stop(*row) if row else None


def of_group(tx: Transaction, group: str) -> Stop | None:
    return on(tx, _GROUP + group)


def blocking_read(tx: Transaction, run: Run) -> Stop | None:
    return next((stop for stop in of_run(tx, run) if stop.cause == BY_OPERATOR), None)


def blocking_write(tx: Transaction, run: Run | None, upstream: str) -> Stop | None:
    """Returns the stop that refuses this write. With no run, only stops on an upstream or on all writes count."""
    return next(iter(_applying_to(tx, run, upstream)), None)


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
    for stop in of_run(tx, run):
        lift(tx, run.id, stop.cause)


def halt(tx: Transaction, run_id: str, cause: str, actor: str | None, note: str | None) -> None:
    """Stops a run's writes, but not its reads."""
    tx.lock([f"stop/{run_id}/{cause}".encode()])
    _put(tx, run_id, cause, actor, note)


def lift(tx: Transaction, scope: str, cause: str) -> None:
    tx.run(_LIFT, scope=scope, cause=cause)


def switch_group(tx: Transaction, group: str, actor: str, note: str | None, *, stopped: bool) -> None:
    """Stops or resumes a group of runs, including runs that join the group later."""
    scope = _GROUP + group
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

"""Prunes operations that are past their retention down to tombstones, and deletes other expired rows."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from sqlalchemy import bindparam, delete, exists, func, or_, select, text, update

from gateway.config.config import Config
from gateway.config.rules import Effect
from gateway.core.decide import MISSED_ANSWER_WAITS
from gateway.core.operation import Operation, State, Verification
from gateway.db.database import LedgerUnavailable
from gateway.db.ledger import Ledger
from gateway.db.sql import Statement, Transaction, dropping
from gateway.db.tables.gateways import notices, read_tasks
from gateway.db.tables.operations import events, identities, payloads
from gateway.db.tables.operations import operations as operations_table
from gateway.db.tables.reviews import undos
from gateway.db.tables.runs import charges, meters, run_marks, runs
from gateway.features.approvals import store as approval_store
from gateway.features.costs import span_store
from gateway.features.erasure import plan_store
from gateway.ledger import call_log, inbox, operations, registration
from gateway.telemetry import logs
from gateway.times import DAY, MINUTE, SECOND

MOST_ROWS = 1000
MOST_RUNS = 100

# A webhook event this old is for an endpoint that no gateway has any more.
_NOTICES_KEPT = 7 * DAY


_TASKS = dropping(read_tasks, read_tasks.c.at <= bindparam("before"))
_METERS = dropping(meters, meters.c.expires_at <= bindparam("before"))
_NOTICES = dropping(notices, notices.c.due_at <= bindparam("before"))
_MARKS = dropping(run_marks, run_marks.c.run == bindparam("run"))
_NEXT_MARKED = Statement(
    select(runs.c.id, runs.c.started_at, runs.c.seen_at).where(
        runs.c.id == select(func.min(run_marks.c.run)).where(run_marks.c.run > bindparam("after")).scalar_subquery()
    )
)


def sweep(tx: Transaction, retention: int, after: str) -> str | None:
    """Deletes a batch of expired rows. Gives the `after` for the next batch, or None when done. Start with ''."""
    stale = tx.now - max(retention, MISSED_ANSWER_WAITS)
    due = {_TASKS: stale, _METERS: tx.now, _NOTICES: tx.now - _NOTICES_KEPT}
    dropped = [tx.run(statement, before=before, most=MOST_ROWS) for statement, before in due.items()]
    others = call_log.prune(tx, retention) + span_store.forget_expired(tx)
    after, more = _forget_marks(tx, stale, after)
    return after if more or others or MOST_ROWS in dropped else None


def _forget_marks(tx: Transaction, before: int, after: str) -> tuple[str, bool]:
    """Deletes the marks of runs idle since `before`. If such a run wakes, it may count a turn or be warned again.

    Ids sort by age, so the walk passes only old runs that are still at work, and ends at the first young one.
    """
    room = MOST_ROWS
    for _ in range(MOST_RUNS):
        row = tx.row(_NEXT_MARKED, after=after)
        if row is None or row[1] > before:
            return after, False
        if row[2] <= before and not (room := room - tx.run(_MARKS, run=row[0], most=room)):
            break
        after = row[0]
    return after, True


AT_ONCE = 100

# Another process on the same SQLite file gets its turn only while this one holds no lock.
_PAUSE_SECONDS = 0.01
_ENDED = (State.SUCCEEDED, State.ERRORED, State.NOT_APPLIED, State.RELEASED, State.DENIED, State.SHADOWED)
# Events of people's decisions and of contradictions are kept for the record.
_KEPT = (
    "resolved",
    "released",
    "late_answer",
    "approved",
    "denied",
    "accepted",
    "contradicted",
    "duplicated",
    "undo_ordered",
    "stood_for_undo",
    "repeat_confirmed",
    "erased",
)
_DUE = Statement(
    select(*operations.COLUMNS)
    .where(
        text("NOT pruned"),
        operations_table.c.created_at <= bindparam("before"),
        operations_table.c.changed_at <= bindparam("before"),
        # Appending "" keeps the planner off the index on state, which lists every tombstone too.
        or_(*(operations_table.c.state + "" == state.value for state in _ENDED)),
        or_(
            operations_table.c.open_content.is_(None),
            operations_table.c.changed_at <= bindparam("missed_before"),
        ),
        # An operation that a probe or a person has yet to look at is not pruned.
        operations_table.c.due_at.is_(None),
        or_(
            operations_table.c.checked != Verification.CONTRADICTED.value,
            operations_table.c.accepted_by.is_not(None),
        ),
        ~exists().where(undos.c.operation == operations_table.c.id, undos.c.status != "done"),
    )
    .order_by(operations_table.c.created_at)
    .limit(AT_ONCE)
)
_AS_SEEN = (
    operations_table.c.id == bindparam("id"),
    operations_table.c.revision == bindparam("seen"),
    text("NOT pruned"),
)
_UNCHANGED = Statement(select(operations_table.c.id).where(*_AS_SEEN))
_TO_TOMBSTONE = Statement(
    update(operations_table)
    .where(*_AS_SEEN)
    .values(pruned=True, has_result=False, open_shape=None, open_content=bindparam("open_content"))
)
_DROP_CHARGES = Statement(delete(charges).where(charges.c.operation == bindparam("id")))
_DROP_EVENTS = dropping(events, events.c.operation == bindparam("id"), *(events.c.kind != kind for kind in _KEPT))
_DROP_LAPSED = dropping(
    identities,
    identities.c.operation == bindparam("id"),
    identities.c.window.is_not(None),
    identities.c.window <= bindparam("age"),
    identities.c.bound_at + identities.c.window <= bindparam("now"),
)


def prune(tx: Transaction, retention: int) -> tuple[int, bool]:
    """Prunes a batch. Gives how many, and whether more may be due. An operation in doubt or in flight is kept."""
    rows = tx.rows(_DUE, before=tx.now - retention, missed_before=tx.now - MISSED_ANSWER_WAITS)
    due = [operations.from_row(row) for row in rows]
    tx.lock(operation.content for operation in due)
    pruned, room = 0, MOST_ROWS
    for operation in due:
        if tx.row(_UNCHANGED, id=operation.id, seen=operation.revision) is None:
            continue
        # Each retry has left an event, so there can be any number. The operation stays due until the last has gone.
        room -= tx.run(_DROP_EVENTS, id=operation.id, most=room)
        room -= tx.run(_DROP_LAPSED, id=operation.id, age=tx.now - operation.changed_at, now=tx.now, most=room)
        if not room:
            return pruned, True
        pruned += _leave_tombstone(tx, operation)
    return pruned, pruned > 0


def _leave_tombstone(tx: Transaction, operation: Operation) -> bool:
    # A `once` operation whose answer no caller got must still be found from another run, for its whole window.
    unheard = operation.open and operation.state is not State.DENIED
    findable = operation.content if unheard and operation.effect is Effect.ONCE else None
    if not tx.run(_TO_TOMBSTONE, id=operation.id, seen=operation.revision, open_content=findable):
        return False
    operations.drop_payloads(tx, operation)
    approval_store.forget_evidence(tx, operation)
    if operation.state is not State.ERRORED:
        tx.run(_DROP_CHARGES, id=operation.id)
    return True


_DENIED_WITH_CONTENTS = Statement(
    select(*operations.COLUMNS)
    .where(operations_table.c.state == State.DENIED.value, operations_table.c.changed_at <= bindparam("before"))
    .where(exists().where(payloads.c.operation == operations_table.c.id))
    .limit(AT_ONCE)
)


def _empty_denied(tx: Transaction, retention: int) -> bool:
    """A denial stands for a day before it is pruned, and needs no contents for that. True if more may be due."""
    due = [operations.from_row(row) for row in tx.rows(_DENIED_WITH_CONTENTS, before=tx.now - retention)]
    tx.lock(operation.content for operation in due)
    for operation in due:
        operations.drop_payloads(tx, operation)
        approval_store.forget_evidence(tx, operation)
    return len(due) == AT_ONCE


_OVERDUE = Statement(
    select(func.count())
    .where(text("NOT pruned"), operations_table.c.created_at <= bindparam("before"))
    .where(exists().where(payloads.c.operation == operations_table.c.id))
)


def count_kept(tx: Transaction, retention: int) -> int:
    """How many operations older than the retention still have contents."""
    return int(tx.rows(_OVERDUE, before=tx.now - retention)[0][0])


def _sweep_with_inbox(tx: Transaction, retention: int, after: str) -> str | None:
    inbox.skip_answered_stops(tx)
    return sweep(tx, retention, after)


async def prune_all(ledger: Ledger, retention: int) -> int:
    """Prunes all that is due, in small transactions between which calls are served. Raises LedgerUnavailable."""
    total, after = 0, ""
    while True:
        pruned, more = await ledger.write(lambda tx: prune(tx, retention))
        total += pruned
        if not more:
            break
        await asyncio.sleep(_PAUSE_SECONDS)
    for prune_some in (_empty_denied, plan_store.prune):
        while await ledger.write(partial(prune_some, retention=retention)):
            await asyncio.sleep(_PAUSE_SECONDS)
    while (
        reached := await ledger.write(partial(_sweep_with_inbox, retention=retention, after=after), [b"sweep"])
    ) is not None:
        after = reached
        await asyncio.sleep(_PAUSE_SECONDS)
    return total


async def keep_pruned(ledger: Ledger, config_now: Callable[[], Config]) -> None:
    while True:
        await asyncio.sleep(min(max(config_now().retention // 10, SECOND), MINUTE) / 1000)
        with logs.log_and_continue("pruning_failed"), contextlib.suppress(LedgerUnavailable):
            config = config_now()
            others = await ledger.read_inline(partial(registration.longest_retention, source=config.source))
            if pruned := await prune_all(ledger, max(config.retention, others)):
                logs.info("pruned", operations=pruned)

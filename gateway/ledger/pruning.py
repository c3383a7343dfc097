"""Reduces old operations to tombstones: what they carried goes, and the fact that they happened stays."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from sqlalchemy import bindparam, delete, exists, or_, select, text, update

from gateway.ledger import approvals, inbox, records, servers, sweeping
from gateway.ledger.database import LedgerUnavailable
from gateway.ledger.ledger import Ledger
from gateway.ledger.sql import Statement, Transaction, dropping
from gateway.ledger.tables.of_operations import events, identities, operations, payloads
from gateway.ledger.tables.of_reviews import undos
from gateway.ledger.tables.of_runs import charges
from gateway.operations.decision import MISSED_ANSWER_WAITS
from gateway.operations.states import Check, Operation, State
from gateway.policy.config import Config
from gateway.policy.rules import Effect
from gateway.telemetry import logs
from gateway.times import MINUTE, SECOND

AT_ONCE = 100

# Another process on the same SQLite file gets its turn only while this one holds no lock.
_PAUSE_SECONDS = 0.01
_ENDED = (State.SUCCEEDED, State.ERRORED, State.NOT_APPLIED, State.RELEASED, State.DENIED, State.SHADOWED)
# What people decided, and what contradicted them, is kept for the record.
_KEPT = ("resolved", "released", "late_answer", "approved", "denied", "accepted", "contradicted", "undo_ordered")
_DUE = Statement(
    select(*records.COLUMNS)
    .where(
        text("NOT pruned"),
        operations.c.created_at <= bindparam("before"),
        operations.c.changed_at <= bindparam("before"),
        # Appending nothing keeps the planner off the index on state, which lists every tombstone too.
        or_(*(operations.c.state + "" == state.value for state in _ENDED)),
        or_(operations.c.open_content.is_(None), operations.c.changed_at <= bindparam("missed_before")),
        # What a probe or a person has yet to look at stays whole.
        operations.c.due_at.is_(None),
        or_(operations.c.checked != Check.CONTRADICTED.value, operations.c.accepted_by.is_not(None)),
        ~exists().where(undos.c.operation == operations.c.id, undos.c.status != "done"),
    )
    .order_by(operations.c.created_at)
    .limit(AT_ONCE)
)
_AS_SEEN = (operations.c.id == bindparam("id"), operations.c.revision == bindparam("seen"), text("NOT pruned"))
_UNCHANGED = Statement(select(operations.c.id).where(*_AS_SEEN))
_ENTOMB = Statement(
    update(operations)
    .where(*_AS_SEEN)
    .values(pruned=True, has_result=False, open_shape=None, open_content=bindparam("open_content"))
)
_DROP_PAYLOADS = Statement(delete(payloads).where(payloads.c.operation == bindparam("id")))
_DROP_CHARGES = Statement(delete(charges).where(charges.c.operation == bindparam("id")))
_DROP_EVENTS = dropping(events, events.c.operation == bindparam("id"), *(events.c.kind != it for it in _KEPT))
_DROP_LAPSED = dropping(
    identities,
    identities.c.operation == bindparam("id"),
    identities.c.window.is_not(None),
    identities.c.window <= bindparam("age"),
    identities.c.bound_at + identities.c.window <= bindparam("now"),
)


def prune(tx: Transaction, retention: int) -> tuple[int, bool]:
    """Says how many operations it pruned, and whether to go on. One that is in doubt or in flight is never pruned."""
    rows = tx.rows(_DUE, before=tx.now - retention, missed_before=tx.now - MISSED_ANSWER_WAITS)
    due = [records.from_row(row) for row in rows]
    tx.lock(operation.content for operation in due)
    pruned, room = 0, sweeping.MOST_ROWS
    for operation in due:
        if tx.row(_UNCHANGED, id=operation.id, seen=operation.revision) is None:
            continue
        # Each retry has left an event, so there can be any number. The operation stays due until the last has gone.
        room -= tx.run(_DROP_EVENTS, id=operation.id, most=room)
        room -= tx.run(_DROP_LAPSED, id=operation.id, age=tx.now - operation.changed_at, now=tx.now, most=room)
        if not room:
            return pruned, True
        pruned += _entomb(tx, operation)
    return pruned, pruned > 0


def _entomb(tx: Transaction, operation: Operation) -> bool:
    # A `once` operation that nobody has heard of must still be found from another run, for its whole window.
    unheard = operation.open and operation.state is not State.DENIED
    findable = operation.content if unheard and operation.effect is Effect.ONCE else None
    if not tx.run(_ENTOMB, id=operation.id, seen=operation.revision, open_content=findable):
        return False
    tx.run(_DROP_PAYLOADS, id=operation.id)
    approvals.forget_evidence(tx, operation)
    if operation.state is not State.ERRORED:
        tx.run(_DROP_CHARGES, id=operation.id)
    return True


def _sweep(tx: Transaction, retention: int, after: str) -> str | None:
    inbox.pass_answered_stops(tx)
    return sweeping.sweep(tx, retention, after)


async def prune_all(ledger: Ledger, retention: int) -> int:
    """In small transactions, between which calls are served. Raises LedgerUnavailable."""
    total, after = 0, ""
    while True:
        pruned, more = await ledger.write(lambda tx: prune(tx, retention))
        total += pruned
        if not more:
            break
        await asyncio.sleep(_PAUSE_SECONDS)
    while (reached := await ledger.write(partial(_sweep, retention=retention, after=after), [b"sweep"])) is not None:
        after = reached
        await asyncio.sleep(_PAUSE_SECONDS)
    return total


async def keep_pruned(ledger: Ledger, config_now: Callable[[], Config]) -> None:
    while True:
        await asyncio.sleep(min(max(config_now().retention // 10, SECOND), MINUTE) / 1000)
        with logs.surviving("pruning_failed"), contextlib.suppress(LedgerUnavailable):
            config = config_now()
            others = await ledger.glance(partial(servers.longest_retention, source=config.source))
            if pruned := await prune_all(ledger, max(config.retention, others)):
                logs.info("pruned", operations=pruned)

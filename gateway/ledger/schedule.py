"""When the reconciler next works on an operation, or on a run that is being compensated."""

import functools

from sqlalchemy import BigInteger, bindparam, delete, or_, select, update

from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.operations import SERVER, operations
from gateway.db.tables.reviews import compensations, undos
from gateway.times import DAY, MINUTE, SECOND

BUSY_FOR = MINUTE // 4
"""How long other replicas leave work alone once one has taken it. If two do take it, no harm is done."""

_ABANDONED_AFTER = DAY
"""An operation that has been due for this long belongs to a server that no gateway serves any more."""
_NOW, _AT_MOST = bindparam("now", type_=BigInteger), bindparam("limit", type_=BigInteger)
_TAKE_OPERATION = Statement(
    update(operations)
    .where(operations.c.id == bindparam("id"), operations.c.due_at <= _NOW)
    .values(due_at=bindparam("until"), looks=operations.c.looks + 1)
)
_RUNS = Statement(select(compensations.c.run).where(compensations.c.due_at <= _NOW).limit(_AT_MOST))
_OF_RUN = compensations.c.run == bindparam("run")
_PUT_OFF = Statement(
    update(compensations)
    .where(_OF_RUN)
    .values(due_at=bindparam("until"), tries=compensations.c.tries + bindparam("more"))
    .returning(compensations.c.tries)
)
_ADD_RUN = inserting(compensations)
_DROP_RUN = Statement(delete(compensations).where(_OF_RUN))
_WAKE = Statement(
    update(compensations)
    .where(compensations.c.run.in_(select(undos.c.run).where(undos.c.operation == bindparam("operation"))))
    .values(due_at=_NOW)
)


def due_operations(tx: Transaction, servers: tuple[str, ...], limit: int) -> list[tuple[str, bytes]]:
    """Returns the id and lock name of each due operation that belongs to these servers, or is abandoned."""
    rows = tx.rows(_due_for(servers), now=tx.now, abandoned=tx.now - _ABANDONED_AFTER, limit=limit)
    return [(row[0], row[1]) for row in rows]


@functools.lru_cache(8)
def _due_for(servers: tuple[str, ...]) -> Statement:
    ours = (SERVER.is_not_distinct_from(server) for server in servers)
    return Statement(
        select(operations.c.id, operations.c.content)
        .where(operations.c.due_at <= _NOW, or_(operations.c.due_at <= bindparam("abandoned"), *ours))
        .order_by(operations.c.due_at)
        .limit(_AT_MOST)
    )


def take_operation(tx: Transaction, operation_id: str) -> bool:
    return tx.run(_TAKE_OPERATION, id=operation_id, now=tx.now, until=tx.now + BUSY_FOR) > 0


def due_runs(tx: Transaction, limit: int) -> list[str]:
    return [run for (run,) in tx.rows(_RUNS, now=tx.now, limit=limit)]


def begin_run(tx: Transaction, run_id: str) -> None:
    """Schedules the run for a second from now. The caller starts at once, so this matters only if the caller fails."""
    end_run(tx, run_id)
    tx.run(_ADD_RUN, run=run_id, due_at=tx.now + SECOND, tries=0)


def postpone_run(tx: Transaction, run_id: str, delay: int, *, failed: bool = False) -> int:
    """Returns how many tries have failed."""
    row = tx.row(_PUT_OFF, run=run_id, until=tx.now + delay, more=int(failed))
    return int(row[0]) if row else 0


def end_run(tx: Transaction, run_id: str) -> None:
    tx.run(_DROP_RUN, run=run_id)


def wake_undo(tx: Transaction, operation_id: str) -> None:
    """Makes this operation's compensation due now, since what it was waiting for may have happened."""
    tx.run(_WAKE, operation=operation_id, now=tx.now)

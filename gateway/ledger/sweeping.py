"""Drops what has expired and leaves no tombstone, a bounded part of it in each transaction."""

from sqlalchemy import bindparam, func, select

from gateway.ledger import journal, spans
from gateway.ledger.sql import Statement, Transaction, dropping
from gateway.ledger.tables.of_gateways import notices, read_tasks
from gateway.ledger.tables.of_runs import meters, run_marks, runs
from gateway.operations.decision import MISSED_ANSWER_WAITS
from gateway.times import DAY

MOST_ROWS = 1000
MOST_RUNS = 100

# By then, a notice is for an endpoint that no gateway has any more.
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
    """Gives the `after` with which to go on, or None if nothing is left. The first is the empty string."""
    stale = tx.now - max(retention, MISSED_ANSWER_WAITS)
    due = {_TASKS: stale, _METERS: tx.now, _NOTICES: tx.now - _NOTICES_KEPT}
    dropped = [tx.run(statement, before=before, most=MOST_ROWS) for statement, before in due.items()]
    others = journal.prune(tx, retention) + spans.forget_expired(tx)
    after, more = _forget_marks(tx, stale, after)
    return after if more or others or MOST_ROWS in dropped else None


def _forget_marks(tx: Transaction, before: int, after: str) -> tuple[str, bool]:
    """Of runs that have been idle since then. One that wakes may count a turn again, or be warned again.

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

"""Reads and prunes the record of a run's tool calls."""

from collections.abc import Sequence
from operator import itemgetter

from sqlalchemy import bindparam, delete, select

from gateway.db.sql import Row, Statement, Transaction
from gateway.db.tables.runs import calls
from gateway.features.erasure.rules import TAGS
from gateway.features.loops.rules import AnswerKind, CallSummary, RecentCalls
from gateway.features.loops.settings import WINDOW
from gateway.ledger.runs import CallRecord, Run
from gateway.protocol import jsonvalue

_PRUNED_AT_ONCE = 1000
_LARGEST_ID = 2**63 - 1

_SUMMARY = ("at", "upstream", "tool", "content", "result", "kind")
_FACTS = ("decision", "reason", "cause", "failed", "effect", "rule", "operation", "step", "trace_id", "loop")
_OF_RUN = calls.c.run == bindparam("run")
_RECENT = Statement(
    select(*(calls.c[name] for name in (*_SUMMARY, "id"))).where(_OF_RUN).order_by(calls.c.id.desc()).limit(WINDOW)
)
_ALL_COLUMNS = ("id", *_SUMMARY, *_FACTS, "sealed_by", "captured")
_ENTRIES = select(*(calls.c[name] for name in _ALL_COLUMNS)).where(_OF_RUN).limit(bindparam("limit"))
_AFTER = Statement(_ENTRIES.where(calls.c.id > bindparam("after")).order_by(calls.c.id))
_BEFORE = Statement(_ENTRIES.where(calls.c.id < bindparam("before")).order_by(calls.c.id.desc()))
_OLDEST = select(calls.c.id).order_by(calls.c.id).limit(_PRUNED_AT_ONCE)
_PRUNE = Statement(delete(calls).where(calls.c.id.in_(_OLDEST), calls.c.at <= bindparam("before")))


def _summary_from_row(row: Row) -> CallSummary:
    return CallSummary(row[0], row[1], row[2], row[3], row[4], AnswerKind(row[5]) if row[5] else None)


def recent_of_each(tx: Transaction, each: Sequence[Run]) -> list[RecentCalls]:
    found = tx.rows_for_each(_RECENT, [{"run": run.id} for run in each])
    return [RecentCalls(map(_summary_from_row, sorted(rows, key=itemgetter(-1)))) for rows in found]


def entries(tx: Transaction, run: Run, after: int, limit: int) -> list[tuple[int, CallRecord]]:
    """Oldest first, each with its id."""
    return _records_from_rows(tx, run, tx.rows(_AFTER, run=run.id, after=after, limit=limit))


def latest(tx: Transaction, run: Run, before: int | None, limit: int) -> list[tuple[int, CallRecord]]:
    """Newest first, each with its id."""
    return _records_from_rows(tx, run, tx.rows(_BEFORE, run=run.id, before=before or _LARGEST_ID, limit=limit))


def _records_from_rows(tx: Transaction, run: Run, rows: list[Row]) -> list[tuple[int, CallRecord]]:
    found = []
    for row in rows:
        facts = dict(zip(_FACTS, row[1 + len(_SUMMARY) : -2], strict=True))
        facts["failed"] = bool(facts["failed"])
        data = row[-1] and tx.keys.open(row[-2], row[-1], f"{run.id}/call")
        captured = jsonvalue.without(jsonvalue.decode(data, lenient=True), (TAGS,)) if data else None
        found.append((row[0], CallRecord(_summary_from_row(row[1:]), **facts, captured=captured)))
    return found


def prune(tx: Transaction, retention: int) -> int:
    return tx.run(_PRUNE, before=tx.now - retention)

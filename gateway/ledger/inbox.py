"""What is waiting for a person. Each kind is read from an index of its own, oldest first."""

import heapq
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Select, Text, bindparam, exists, func, null, or_, select, text, tuple_

from gateway.core.operation import State
from gateway.db import shared_values
from gateway.db.sql import Statement, Transaction
from gateway.db.tables.operations import events, operations
from gateway.db.tables.reviews import approvals, undos
from gateway.db.tables.runs import run_events
from gateway.db.tables.runs import stops as stops_table
from gateway.ledger import duplicates, runs
from gateway.times import DAY

MOST_COUNTED = 100
# A run that reached a limit needs no decision, so it leaves the inbox by itself.
LIMITS_SHOWN_FOR = DAY

LIMIT_CLEARED = "limit_cleared"
"""The event of a run that no limit refuses any more."""

_ANSWERED_BEFORE = "inbox/stops_answered_before"


class ItemKind(StrEnum):
    APPROVAL = "approval"
    UNKNOWN = "unknown"
    CONTRADICTED = "contradicted"
    DUPLICATED = "duplicated"
    STOPPED = "stopped"
    EXHAUSTED = "exhausted"
    STUCK = "stuck"
    OVERDUE = "overdue"


@dataclass(frozen=True, slots=True)
class Item:
    kind: ItemKind
    subject: str
    """An operation's id, a run's, or the scope of a stop."""
    at: int
    detail: str | None


Cursor = tuple[int, str]
"""The time and the subject of the last item of a kind that has been shown."""


class _ItemQuery:
    """`query` selects the subject, the time and the detail. Ids sort by age, so some kinds need no index on time."""

    def __init__(self, query: Select[*tuple[Any, ...]], *, by_time: bool = False) -> None:
        subject, at, _ = query.selected_columns
        order = (at, subject) if by_time else (subject,)
        after = (bindparam("at", type_=BigInteger), bindparam("subject", type_=Text))[-len(order) :]
        query = query.where(tuple_(*order) > tuple_(*after)).order_by(*order)
        self.page = Statement(query.limit(bindparam("limit")))
        few = query.with_only_columns(subject).limit(MOST_COUNTED).subquery()
        self.count = Statement(select(func.count()).select_from(few))


_NOW, _NOTHING = bindparam("now", type_=BigInteger), null()
_UNDONE, _LATER = stops_table.alias("undone"), run_events.alias("later")
_ANSWERS: ColumnElement[bool] = or_(
    *(_LATER.c.kind == kind for kind in (LIMIT_CLEARED, "exhausted", "compensation_ordered"))
)
_STILL_AT_A_LIMIT = ~exists().where(_LATER.c.run == run_events.c.run, _LATER.c.id > run_events.c.id, _ANSWERS)
_OF_RUN_AT_A_LIMIT = Statement(
    select(run_events.c.id)
    .where(run_events.c.run == bindparam("run"), run_events.c.kind + "" == "exhausted", _STILL_AT_A_LIMIT)
    .limit(1)
)
_UNDO_IS_LISTED = exists().where(
    operations.c.undoes == undos.c.operation,
    or_(*(operations.c.state + "" == state.value for state in (State.HELD, State.UNKNOWN))),
)
_QUERIES = {
    ItemKind.APPROVAL: _ItemQuery(
        select(approvals.c.operation, approvals.c.asked_at, _NOTHING).where(
            text("status = 'waiting'"), approvals.c.expires_at > _NOW
        )
    ),
    ItemKind.UNKNOWN: _ItemQuery(
        select(operations.c.id, operations.c.created_at, operations.c.detail).where(
            operations.c.state == State.UNKNOWN.value
        )
    ),
    ItemKind.CONTRADICTED: _ItemQuery(
        select(operations.c.id, operations.c.created_at, _NOTHING).where(
            *duplicates.CONTRADICTED, ~exists().where(*duplicates.ITS_EVENT)
        )
    ),
    ItemKind.DUPLICATED: _ItemQuery(
        select(
            operations.c.id,
            operations.c.created_at,
            select(events.c.note).where(*duplicates.ITS_EVENT).limit(1).scalar_subquery(),
        ).where(*duplicates.CONTRADICTED, exists().where(*duplicates.ITS_EVENT))
    ),
    # Only operators' stops: a contradiction is listed above. A run that was then compensated needs nothing more.
    ItemKind.STOPPED: _ItemQuery(
        select(stops_table.c.scope, stops_table.c.at, stops_table.c.note).where(
            stops_table.c.cause == runs.BY_OPERATOR,
            ~exists().where(_UNDONE.c.scope == stops_table.c.scope, _UNDONE.c.cause == runs.COMPENSATION),
        ),
        by_time=True,
    ),
    ItemKind.EXHAUSTED: _ItemQuery(
        select(run_events.c.run, run_events.c.at, run_events.c.subject).where(
            text("run_events.kind = 'exhausted'"),
            run_events.c.at > _NOW - LIMITS_SHOWN_FOR,
            _STILL_AT_A_LIMIT,
            ~exists().where(stops_table.c.scope == run_events.c.run, stops_table.c.cause == runs.BY_OPERATOR),
        ),
        by_time=True,
    ),
    # An undo that is held up, or is a person's task. One that is held or unknown is listed above as such.
    ItemKind.STUCK: _ItemQuery(
        select(undos.c.operation, undos.c.deadline, undos.c.detail).where(
            text("status <> 'done'"),
            undos.c.deadline > _NOW,
            or_(undos.c.status == "to_accept", undos.c.detail.is_not(None)),
            ~_UNDO_IS_LISTED,
        ),
        by_time=True,
    ),
    ItemKind.OVERDUE: _ItemQuery(
        select(undos.c.operation, undos.c.deadline, undos.c.detail).where(
            text("status <> 'done'"), undos.c.deadline <= _NOW
        ),
        by_time=True,
    ),
}
_LATEST_STOP = Statement(
    select(func.max(stops_table.c.at)).where(
        stops_table.c.cause == runs.BY_OPERATOR, stops_table.c.at <= bindparam("until")
    )
)


def _first_cursor(tx: Transaction, kind: ItemKind) -> Cursor:
    return int(shared_values.get(tx, _ANSWERED_BEFORE) or 0) if kind is ItemKind.STOPPED else 0, ""


def counts(tx: Transaction) -> dict[ItemKind, int]:
    """Counts the items of each kind, up to MOST_COUNTED."""

    def of(kind: ItemKind) -> int:
        at, subject = _first_cursor(tx, kind)
        return int(tx.rows(_QUERIES[kind].count, now=tx.now, at=at, subject=subject)[0][0])

    return {kind: of(kind) for kind in _QUERIES}


def oldest(tx: Transaction, kinds: Iterable[ItemKind], after: Mapping[ItemKind, Cursor], limit: int) -> list[Item]:
    def of(kind: ItemKind) -> list[Item]:
        at, subject = after.get(kind) or _first_cursor(tx, kind)
        return [
            Item(kind, *row) for row in tx.rows(_QUERIES[kind].page, now=tx.now, at=at, subject=subject, limit=limit)
        ]

    return list(itertools.islice(heapq.merge(*map(of, kinds), key=lambda item: item.at), limit))


def is_listed_at_a_limit(tx: Transaction, run: runs.Run) -> bool:
    return tx.row(_OF_RUN_AT_A_LIMIT, run=run.id) is not None


def skip_answered_stops(tx: Transaction) -> None:
    """Records a time before which no stop needs attention, so that the stops of compensated runs are not scanned again.

    That time stays a day behind, since a stop is dated before it commits and a clock can be set back.
    """
    waiting = [item.at for item in oldest(tx, [ItemKind.STOPPED], {}, 1)]
    ((at,),) = tx.rows(_LATEST_STOP, until=min([*waiting, tx.now - DAY]))
    if at and at > _first_cursor(tx, ItemKind.STOPPED)[0]:
        shared_values.put(tx, _ANSWERED_BEFORE, str(at))

"""Counts writes, duplicates, unknowns, loops and spend by the hour.

The counts come from events that transactions record anyway, so they cost a call nothing and survive a crash.
Any replica may count. A replica that finds another one counting leaves the work to it, and does not wait.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, Table, and_, bindparam, case, func, literal_column, select, update

from gateway.db.database import LedgerUnavailable
from gateway.db.ledger import Ledger
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.hourly_stats import FIGURES, bookmarks, hours
from gateway.db.tables.operations import events
from gateway.db.tables.runs import run_events, runs
from gateway.features.costs import span_store
from gateway.ledger.timelines import STOPPED_A_DUPLICATE
from gateway.telemetry import logs
from gateway.times import HOUR, SECOND

MILLIONTHS = 1_000_000
AT_ONCE = 20_000
# PostgreSQL numbers a row before it commits. Once a row is this old, every row with a lower id has committed.
SETTLED_AFTER = 30 * SECOND
PAUSE_SECONDS = 10

_LARGEST = 2**62
_SPEND = "spend"


@dataclass(frozen=True, slots=True)
class Bookmark:
    position: int = 0
    """The id of the last row that was counted. For spend, the total so far."""
    at: int = 0
    """The time of the latest row that was counted."""


@dataclass(slots=True)
class Uncounted:
    since: dict[str, Bookmark]
    until: dict[str, Bookmark] = field(default_factory=dict)
    by_hour: defaultdict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    behind: bool = False
    """A table had more new rows than could be counted at once."""


class _EventTable:
    def __init__(self, table: Table, **figures: ColumnElement[bool]) -> None:
        self.name, self.figures = table.name, list(figures)
        number, at = table.c.id, table.c.at
        # SQLite gives out the ids of pruned rows again, so a bookmark's id alone may lie ahead of new rows.
        self.place = Statement(
            select(number)
            .where(number <= bindparam("position"), at <= bindparam("at"))
            .order_by(number.desc())
            .limit(1)
        )
        ahead = select(table).where(number > bindparam("after")).order_by(number).limit(bindparam("limit")).subquery()
        young = func.min(case((ahead.c.at > bindparam("before"), ahead.c.id)))
        self.end = Statement(select(func.coalesce(young - 1, func.max(ahead.c.id))))
        hour: ColumnElement[Any] = at - at % literal_column(str(HOUR))
        self.count = Statement(
            select(hour, func.max(at), *(func.count(case((counts, 1))) for counts in figures.values()))
            .where(number > bindparam("after"), number <= bindparam("end"))
            .group_by(hour)
        )


_SOURCES = (
    _EventTable(
        events, writes=events.c.kind == "sent", duplicates=STOPPED_A_DUPLICATE, unknowns=events.c.kind == "unknown"
    ),
    # A blocked loop was already counted when it was warned of.
    _EventTable(run_events, loops=and_(run_events.c.kind == "loop", run_events.c.note != "blocked")),
)
_NAMES = (*(source.name for source in _SOURCES), _SPEND)

_BOOKMARKS = Statement(select(bookmarks))
_FREE_BOOKMARKS = Statement(select(bookmarks).order_by(bookmarks.c.source).with_for_update(skip_locked=True))
_PLACE = inserting(bookmarks)
_MOVE = Statement(
    update(bookmarks)
    .where(bookmarks.c.source == bindparam("name"))
    .values(position=bindparam("position"), at=bindparam("at"))
)
_BEGIN_HOUR = inserting(hours)
_ADD = Statement(
    update(hours)
    .where(hours.c.start == bindparam("hour"))
    .values({name: hours.c[name] + bindparam(f"more_{name}") for name in FIGURES})
)
_LAST_REPORT = Statement(
    select(func.max(runs.c.seen_at)).where(runs.c.reports > 0, runs.c.seen_at <= bindparam("before"))
)
_SINCE = Statement(select(hours).where(hours.c.start >= bindparam("since")))


def _bookmarks(tx: Transaction, statement: Statement = _BOOKMARKS) -> dict[str, Bookmark]:
    return {source: Bookmark(position, at) for source, position, at in tx.rows(statement)}


def uncounted(tx: Transaction, before: int, started_at: int | None = None) -> Uncounted:
    """Counts up to AT_ONCE new rows of each table, stopping at the first that is later than `before`.

    Spend has no rows, and is dated now. What a gateway finds when it starts is left over from the last moments of
    an earlier one, so with `started_at` it is dated by the last report before then.
    """
    found = Uncounted(_bookmarks(tx))
    for source in _SOURCES:
        mark = found.since.get(source.name, Bookmark())
        (after,) = tx.row(source.place, position=mark.position, at=mark.at) or (0,)
        ((end,),) = tx.rows(source.end, after=after, limit=AT_ONCE, before=before)
        found.behind |= (end or 0) - after >= AT_ONCE
        for hour, latest, *counts in tx.rows(source.count, after=after, end=end or 0):
            found.by_hour[hour].update(dict(zip(source.figures, counts, strict=True)))
            found.until[source.name] = mark = Bookmark(end, max(mark.at, latest))
    total = min(int(sum(total.cost for total in span_store.totals_by_model(tx)) * MILLIONTHS), _LARGEST)
    if more := total - found.since.get(_SPEND, Bookmark()).position:
        at = (started_at and tx.rows(_LAST_REPORT, before=started_at)[0][0]) or tx.now
        found.by_hour[at - at % HOUR][_SPEND] = more
        found.until[_SPEND] = Bookmark(total, tx.now)
    return found


def save_counts(tx: Transaction, found: Uncounted) -> bool:
    """Adds the counts to the stored ones. False if another replica has done so, or is doing so."""
    if not found.since:
        tx.lock([b"bookmarks"])
        if _bookmarks(tx):
            return False
        for name in _NAMES:
            tx.run(_PLACE, source=name, position=0, at=0)
    elif _bookmarks(tx, _FREE_BOOKMARKS) != found.since:
        return False
    for name, mark in found.until.items():
        tx.run(_MOVE, name=name, position=mark.position, at=mark.at)
    for hour, counts in found.by_hour.items():
        if not tx.run(_ADD, hour=hour, **{f"more_{name}": counts[name] for name in FIGURES}):
            tx.run(_BEGIN_HOUR, start=hour, **{name: counts[name] for name in FIGURES})
    return True


def since(tx: Transaction, start: int) -> tuple[dict[int, Counter[str]], bool]:
    """The counts by hour, stored or not, and whether some rows were too many to count now."""
    found = uncounted(tx, _LARGEST)
    for hour, *counts in tx.rows(_SINCE, since=start):
        found.by_hour[hour].update(dict(zip(FIGURES, counts, strict=True)))
    return {hour: counts for hour, counts in found.by_hour.items() if hour >= start}, found.behind


async def catch_up(ledger: Ledger) -> None:
    """Raises LedgerUnavailable."""
    while (found := await ledger.read(lambda tx: uncounted(tx, tx.now - SETTLED_AFTER))).until:
        # Under steady traffic there is always a little more, and that can wait.
        if not await ledger.write(partial(save_counts, found=found)) or not found.behind:
            return


async def _count_what_was_left(ledger: Ledger) -> None:
    found = await ledger.read(lambda tx: uncounted(tx, tx.now - SETTLED_AFTER, started_at=tx.now))
    if _SPEND in found.until:
        await ledger.write(partial(save_counts, found=found))


async def keep_counting(ledger: Ledger) -> None:
    with logs.log_and_continue("counting_failed"), contextlib.suppress(LedgerUnavailable):
        await _count_what_was_left(ledger)
    while True:
        await asyncio.sleep(PAUSE_SECONDS)
        with logs.log_and_continue("counting_failed"), contextlib.suppress(LedgerUnavailable):
            await catch_up(ledger)

"""Lists and searches whose cost has a bound, whatever the filters and however large the ledger."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from sqlalchemy import ColumnElement, Table, bindparam, select

from gateway.db.sql import Statement, Transaction
from gateway.db.tables.operations import events, memberships, operations
from gateway.db.tables.runs import calls
from gateway.db.tables.runs import runs as runs_table
from gateway.ledger import queries, runs
from gateway.ledger.queries import Listing, Page, StoredOperation
from gateway.ledger.runs import Run

_T = TypeVar("_T")

MOST_SEARCHED = 500
"""How many rows one page may test against the filters that its index does not cover."""
LONG = 1000
"""A run with more calls than this, or with more events in its writes, is too long to read whole for a page."""

# The columns of each index, the most selective first.
_OF_OPERATIONS = (("key",), ("step",), ("tool", "state"), ("state",), ("tool",), ("principal",))
_OF_RUNS = (("name",), ("group_name",), ("principal",))

_NAMED_FROM = Statement(
    select(*runs.COLUMNS)
    .where(runs_table.c.name >= bindparam("start"))
    .order_by(runs_table.c.name)
    .limit(bindparam("limit"))
)
_FAR_EVENT = Statement(
    select(memberships.c.operation)
    .select_from(memberships.outerjoin(events, events.c.operation == memberships.c.operation))
    .where(memberships.c.run == bindparam("run"))
    .offset(bindparam("long"))
    .limit(1)
)
_FAR_CALL = Statement(select(calls.c.run).where(calls.c.run == bindparam("run")).offset(bindparam("long")).limit(1))


@dataclass(frozen=True, slots=True)
class Found(Generic[_T]):
    items: list[_T]
    next: str | None
    cut_short: bool = False
    """The search stopped at MOST_SEARCHED rows, so the page is not full."""


def operations_where(tx: Transaction, equal: dict[str, str], run: str | None, page: Page) -> Found[StoredOperation]:
    """Newest first. `equal` maps columns to values, and `run` is a run's id."""
    indexed, others = _split(operations, equal, () if run else _OF_OPERATIONS)
    return _search(tx, queries.operations_in(run), indexed, others, page, lambda stored: stored.operation.id)


def runs_where(tx: Transaction, equal: dict[str, str], page: Page) -> Found[Run]:
    """Newest first."""
    return _search(tx, queries.RUNS, *_split(runs_table, equal, _OF_RUNS), page, lambda run: run.id)


def runs_starting(tx: Transaction, start: str, limit: int) -> list[Run]:
    found = map(runs.from_row, tx.rows(_NAMED_FROM, start=start, limit=limit))
    return [run for run in found if run.name.startswith(start)]


def has_long_history(tx: Transaction, run: Run) -> bool:
    return tx.row(_FAR_EVENT, run=run.id, long=LONG) is not None


def has_long_record(tx: Transaction, run: Run) -> bool:
    return has_long_history(tx, run) or tx.row(_FAR_CALL, run=run.id, long=LONG) is not None


_Filters = list[ColumnElement[bool]]


def _split(table: Table, equal: dict[str, str], indexes: Sequence[tuple[str, ...]]) -> tuple[_Filters, _Filters]:
    """The filters that the best index covers, and the others. Appending "" keeps the planner off their indexes."""
    index = next((columns for columns in indexes if equal.keys() >= set(columns)), ())
    others = [table.c[name] + "" == value for name, value in equal.items() if name not in index]
    return [table.c[name] == equal[name] for name in index], others


def _search(
    tx: Transaction, listing: Listing[_T], indexed: _Filters, others: _Filters, page: Page, id_of: Callable[[_T], str]
) -> Found[_T]:
    searched = select(listing.order).where(*indexed, *listing.within(page)).order_by(listing.order.desc())
    beyond = tx.rows(Statement(searched.offset(MOST_SEARCHED - 1).limit(2))) if others else []
    last_searched = beyond[0][0] if len(beyond) == 2 else None
    bound = [listing.order >= last_searched] if last_searched else []
    items = listing.page(tx, [*indexed, *others, *bound], Page(page.limit + 1, page.after))
    if len(items) > page.limit:
        return Found(items[:-1], id_of(items[-2]))
    return Found(items, last_searched, last_searched is not None)

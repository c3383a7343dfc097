"""Looks up, lists and searches operations and runs. A search's cost has a bound, however large the ledger is."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sqlalchemy import ColumnElement, Select, Table, bindparam, false, literal, select

from gateway.core.operation import Operation, State, Verification
from gateway.db.sql import Row, Statement, Transaction
from gateway.db.tables.operations import events, memberships
from gateway.db.tables.operations import operations as operations_table
from gateway.db.tables.runs import calls
from gateway.db.tables.runs import runs as runs_table
from gateway.ledger import operations, runs
from gateway.ledger.operations import Payload
from gateway.ledger.runs import Run
from gateway.protocol.jsonvalue import JsonObject

_T = TypeVar("_T")

_WITH_RUN = select(*operations.COLUMNS, runs_table.c.name).select_from(operations_table.join(runs_table))
_BY_ID = Statement(_WITH_RUN.where(operations_table.c.id == bindparam("id")))
# A server may give one id to tasks of different MCP sessions, so the caller's own session comes first.
_BY_TASK = Statement(
    _WITH_RUN.where(operations_table.c.task == bindparam("task"))
    .order_by(
        (operations_table.c.session == bindparam("session")).desc(),
        operations_table.c.id.desc(),
    )
    .limit(1)
)


@dataclass(frozen=True, slots=True)
class StoredOperation:
    operation: Operation
    run: str
    result: JsonObject | None = None
    handle: JsonObject | None = None
    seen: JsonObject | None = None
    """What a probe saw, if the operation has no result."""


@dataclass(frozen=True, slots=True)
class Page:
    """The newest `limit` items that are older than the one with the id `after`."""

    limit: int
    after: str | None = None


@dataclass(frozen=True, slots=True)
class Listing(Generic[_T]):
    """Operations or runs, newest first."""

    query: Select[*tuple[Any, ...]]
    order: ColumnElement[str]
    """The id, in the table whose index is walked."""
    read: Callable[[Row], _T]
    scope: Sequence[ColumnElement[bool]] = ()

    def within(self, page: Page) -> list[ColumnElement[bool]]:
        return [*self.scope, *([] if page.after is None else [self.order < page.after])]

    def page(self, tx: Transaction, filters: Sequence[ColumnElement[bool]], page: Page) -> list[_T]:
        query = self.query.where(*filters, *self.within(page)).order_by(self.order.desc()).limit(page.limit)
        return [self.read(row) for row in tx.rows(Statement(query))]


RUNS = Listing(select(*runs.COLUMNS), runs_table.c.id, runs.from_row)


def by_id(tx: Transaction, operation_id: str) -> StoredOperation | None:
    return _stored(tx, tx.row(_BY_ID, id=operation_id))


def by_task(tx: Transaction, task: bytes, session: bytes) -> StoredOperation | None:
    return _stored(tx, tx.row(_BY_TASK, task=task, session=session))


def _stored(tx: Transaction, row: Row | None) -> StoredOperation | None:
    if row is None:
        return None
    operation = operations.from_row(row)
    answered = operation.has_result and operation.state not in (State.SENT, State.UNKNOWN)
    result = operations.get_payload(tx, operation, Payload.RESULT) if answered else None
    handle = operations.get_payload(tx, operation, Payload.HANDLE) if operation.task else None
    seen = (
        operations.get_payload(tx, operation, Payload.SEEN)
        if result is None and operation.checked is not Verification.UNCHECKED
        else None
    )
    return StoredOperation(operation, row[-1], result, handle, seen)


def arguments_of(tx: Transaction, operation: Operation) -> JsonObject | None:
    return operations.get_payload(tx, operation, Payload.ARGUMENTS)


def operations_in(run: str | None) -> Listing[StoredOperation]:
    """Lists the operations of the run with this id, or all operations if `run` is None."""

    def read(row: Row) -> StoredOperation:
        return StoredOperation(operations.from_row(row), row[-1])

    if run is None:
        return Listing(_WITH_RUN, operations_table.c.id, read)
    query = _WITH_RUN.join(memberships, memberships.c.operation == operations_table.c.id)
    return Listing(query, memberships.c.operation, read, (memberships.c.run == run,))


def equal_filters(table: Table, equal: dict[str, str]) -> list[ColumnElement[bool]]:
    """`equal` maps columns to values."""
    return [table.c[column] == value for column, value in equal.items()]


def among(table: Table, ids: Collection[str]) -> ColumnElement[bool]:
    return table.c.id.in_([bindparam(None, one) for one in ids]) if ids else false()


def list_operations(tx: Transaction, equal: dict[str, str], run: str | None, page: Page) -> list[StoredOperation]:
    return operations_in(run).page(tx, equal_filters(operations_table, equal), page)


def list_runs(tx: Transaction, equal: dict[str, str], page: Page) -> list[Run]:
    return RUNS.page(tx, equal_filters(runs_table, equal), page)


MOST_SEARCHED = 500
"""How many rows one page may test against the filters that its index does not cover."""
LONG = 1000
"""A run with more calls than this, or with more events in its writes, is too long to read whole for a page."""

# The columns of each index, the most selective first.
_OPERATION_INDEXES = (("key",), ("step",), ("tool", "state"), ("state",), ("tool",), ("principal",))
_RUN_INDEXES = (("name",), ("group_name",), ("principal",))

_CHECKED: ColumnElement[str] = operations_table.c.checked + ""
_IS_SETTLED = operations_table.c.accepted_by.is_not(None) | (operations_table.c.state + "" == State.RELEASED.value)
_IS_CONTRADICTED = _CHECKED.in_([literal(Verification.CONTRADICTED.value)])
CHECKS: dict[str, ColumnElement[bool]] = {
    **{it.value: _CHECKED.in_([literal(it.value)]) for it in (Verification.UNCHECKED, Verification.CONFIRMED)},
    "contradicted": _IS_CONTRADICTED & ~_IS_SETTLED,
    "contradiction_settled": _IS_CONTRADICTED & _IS_SETTLED,
}
"""Filters on what probes made of an operation."""

_FAR_EVENT = Statement(
    select(memberships.c.operation)
    .select_from(memberships.outerjoin(events, events.c.operation == memberships.c.operation))
    .where(memberships.c.run == bindparam("run"))
    .offset(bindparam("long"))
    .limit(1)
)
_UNDOS = Statement(
    select(*operations.COLUMNS)
    .select_from(memberships.join(operations_table))
    .where(memberships.c.run == bindparam("run"), operations_table.c.undoes + "" != "")
    .order_by(memberships.c.operation.desc())
    .limit(bindparam("long"))
)
_FAR_CALL = Statement(select(calls.c.run).where(calls.c.run == bindparam("run")).offset(bindparam("long")).limit(1))


@dataclass(frozen=True, slots=True)
class SearchResult(Generic[_T]):
    items: list[_T]
    next: str | None
    cut_short: bool = False
    """The search stopped at MOST_SEARCHED rows, so the page is not full."""


def search_operations(
    tx: Transaction,
    equal: dict[str, str],
    run: str | None,
    page: Page,
    more: Sequence[ColumnElement[bool]] = (),
    by_id: ColumnElement[bool] | None = None,
) -> SearchResult[StoredOperation]:
    """Newest first. `equal` maps columns to values, `run` is a run's id, and no index covers the filters in `more`."""
    indexed, others = _split_filters(operations_table, equal, () if run else _OPERATION_INDEXES)
    indexed += [] if by_id is None else [by_id]
    return _search(tx, operations_in(run), indexed, [*others, *more], page, lambda stored: stored.operation.id)


def search_runs(tx: Transaction, equal: dict[str, str], page: Page) -> SearchResult[Run]:
    """Newest first."""
    return _search(tx, RUNS, *_split_filters(runs_table, equal, _RUN_INDEXES), page, lambda run: run.id)


def with_ids(tx: Transaction, ids: Collection[str]) -> list[StoredOperation]:
    """Newest first."""
    return operations_in(None).page(tx, [among(operations_table, ids)], Page(len(ids)))


def undos_in(tx: Transaction, run: Run) -> list[Operation]:
    """The latest LONG operations that were made to compensate the run's writes."""
    return [operations.from_row(row) for row in tx.rows(_UNDOS, run=run.id, long=LONG)]


def has_long_history(tx: Transaction, run: Run) -> bool:
    return tx.row(_FAR_EVENT, run=run.id, long=LONG) is not None


def has_long_record(tx: Transaction, run: Run) -> bool:
    return has_long_history(tx, run) or tx.row(_FAR_CALL, run=run.id, long=LONG) is not None


_Filters = list[ColumnElement[bool]]


def _split_filters(
    table: Table, equal: dict[str, str], indexes: Sequence[tuple[str, ...]]
) -> tuple[_Filters, _Filters]:
    """The filters that the best index covers, and the others. Appending "" keeps the planner off their indexes."""
    index = next((columns for columns in indexes if equal.keys() >= set(columns)), ())
    others = [table.c[name] + "" == value for name, value in equal.items() if name not in index]
    return [table.c[name] == equal[name] for name in index], others


def _search(
    tx: Transaction, listing: Listing[_T], indexed: _Filters, others: _Filters, page: Page, id_of: Callable[[_T], str]
) -> SearchResult[_T]:
    searched = select(listing.order).where(*indexed, *listing.within(page)).order_by(listing.order.desc())
    beyond = tx.rows(Statement(searched.offset(MOST_SEARCHED - 1).limit(2))) if others else []
    last_searched = beyond[0][0] if len(beyond) == 2 else None
    bound = [listing.order >= last_searched] if last_searched else []
    items = listing.page(tx, [*indexed, *others, *bound], Page(page.limit + 1, page.after))
    if len(items) > page.limit:
        return SearchResult(items[:-1], id_of(items[-2]))
    return SearchResult(items, last_searched, last_searched is not None)

"""Looks up and lists operations and runs, for operators and for callers that wait on another replica."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sqlalchemy import ColumnElement, Select, Table, bindparam, select

from gateway.core.operation import Operation, State, Verification
from gateway.db.sql import Row, Statement, Transaction
from gateway.db.tables.operations import memberships
from gateway.db.tables.operations import operations as operations_table
from gateway.db.tables.runs import runs as runs_table
from gateway.ledger import operations, payloads, runs
from gateway.ledger.payloads import Payload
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
    result = payloads.get(tx, operation, Payload.RESULT) if answered else None
    handle = payloads.get(tx, operation, Payload.HANDLE) if operation.task else None
    seen = (
        payloads.get(tx, operation, Payload.SEEN)
        if result is None and operation.checked is not Verification.UNCHECKED
        else None
    )
    return StoredOperation(operation, row[-1], result, handle, seen)


def arguments_of(tx: Transaction, operation: Operation) -> JsonObject | None:
    return payloads.get(tx, operation, Payload.ARGUMENTS)


def operations_in(run: str | None) -> Listing[StoredOperation]:
    """Lists the operations of the run with this id, or all operations if `run` is None."""

    def read(row: Row) -> StoredOperation:
        return StoredOperation(operations.from_row(row), row[-1])

    if run is None:
        return Listing(_WITH_RUN, operations_table.c.id, read)
    query = _WITH_RUN.join(memberships, memberships.c.operation == operations_table.c.id)
    return Listing(query, memberships.c.operation, read, (memberships.c.run == run,))


def matching(table: Table, equal: dict[str, str]) -> list[ColumnElement[bool]]:
    """`equal` maps columns to values."""
    return [table.c[column] == value for column, value in equal.items()]


def list_operations(tx: Transaction, equal: dict[str, str], run: str | None, page: Page) -> list[StoredOperation]:
    return operations_in(run).page(tx, matching(operations_table, equal), page)


def list_runs(tx: Transaction, equal: dict[str, str], page: Page) -> list[Run]:
    return RUNS.page(tx, matching(runs_table, equal), page)

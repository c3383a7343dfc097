"""One transaction, and the statements that run in it.

Statements are written in SQLAlchemy Core, compiled once for each dialect, and run on the driver's own cursor:
going through `Connection.execute` would cost more than the database does.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct
from sqlalchemy import (
    ColumnElement,
    CompoundSelect,
    Delete,
    Insert,
    Select,
    Table,
    Update,
    bindparam,
    delete,
    exists,
    insert,
    literal_column,
    or_,
    select,
    tuple_,
)
from sqlalchemy.engine import Dialect
from sqlalchemy.engine.interfaces import DBAPICursor
from sqlalchemy.sql import ClauseElement

from gateway.ledger.encryption import Keyring

Row = tuple[Any, ...]


class Raced(Exception):
    """A guarded change found its row changed. The transaction is run again."""


class Statement:
    def __init__(self, clause: ClauseElement) -> None:
        self.changes = clause.table if isinstance(clause, Insert | Update | Delete) else None
        self.compiled = _Compiled(clause)


class _Compiled(dict[Dialect, tuple[str, Callable[[dict[str, Any]], Any]]]):
    """For each dialect the SQL, and what turns named parameters into the values that its driver takes."""

    def __init__(self, clause: ClauseElement) -> None:
        self._clause = clause

    def __missing__(self, dialect: Dialect) -> tuple[str, Callable[[dict[str, Any]], Any]]:
        compiled: Any = self._clause.compile(dialect=dialect)
        fixed = {name: bind.value for bind, name in compiled.bind_names.items() if not bind.required}
        arranged = _in_order(compiled.positiontup)
        self[dialect] = str(compiled), (lambda given: arranged(fixed | given)) if fixed else arranged
        return self[dialect]


def _in_order(names: list[str] | None) -> Callable[[dict[str, Any]], Any]:
    if names is None:
        return dict
    return operator.itemgetter(*names) if len(names) > 1 else lambda values: [values[name] for name in names]


class Seldom(Statement):
    """A question for wide rows that nearly always finds none, and so is first asked whether there are any.

    Only of SQLite, whose driver takes longer to describe the columns than to find no row.
    """

    def __init__(self, clause: Select[Any] | CompoundSelect[Any]) -> None:
        super().__init__(clause)
        self.exists = exists(clause)
        self.any = any_of(self)


def any_of(*questions: Seldom) -> Statement:
    """Has a row if one of them has."""
    return Statement(select(literal_column("1")).where(or_(*(question.exists for question in questions))))


def inserting(table: Table, *, without: str = "") -> Statement:
    """Inserts a row, from parameters named after the columns."""
    values: dict[str, Any] = {column.name: bindparam(column.name) for column in table.c if column.name != without}
    return Statement(insert(table).values(values).inline())


def dropping(table: Table, *conditions: ColumnElement[bool]) -> Statement:
    """Deletes up to `most` rows, and waits for none."""
    due = select(*table.primary_key).where(*conditions).limit(bindparam("most")).with_for_update(skip_locked=True)
    return Statement(delete(table).where(tuple_(*table.primary_key).in_(due)))


class Locks(Struct, frozen=True):
    """The names of locks, worked out only for a database that takes them."""

    names: Callable[[], Iterable[bytes]]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.names())


class Transaction:
    def __init__(
        self,
        cursor: DBAPICursor,
        dialect: Dialect,
        now: int,
        keys: Keyring,
        lock: Callable[[list[bytes]], object] | None = None,
        held: Iterable[bytes] = (),
    ) -> None:
        self.now = now
        self.keys = keys
        self._cursor = cursor
        self._dialect = dialect
        self._embedded = dialect.name == "sqlite"
        self._lock = lock
        self._held = set(held)
        self._memos: dict[object, dict[Any, Any]] = {}

    def memo(self, table: Table) -> dict[Any, Any]:
        """For what was found in a table, until the table changes. On PostgreSQL others change it, so nothing stays."""
        return self._memos.setdefault(table, {}) if self._embedded else {}

    def lock(self, names: Iterable[bytes]) -> None:
        """Keeps every other transaction that asks for one of these names waiting until this one ends."""
        if self._lock and (wanted := [name for name in names if name not in self._held]):
            self._lock(wanted)
            self._held.update(wanted)

    def execute(self, statement: Statement, parameters: dict[str, Any]) -> DBAPICursor:
        if statement.changes in self._memos:
            del self._memos[statement.changes]
        sql, arranged = statement.compiled[self._dialect]
        self._cursor.execute(sql, arranged(parameters))
        return self._cursor

    def run_each(self, statement: Statement, each: Sequence[dict[str, Any]]) -> None:
        self._memos.pop(statement.changes, None)
        sql, arranged = statement.compiled[self._dialect]
        if each:
            self._cursor.executemany(sql, list(map(arranged, each)))

    def run(self, statement: Statement, /, **parameters: Any) -> int:
        """How many rows it changed."""
        return self.execute(statement, parameters).rowcount

    def rows(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        if isinstance(statement, Seldom) and self._embedded and not self.execute(statement.any, parameters).fetchall():
            return []
        return self.execute(statement, parameters).fetchall()  # type: ignore[return-value]

    def row(self, statement: Statement, /, **parameters: Any) -> Row | None:
        rows = self.rows(statement, **parameters)
        return rows[0] if rows else None

"""Statements, and the transaction that runs them."""

import operator
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

from msgspec import Struct
from sqlalchemy import (
    BindParameter,
    ColumnDefault,
    ColumnElement,
    SelectBase,
    Table,
    UpdateBase,
    bindparam,
    delete,
    insert,
    select,
    tuple_,
)
from sqlalchemy.engine import Dialect
from sqlalchemy.sql import ClauseElement

from gateway.db.keyring import Keyring

_T = TypeVar("_T")

Row = tuple[Any, ...]
Parameters = dict[str, Any]
Merge = Callable[[Parameters, Parameters], None]
"""Adds a change's parameters to those of any earlier queued change of its row, which then does the work of both."""


_Compiled = tuple[str, Parameters, Callable[[Parameters], Any]]
"""The SQL, the parameters whose values are in the statement, and what puts all parameters in the driver's form."""


class Raced(Exception):
    """A guarded update found that its row had changed. The writer runs the transaction again."""


class WrongGuess(Exception):
    """What these jobs were told in a batch was not so. The writer runs them again, unbatched."""

    def __init__(self, jobs: Sequence[Any], last: Any = None) -> None:
        self.jobs = jobs
        self.last = last or jobs[-1]
        """The last job that has been tried."""


class Statement:
    """A SQLAlchemy Core statement, compiled once for each dialect and run on the driver's own cursor."""

    def __init__(self, clause: ClauseElement) -> None:
        self.clause = clause
        self.changed_table: str | None = clause.entity_description["name"] if isinstance(clause, UpdateBase) else None
        self._compiled: dict[Dialect, _Compiled] = {}

    @cached_property
    def words(self) -> frozenset[str]:
        """Among them is the name of each table that the statement reads."""
        return frozenset(re.findall(r"\w+", str(self.clause)))

    @cached_property
    def any_row(self) -> "Statement":
        """Asks whether this query finds a row."""
        assert isinstance(self.clause, SelectBase)
        return Statement(select(self.clause.exists()))

    def binds(self, dialect: Dialect) -> dict[str, BindParameter[Any]]:
        compiled: Any = self.clause.compile(dialect=dialect)
        return {name: bind for bind, name in compiled.bind_names.items()}

    def bind(self, dialect: Dialect, parameters: dict[str, Any]) -> tuple[str, Any]:
        """Returns the SQL text, and the parameters in the form that the driver takes."""
        sql, literals, in_order = self._compiled.get(dialect) or self._compile(dialect)
        return sql, in_order(literals | parameters if literals else parameters)

    def _compile(self, dialect: Dialect) -> _Compiled:
        compiled: Any = self.clause.compile(dialect=dialect)
        literals = {name: bind.value for bind, name in compiled.bind_names.items() if not bind.required}
        return self._compiled.setdefault(dialect, (str(compiled), literals, _in_order(compiled.positiontup)))


def _in_order(names: list[str] | None) -> Callable[[dict[str, Any]], Any]:
    if names is None:
        return dict
    return operator.itemgetter(*names) if len(names) > 1 else lambda values: [values[name] for name in names]


def inserting(table: Table, *, without: str = "") -> Statement:
    """Inserts a row, from parameters named after the columns. A column with a `default` gets that."""
    values: dict[str, Any] = {
        column.name: column.default.arg if isinstance(column.default, ColumnDefault) else bindparam(column.name)
        for column in table.c
        if column.name != without
    }
    return Statement(insert(table).values(values).inline())


def dropping(table: Table, *conditions: ColumnElement[bool]) -> Statement:
    """Deletes up to `most` rows, skipping those that are locked."""
    due = select(*table.primary_key).where(*conditions).limit(bindparam("most")).with_for_update(skip_locked=True)
    return Statement(delete(table).where(tuple_(*table.primary_key).in_(due)))


class Locks(Struct, frozen=True):
    """Lock names that are computed lazily, since SQLite never asks for them."""

    names: Callable[[], Iterable[bytes]]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.names())


class Transaction:
    """What every change and query is given. `now` is the ledger's time, and stays the same throughout.

    The statements of a plain write go through `queue` and the methods that say what is likely. Here each runs at once,
    and on PostgreSQL `db/batch.py` sends many together. There a lookup does not see the changes in its own batch, so
    it must have the same `about` as any queued change that could alter its answer: an operation's content, an
    identity's digest or a run's id. A lookup in a table whose changes are never queued gives that table.
    """

    def __init__(
        self,
        cursor: Any,
        dialect: Dialect,
        now: int,
        keys: Keyring,
        lock: Callable[[list[bytes]], object] | None = None,
        held: Iterable[bytes] = (),
        server: str | None = None,
    ) -> None:
        self.now = now
        self.keys = keys
        self.cursor = cursor
        self.server = server
        """Differs from the previous transaction's if the database server has restarted, or is another one."""
        self._dialect = dialect
        self._lock = lock
        self._held = set(held)
        self._kept: dict[str | None, Any] = {}

    def lock(self, names: Iterable[bytes]) -> None:
        """Keeps every other transaction that asks for one of these names waiting until this one ends."""
        if self._lock and (wanted := [name for name in names if name not in self._held]):
            self._lock(wanted)
            self._held.update(wanted)

    def kept(self, table: Table, empty: Callable[[], _T]) -> _T:
        """Where locked rows are kept for later jobs. A change to the table empties it, unless `queue` makes it."""
        kept: _T = self._kept.get(table.name) or self._kept.setdefault(table.name, empty())
        return kept

    def execute(self, statement: Statement, parameters: Parameters) -> Any:
        self._kept.pop(statement.changed_table, None)
        self.cursor.execute(*statement.bind(self._dialect, parameters))
        return self.cursor

    def run(self, statement: Statement, /, **parameters: Any) -> int:
        """Returns how many rows the statement changed."""
        return int(self.execute(statement, parameters).rowcount)

    def rows(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        return list(self.execute(statement, parameters).fetchall())

    def row(self, statement: Statement, /, **parameters: Any) -> Row | None:
        rows = self.rows(statement, **parameters)
        return rows[0] if rows else None

    def rows_for_each(self, statement: Statement, each: Sequence[Parameters]) -> list[list[Row]]:
        """Gives the query's rows for each set of parameters, in no certain order."""
        return [self.rows(statement, **parameters) for parameters in each]

    def unlikely_rows(self, statement: Statement, about: Hashable, /, **parameters: Any) -> list[Row]:
        """Like `rows`, for a lookup that seldom finds any."""
        # The driver takes longer to describe the columns of a wide query than SQLite does to find no row.
        found = self.execute(statement.any_row, parameters).fetchall()[0][0]
        return self.rows(statement, **parameters) if found else []

    def likely_exists(self, statement: Statement, about: Hashable, /, **parameters: Any) -> bool:
        return bool(self.execute(statement, parameters).fetchall())

    def likely_changes(self, statement: Statement, about: Hashable, /, **parameters: Any) -> bool:
        """Whether an update or a delete changed a row, as it nearly always does."""
        return bool(self.execute(statement, parameters).rowcount)

    def queue(self, statement: Statement, about: Hashable, parameters: Parameters, merge: Merge | None = None) -> None:
        """Makes a change, before anything else can look at it. With no `about`, it must only add a row."""
        self.cursor.execute(*statement.bind(self._dialect, parameters))

    def append(self, statement: Statement, rows: Iterable[Parameters]) -> None:
        """Queues an insert of each row, into a log that no guess depends on."""
        if bound := [statement.bind(self._dialect, row) for row in rows]:
            self.cursor.executemany(bound[0][0], [values for _, values in bound])

    def keep_apart(self, subject: Hashable, kind: object) -> None:
        """Keeps two kinds of one subject out of one batch: a call looks for its tool's writes under other rules."""

    def batch_for(self, job: object) -> bool:
        """Returns whether what follows may be batched, as this job's. With None it may not. Raises WrongGuess."""
        return False

    def flush(self) -> None:
        """Sends what has been batched. Raises WrongGuess."""

    @property
    def is_full(self) -> bool:
        """Whether further jobs should wait for the next transaction."""
        return False

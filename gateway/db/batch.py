"""Sends PostgreSQL the work of many jobs as one statement, since a round trip costs far more than a row.

Most writes are new, so their lookups find nothing and their guarded updates succeed. A job is told so at once, as a
guess, and its changes are queued. One statement then checks every guess and makes every change. If a guess was wrong,
the writer rolls back, and runs the group again with that job's statements sent one by one.

All parts of a statement see the ledger as it was before the statement. So nothing is guessed about what the
transaction has changed, a row is changed at most once in a batch, and any other statement waits for the batch.
"""

import functools
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import Enum, auto
from typing import Any

import msgspec
import psycopg
from sqlalchemy import BindParameter, Insert, LargeBinary, column, insert, literal_column, select, table, text
from sqlalchemy.dialects.postgresql import psycopg as psycopg_dialect
from sqlalchemy.engine import Dialect
from sqlalchemy.sql.visitors import replacement_traverse

from gateway.db.keyring import Keyring
from gateway.db.sql import Merge, Parameters, Row, Statement, Transaction, WrongGuess

# A group holds its locks until it commits, and PostgreSQL ends a transaction that sends nothing for 3 s.
_MOST_ROUND_TRIPS = 100
_MOST_SECONDS = 0.25
_DIALECT: Dialect = psycopg_dialect.dialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
_ITEM = table("item", column("_number"))
_NO_WRONG_LOOKUP = text("NOT EXISTS (SELECT FROM wrong)")


class _Use(Enum):
    """What is expected of a statement in a batch."""

    NO_ROWS = auto()
    SOME_ROWS = auto()
    CHANGES_A_ROW = auto()
    ANYTHING = auto()


_Part = tuple[Statement, _Use]


class ReadingTransaction(Transaction):
    def rows_for_each(self, statement: Statement, each: Sequence[Parameters]) -> list[list[Row]]:
        if len(each) <= 1:
            return super().rows_for_each(statement, each)
        items = [parameters | {"_number": number} for number, parameters in enumerate(each)]
        self.cursor.execute(_lookup_sql(statement), [_as_json(items)])
        found: list[list[Row]] = [[] for _ in each]
        for row in self.cursor.fetchall():
            found[row[0]].append(row[1:])
        return found


class BatchingTransaction(ReadingTransaction):
    def __init__(
        self,
        cursor: psycopg.Cursor[Any],
        dialect: Dialect,
        now: int,
        keys: Keyring,
        lock: Callable[[list[bytes]], object],
        held: Iterable[bytes],
        server: str,
    ) -> None:
        super().__init__(cursor, dialect, now, keys, lock, held, server)
        self._raw = psycopg.RawCursor(cursor.connection)
        self._job: object = None
        self._round_trips = 0
        self._full_at = time.monotonic() + _MOST_SECONDS
        self._touched: set[Hashable] = set()
        """What this transaction's queued changes have been about, whether or not they have been sent."""
        self._kinds: dict[Hashable, object] = {}
        self._start_batch()

    def _start_batch(self) -> None:
        self._parts: dict[_Part, list[Parameters]] = {}
        self._jobs: list[object] = []
        """The job of each item, by the item's number."""
        self._changes: dict[tuple[str | None, Hashable], Parameters] = {}
        self._tables: set[str | None] = set()

    @property
    def is_full(self) -> bool:
        return self._round_trips >= _MOST_ROUND_TRIPS or time.monotonic() >= self._full_at

    def batch_for(self, job: object) -> bool:
        if job is None:
            self.flush()
        self._job = job
        return job is not None

    def execute(self, statement: Statement, parameters: Parameters) -> Any:
        if statement.changed_table or not self._tables.isdisjoint(statement.words):
            self.flush()
        self._round_trips += 1
        return super().execute(statement, parameters)

    def unlikely_rows(self, statement: Statement, about: Hashable, /, **parameters: Any) -> list[Row]:
        if self._job is None or about in self._touched:
            return self.rows(statement, **parameters)
        self._add(statement, _Use.NO_ROWS, parameters)
        return []

    def likely_exists(self, statement: Statement, about: Hashable, /, **parameters: Any) -> bool:
        if self._job is None or about in self._touched:
            return super().likely_exists(statement, about, **parameters)
        self._add(statement, _Use.SOME_ROWS, parameters)
        return True

    def likely_changes(self, statement: Statement, about: Hashable, /, **parameters: Any) -> bool:
        if self._job is None:
            return super().likely_changes(statement, about, **parameters)
        self._add_change(statement, _Use.CHANGES_A_ROW, about, parameters)
        return True

    def queue(self, statement: Statement, about: Hashable, parameters: Parameters, merge: Merge | None = None) -> None:
        earlier = self._changes.get((statement.changed_table, about))
        if self._job is None:
            self._round_trips += 1
            self._touched.add(about)
            super().queue(statement, about, parameters)
        elif merge and earlier:
            merge(earlier, parameters)
        else:
            self._add_change(statement, _Use.ANYTHING, about, parameters)

    def append(self, statement: Statement, rows: Iterable[Parameters]) -> None:
        for row in rows:
            self.queue(statement, None, row)

    def keep_apart(self, subject: Hashable, kind: object) -> None:
        if self._kinds.get(subject, kind) != kind:
            self.flush()
        self._kinds[subject] = kind

    def _add_change(self, statement: Statement, use: _Use, about: Hashable, parameters: Parameters) -> None:
        if about is not None:
            if (statement.changed_table, about) in self._changes:
                self.flush()
            self._changes[statement.changed_table, about] = parameters
            self._touched.add(about)
        self._tables.add(statement.changed_table)
        self._add(statement, use, parameters)

    def _add(self, statement: Statement, use: _Use, parameters: Parameters) -> None:
        parameters["_number"] = len(self._jobs)
        self._jobs.append(self._job)
        self._parts.setdefault((statement, use), []).append(parameters)

    def rows_for_each(self, statement: Statement, each: Sequence[Parameters]) -> list[list[Row]]:
        self.flush()
        return super().rows_for_each(statement, each)

    def flush(self) -> None:
        if not self._jobs:
            return
        parts, jobs = self._parts, self._jobs
        self._start_batch()
        order = tuple(sorted(parts, key=lambda part: (id(part[0]), part[1].value)))
        self._round_trips += 1
        try:
            rows = self._raw.execute(_batch_sql(order), [_as_json(parts[part]) for part in order]).fetchall()
        except (psycopg.IntegrityError, psycopg.DataError, psycopg.errors.ProgramLimitExceeded, UnicodeError) as error:
            # Sent one by one, the statements show whose it is.
            raise WrongGuess(jobs) from error
        if rows:
            raise WrongGuess([jobs[number] for (number,) in rows], jobs[-1])


def _as_json(items: list[Parameters]) -> str:
    return msgspec.json.encode(items).decode()


@functools.lru_cache(512)
def _batch_sql(parts: tuple[_Part, ...]) -> bytes:
    """Takes each part's items as JSON, and gives the numbers of the items whose guess was wrong."""
    items, lookups, changes, unchanged = [], ["SELECT 0 WHERE false"], [], []
    for place, (statement, use) in enumerate(parts, 1):
        items.append(f"items{place} AS ({_items_sql(statement, f'${place}')})")
        each = f"WITH item AS (TABLE items{place})"
        if use in (_Use.NO_ROWS, _Use.SOME_ROWS):
            wrong = "EXISTS" if use is _Use.NO_ROWS else "NOT EXISTS"
            lookups.append(f"({each} SELECT _number FROM item WHERE {wrong} ({_item_sql(statement)}))")
        else:
            changes.append(f"changed{place} AS ({each} {_item_sql(statement)})")
        if use is _Use.CHANGES_A_ROW:
            numbers = f"SELECT _number FROM items{place} WHERE {_NO_WRONG_LOOKUP}"
            unchanged.append(f"({numbers} EXCEPT TABLE changed{place})")
    named = ", ".join([*items, f"wrong AS ({' UNION ALL '.join(lookups)})", *changes])
    return f"WITH {named} {' UNION ALL '.join(['TABLE wrong', *unchanged])}".encode()


@functools.cache
def _lookup_sql(statement: Statement) -> str:
    items, found = _items_sql(statement, "%s"), _item_sql(statement).replace("%", "%%")
    return f"SELECT _number, found.* FROM ({items}) AS item, LATERAL ({found}) AS found"


def _items_sql(statement: Statement, parameter: str) -> str:
    """Turns the JSON in that parameter into rows. JSON carries bytes as base64."""
    values, fields = ["_number"], ["_number integer"]
    for name, bind in statement.binds(_DIALECT).items():
        if bind.required:
            binary = isinstance(bind.type, LargeBinary)
            values.append(f'''decode("{name}", 'base64') AS "{name}"''' if binary else f'"{name}"')
            fields.append(f'"{name}" {"text" if binary else bind.type.compile(_DIALECT)}')
    rows = f"json_to_recordset({parameter}) AS given({', '.join(fields)})"
    # Every item is in this range, but the planner takes it for a narrow one, and so looks each item up by index.
    return f"SELECT {', '.join(values)} FROM {rows} WHERE _number BETWEEN 0 AND 2147483647"


@functools.cache
def _item_sql(statement: Statement) -> str:
    """The statement with a column of `item` in place of each parameter. A change is made for every row of `item`."""

    def of_item(element: Any, **_: Any) -> Any:
        is_given = isinstance(element, BindParameter) and element.required
        return literal_column(f'item."{element.key}"', element.type) if is_given else None

    clause: Any = statement.clause
    if isinstance(clause, Insert):
        binds = statement.binds(_DIALECT)
        values = (of_item(bind) if bind.required else bind for bind in binds.values())
        clause = insert(clause.table).from_select(
            list(binds), select(*values).select_from(_ITEM).where(_NO_WRONG_LOOKUP)
        )
    else:
        clause = replacement_traverse(clause, {}, of_item)
        if statement.changed_table:
            clause = clause.where(_ITEM.c._number.is_not(None), _NO_WRONG_LOOKUP).returning(_ITEM.c._number)
    return str(clause.compile(dialect=_DIALECT, compile_kwargs={"literal_binds": True}))

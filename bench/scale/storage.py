"""Goes to a ledger's database directly: to fill it, to weigh it, and to ask how it would run a list."""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Table

from bench.checks import expect
from bench.scale import copies, seed
from gateway.background import hourly_stats as background_hourly_stats
from gateway.db.keyring import Keyring
from gateway.db.ledger import Ledger, database_at
from gateway.db.sql import Row, Statement, Transaction
from gateway.db.tables import base, gateways, hourly_stats
from gateway.ledger import queries
from gateway.times import DAY, system_clock

# Within the default retention, so that no gateway sets about pruning.
_HISTORY = 20 * DAY
_SHARED = (gateways.replicas, gateways.settings, gateways.notices)
_NOT_HISTORY = (*_SHARED, hourly_stats.hours, hourly_stats.bookmarks)
# These hold only for the connection that fills.
_SQLITE_BEFORE = ("PRAGMA journal_mode = OFF", "PRAGMA foreign_keys = OFF", "PRAGMA cache_size = -1000000", "BEGIN")
_POSTGRES_BEFORE = ("SET session_replication_role = replica",)
_SQLITE_AFTER = "PRAGMA journal_mode = WAL"
_POSTGRES_AFTER = "CHECKPOINT"


def _connected(url: str) -> contextlib.closing[Any]:
    return contextlib.closing(database_at(url).connect())


async def fill(url: str, operations: int) -> None:
    """Adds ever younger copies of the seed's rows to every table that has some. Raises Invalid."""
    sqlite = database_at(url).dialect.name == "sqlite"
    count, now = operations // seed.OPERATIONS, system_clock()
    wanted = [copies.parameters(copy, _HISTORY * copy // count, now) for copy in range(count - 1, 0, -1)]
    # SQLite has one writer at a time.
    writers = asyncio.Semaphore(1 if sqlite else os.cpu_count() or 1)

    async def fill_table(table: Table) -> None:
        async with writers:
            await asyncio.to_thread(_fill_table, url, table, wanted)

    await asyncio.gather(*(fill_table(table) for table in base.metadata.sorted_tables if table not in _NOT_HISTORY))
    with _connected(url) as connection:
        found = connection.execute("SELECT count(*) FROM operations").fetchone()
        connection.execute(_SQLITE_AFTER if sqlite else _POSTGRES_AFTER)
    expect("operations in the ledger", found, (operations,))


def _fill_table(url: str, table: Table, wanted: Sequence[Mapping[str, object]]) -> None:
    with _connected(url) as connection:
        if not connection.execute(f"SELECT 1 FROM {table.name} LIMIT 1").fetchall():
            return
        sqlite = isinstance(connection, sqlite3.Connection)
        for statement in _SQLITE_BEFORE if sqlite else _POSTGRES_BEFORE:
            connection.execute(statement)
        connection.execute(f"CREATE TEMPORARY TABLE originals AS SELECT * FROM {table.name}")
        connection.cursor().executemany(copies.statement(table, "originals", database_at(url).dialect), wanted)
        connection.commit()
        if not sqlite:
            # Autovacuum would have done this to a ledger that grew by itself. Nothing analyses a SQLite file.
            connection.autocommit = True
            connection.execute(f"VACUUM ANALYZE {table.name}")


async def count_hours(url: str) -> None:
    """A ledger that grew by itself would have been counted all along."""
    database = database_at(url, clock=lambda: system_clock() + background_hourly_stats.SETTLED_AFTER)
    async with contextlib.aclosing(Ledger(database)) as ledger:
        await background_hourly_stats.catch_up(ledger)


def stored_bytes(url: str) -> int:
    """Of the tables and their indexes."""
    with _connected(url) as connection:
        if isinstance(connection, sqlite3.Connection):
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        else:
            query = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
        return int(connection.execute(query).fetchone()[0])


def server_pids(url: str) -> list[int]:
    """The database's processes that serve a gateway now."""
    with _connected(url) as connection:
        if isinstance(connection, sqlite3.Connection):
            return []
        query = "SELECT pid FROM pg_stat_activity WHERE application_name = 'onceward' AND pid <> pg_backend_pid()"
        return [pid for (pid,) in connection.execute(query)]


def plan(url: str, filters: dict[str, str], limit: int) -> list[str]:
    """Of the very statement that the gateway runs for this list."""
    dialect, lines = database_at(url).dialect, list[str]()
    with _connected(url) as connection:
        explain = "EXPLAIN QUERY PLAN" if isinstance(connection, sqlite3.Connection) else "EXPLAIN ANALYZE"

        class Explaining(Transaction):
            def rows(self, statement: Statement, /, **parameters: Any) -> list[Row]:
                sql, values = statement.bind(dialect, parameters)
                lines.extend(row[-1] for row in connection.execute(f"{explain} {sql}", values))
                return []

        equal = {name: value for name, value in filters.items() if name != "run"}
        run = (
            dict(connection.execute("SELECT name, id FROM runs").fetchall())[filters["run"]]
            if "run" in filters
            else None
        )
        queries.list_operations(Explaining(connection.cursor(), dialect, 0, Keyring()), equal, run, queries.Page(limit))
    return lines

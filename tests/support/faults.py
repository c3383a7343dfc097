"""Real trouble with a real ledger, on either database."""

import asyncio
import contextlib
import sqlite3

from gateway.config.fields import SQLITE_PREFIX


def connect(ledger_url):
    """A connection of the test's own, which commits each statement."""
    if ledger_url.startswith(SQLITE_PREFIX):
        path = ledger_url.removeprefix(SQLITE_PREFIX)
        return contextlib.closing(sqlite3.connect(path, isolation_level=None, timeout=30, check_same_thread=False))
    import psycopg

    return psycopg.connect(ledger_url, autocommit=True)


def query(ledger_url, sql):
    with connect(ledger_url) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else None


@contextlib.asynccontextmanager
async def locked(ledger_url):
    """Another program holds a lock that keeps every writer out."""
    tables = "replicas, runs, operations, waiters"
    sql = "BEGIN IMMEDIATE" if ledger_url.startswith(SQLITE_PREFIX) else f"BEGIN; LOCK {tables} IN EXCLUSIVE MODE"
    with connect(ledger_url) as connection:
        await asyncio.to_thread(connection.execute, sql)
        yield
        connection.execute("ROLLBACK")


def lose_acknowledgement(gateway, of):
    """The next commit that includes the transaction `of` goes through, and then its connection breaks."""
    database, writer = gateway.ledger.database, gateway.ledger._writer
    lost = []

    class Connection:
        def __init__(self, real):
            self._real = real

        def __getattr__(self, name):
            return getattr(self._real, name)

        def commit(self):
            self._real.commit()
            if lost == ["due"]:
                lost[0] = "lost"
                raise database.error("the connection broke before the commit was acknowledged")

    def watched(*arguments, **options):
        if not lost:
            lost.append("due")
            writer._connection = Connection(writer._connection)
        return of(*arguments, **options)

    return watched, lost

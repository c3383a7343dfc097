"""Runs queries on a few pooled connections, beside the writer."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sqlalchemy.engine import Connection, Engine

from gateway.db.database import Database
from gateway.db.sql import Transaction

_T = TypeVar("_T")

_THREADS = 4
_STEPS_BETWEEN_LOOKS_AT_THE_TIME = 5_000_000


class Reader:
    """SQLite's driver blocks, so each of its queries runs whole in a thread. PostgreSQL's waits on the event loop."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._engine = database.reading_engine()
        self._threads: ThreadPoolExecutor | None = None

    async def read(self, query: Callable[[Transaction], _T], seconds: float) -> _T:
        """Raises TimeoutError, SQLAlchemyError, or the driver's error."""
        async with asyncio.timeout(seconds):
            if isinstance(self._engine, Engine):
                self._threads = self._threads or ThreadPoolExecutor(_THREADS, "ledger-reader")
                deadline = time.monotonic() + seconds
                return await asyncio.wrap_future(self._threads.submit(self._ask_until, self._engine, query, deadline))
            async with self._engine.connect() as connection:
                return await connection.run_sync(self._ask, query)

    def _ask_until(self, engine: Engine, query: Callable[[Transaction], _T], deadline: float) -> _T:
        with engine.connect() as connection:
            if isinstance(driver := connection.connection.driver_connection, sqlite3.Connection):
                # A query that nobody waits for any more must give its thread back.
                driver.set_progress_handler(lambda: time.monotonic() > deadline, _STEPS_BETWEEN_LOOKS_AT_THE_TIME)
            return self._ask(connection, query)

    def _ask(self, connection: Connection, query: Callable[[Transaction], _T]) -> _T:
        # The pools do not roll back, because they log an error when a connection has just been cut.
        try:
            try:
                return query(self._database.begin_read(connection.connection.cursor()))
            finally:
                connection.connection.rollback()
        except (self._database.error, asyncio.CancelledError):
            connection.invalidate()
            raise

    async def close(self) -> None:
        """A later query opens new connections."""
        if threads := self._threads:
            self._threads = None
            threads.shutdown(wait=False)
        if isinstance(self._engine, Engine):
            self._engine.dispose()
        else:
            await self._engine.dispose()

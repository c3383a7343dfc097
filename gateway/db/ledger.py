"""The event loop's door to the ledger. Changes and questions are plain functions of a transaction."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy.engine import Connection
from sqlalchemy.exc import SQLAlchemyError

from gateway.config.config import SQLITE_PREFIX
from gateway.db.database import BadLedger, Database, LedgerUnavailable
from gateway.db.sql import Keyring, Transaction
from gateway.db.sqlite import Sqlite
from gateway.db.writer import Job, Writer, time_now
from gateway.times import Clock, system_clock, uptime

_T = TypeVar("_T")

PATIENCE_SECONDS = 6


def database_at(url: str, keys: Iterable[str] = (), clock: Clock | None = None) -> Database:
    """With no clock, the time is the database's. Raises BadLedger."""
    if url.startswith(SQLITE_PREFIX):
        return Sqlite(Path(url.removeprefix(SQLITE_PREFIX)), clock or system_clock, Keyring(keys))
    try:
        from gateway.db.postgres import Postgres
    except ImportError:
        raise BadLedger('a PostgreSQL ledger needs the postgres extra: pip install ".[postgres]"') from None
    return Postgres(url, Keyring(keys), clock)


class Ledger:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._loop = asyncio.get_running_loop()
        self._writer = Writer(database)
        self._reader = database.reading_engine()
        self._closed = False
        self._readings: set[asyncio.Future[Any]] = set()

    def keep_time(self) -> None:
        self.database.keep_time()

    def now(self) -> int:
        return time_now(self.database)

    async def write(
        self,
        work: Callable[[Transaction], _T],
        locks: Iterable[bytes] = (),
        *,
        first: bool = False,
        brief: bool = False,
    ) -> _T:
        """Returns once the change is durable. Raises LedgerUnavailable.

        `work` takes its own locks. Naming them here lets a group take them all at once, and so not deadlock.
        `brief` is for the few lookups and changes that calls wait on. The other ways of writing take only such work.
        """
        done: asyncio.Future[_T] = self._loop.create_future()
        job = Job(work, locks, done, first=first, brief=brief)
        if not self._writer.submit(job):
            raise LedgerUnavailable("too many changes are waiting")
        timer = self._loop.call_later(PATIENCE_SECONDS, self._give_up, job)
        try:
            return await done
        except LedgerUnavailable as error:
            if error.advice and isinstance(self.database, Sqlite):
                # Closed much later, they could checkpoint a stale WAL over what another gateway has written by then.
                await self._close_readers()
                self.database.disconnect()
            raise
        finally:
            timer.cancel()

    def _give_up(self, job: Job) -> None:
        if job.done and not job.done.done():
            job.done.set_exception(LedgerUnavailable("it did not answer", in_doubt=not self._writer.abandon(job)))

    def write_with_retry(self, work: Callable[[Transaction], _T], locks: Iterable[bytes] = ()) -> asyncio.Future[_T]:
        """A change that outlasts an outage. Applying it twice must be harmless."""
        done: asyncio.Future[_T] = self._loop.create_future()
        if not self._writer.submit(Job(work, locks, done, persistent=True)):
            done.cancel()
        return done

    def write_later(
        self, work: Callable[[Transaction], object], locks: Iterable[bytes] = (), *, retry: bool = False
    ) -> None:
        """A change that rides with the next commit. Unless `retry`, an outage drops it."""
        self._writer.submit(Job(work, locks, persistent=retry, unhurried=True))

    def write_deferred(self, work: Callable[[Transaction], _T], locks: Iterable[bytes] = ()) -> asyncio.Future[_T]:
        """Like `later`, for one who needs to know when it is over."""
        done: asyncio.Future[_T] = self._loop.create_future()
        if not self._writer.submit(Job(work, locks, done, unhurried=True)):
            done.cancel()
        return done

    async def flush(self) -> None:
        """Commits what `later` has queued. Raises LedgerUnavailable."""
        await self.write(lambda tx: None)

    async def read(self, question: Callable[[Transaction], _T]) -> _T:
        """Raises LedgerUnavailable."""
        if isinstance(self.database, Sqlite) and (advice := self.database.displaced):
            raise LedgerUnavailable(advice, advice=advice)
        # A caller that hangs up in the middle of a query would cost its connection.
        reading = asyncio.ensure_future(self._read(self._dated(question)))
        self._readings.add(reading)
        reading.add_done_callback(self._read_ended)
        return await asyncio.shield(reading)

    async def read_inline(self, question: Callable[[Transaction], _T]) -> _T:
        """`read`, for a few lookups by index. Handing each to a thread would cost an embedded database far more."""
        if isinstance(self.database, Sqlite) and not self._closed:
            with contextlib.suppress(self.database.error):
                return self.database.read_inline(self._dated(question))
        return await self.read(question)

    def _dated(self, question: Callable[[Transaction], _T]) -> Callable[[Transaction], _T]:
        if (clock := self.database.steady_clock) is None:
            return question
        asked = uptime()

        def dated(tx: Transaction) -> _T:
            tx.now = clock.time_at(tx.now, asked)
            return question(tx)

        return dated

    def _read_ended(self, reading: asyncio.Future[Any]) -> None:
        self._readings.discard(reading)
        if not reading.cancelled():
            reading.exception()

    async def _read(self, question: Callable[[Transaction], _T]) -> _T:
        def ask(connection: Connection) -> _T:
            # The pools do not roll back, because they log an error when a connection has just been cut.
            try:
                try:
                    return question(self.database.reading(connection.connection.cursor()))
                finally:
                    connection.connection.rollback()
            except (self.database.error, asyncio.CancelledError):
                connection.invalidate()
                raise

        try:
            async with asyncio.timeout(PATIENCE_SECONDS), self._reader.connect() as connection:
                return await connection.run_sync(ask)
        except (self.database.error, SQLAlchemyError, TimeoutError) as error:
            raise LedgerUnavailable(type(error).__name__) from None

    async def aclose(self) -> None:
        self._closed = True
        await self._writer.close(PATIENCE_SECONDS)
        await self._close_readers()
        self.database.close()

    async def _close_readers(self) -> None:
        await asyncio.gather(*self._readings, return_exceptions=True)
        await self._reader.dispose()

"""Reads and writes the ledger from the event loop. A change or a query is a plain function of a transaction.

`Ledger` queues each change as a job for `db/writer.py`.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy.exc import SQLAlchemyError

from gateway.config.fields import SQLITE_PREFIX
from gateway.db.clock import LedgerClock
from gateway.db.database import BadLedger, Database, LedgerUnavailable
from gateway.db.keyring import Keyring
from gateway.db.reader import Reader
from gateway.db.sql import Transaction
from gateway.db.sqlite import Sqlite
from gateway.db.writer import CommitHooks, Job, Preload, Writer
from gateway.times import Clock, system_clock, uptime

_T = TypeVar("_T")

TIMEOUT_SECONDS = 6
"""How long a read or a write may take before the ledger counts as unavailable."""


def database_at(url: str, keys: Iterable[str] = (), clock: Clock | None = None) -> Database:
    """With no `clock`, the time is the database's. Raises BadLedger."""
    if url.startswith(SQLITE_PREFIX):
        return Sqlite(Path(url.removeprefix(SQLITE_PREFIX)), clock or system_clock, Keyring(keys))
    try:
        from gateway.db.postgres import Postgres
    except ImportError:
        raise BadLedger('a PostgreSQL ledger needs the postgres extra: pip install ".[postgres]"') from None
    return Postgres(url, clock or system_clock, Keyring(keys))


class Ledger:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._loop = asyncio.get_running_loop()
        self._clock = LedgerClock(database)
        self._writer = Writer(database, self._clock)
        self._reader = Reader(database)
        self._reads: set[asyncio.Future[Any]] = set()
        self._closed = False

    def keep_time(self) -> None:
        """From the next write on, cancels steps of the wall clock."""
        self._clock.start()

    def now(self) -> int:
        return self._clock.now()

    def set_idle_test(self, loop_is_idle: Callable[[], bool]) -> None:
        """The writer calls it on its own thread, to choose where a change runs. A wrong answer only costs time."""
        self._writer.loop_is_idle = loop_is_idle

    def set_commit_hooks(self, hooks: CommitHooks) -> None:
        self._writer.hooks = hooks

    async def write(
        self,
        work: Callable[[Transaction], _T],
        locks: Iterable[bytes] = (),
        *,
        first: bool = False,
        brief: bool = False,
        preload: Preload | None = None,
    ) -> _T:
        """Returns once the change is durable. Raises LedgerUnavailable.

        `work` takes its own locks. Naming them here too lets a group take them all at once, which avoids deadlocks.
        `first`, `brief` and `preload` are explained in `Job`. Only brief work is batched, and the other write
        methods take no other.
        """
        done: asyncio.Future[_T] = self._loop.create_future()
        job = Job(work, locks, done, first=first, brief=brief, batched=brief, preload=preload)
        if not self._writer.submit(job):
            raise LedgerUnavailable("too many changes are waiting")
        timer = self._loop.call_later(TIMEOUT_SECONDS, self._time_out, job)
        try:
            return await done
        except LedgerUnavailable as error:
            if error.advice and isinstance(self.database, Sqlite):
                # If closed much later, a connection could checkpoint its stale WAL over another gateway's commits.
                await self._close_readers()
                self.database.disconnect()
            raise
        finally:
            timer.cancel()

    def _time_out(self, job: Job) -> None:
        if job.done and not job.done.done():
            job.done.set_exception(LedgerUnavailable("it did not answer", in_doubt=not self._writer.abandon(job)))

    def write_with_retry(self, work: Callable[[Transaction], _T], locks: Iterable[bytes] = ()) -> asyncio.Future[_T]:
        """Keeps trying the change through an outage. Applying the change twice must be harmless."""
        done: asyncio.Future[_T] = self._loop.create_future()
        if not self._writer.submit(Job(work, locks, done, persistent=True)):
            done.cancel()
        return done

    def write_later(
        self, work: Callable[[Transaction], object], locks: Iterable[bytes] = (), *, retry: bool = False
    ) -> None:
        """Adds the change to the next commit. Without `retry`, an outage drops the change."""
        self._writer.submit(Job(work, locks, persistent=retry, deferred=True))

    def write_deferred(
        self, work: Callable[[Transaction], _T], locks: Iterable[bytes] = (), preload: Preload | None = None
    ) -> asyncio.Future[_T]:
        """Like `write_later`, for a caller that needs the result."""
        done: asyncio.Future[_T] = self._loop.create_future()
        if not self._writer.submit(Job(work, locks, done, deferred=True, preload=preload)):
            done.cancel()
        return done

    async def flush(self) -> None:
        """Commits every queued change. Raises LedgerUnavailable."""
        await self.write(lambda tx: None, brief=True)

    async def read(self, query: Callable[[Transaction], _T]) -> _T:
        """Raises LedgerUnavailable."""
        if isinstance(self.database, Sqlite) and (advice := self.database.loss_advice):
            raise LedgerUnavailable(advice, advice=advice)
        # Shielded, because cancelling a query midway would cost its connection.
        read = asyncio.ensure_future(self._read(self._with_ledger_time(query)))
        self._reads.add(read)
        read.add_done_callback(self._read_ended)
        return await asyncio.shield(read)

    async def read_inline(self, query: Callable[[Transaction], _T]) -> _T:
        """Like `read`, for a few lookups by index. On SQLite they cost far less than a handover to a thread."""
        if isinstance(self.database, Sqlite) and not self._closed:
            with contextlib.suppress(self.database.error):
                return self.database.read_inline(self._with_ledger_time(query))
        return await self.read(query)

    def _with_ledger_time(self, query: Callable[[Transaction], _T]) -> Callable[[Transaction], _T]:
        uptime_before = uptime()

        def dated(tx: Transaction) -> _T:
            tx.now = self._clock.time_at(tx.now, uptime_before)
            return query(tx)

        return dated

    def _read_ended(self, read: asyncio.Future[Any]) -> None:
        self._reads.discard(read)
        if not read.cancelled():
            read.exception()

    async def _read(self, query: Callable[[Transaction], _T]) -> _T:
        try:
            return await self._reader.read(query, TIMEOUT_SECONDS)
        except (self.database.error, SQLAlchemyError, TimeoutError) as error:
            raise LedgerUnavailable(type(error).__name__) from None

    async def aclose(self) -> None:
        self._closed = True
        await self._writer.close(TIMEOUT_SECONDS)
        await self._close_readers()
        self._writer.hooks.close()
        self.database.close()

    async def _close_readers(self) -> None:
        await asyncio.gather(*self._reads, return_exceptions=True)
        await self._reader.close()

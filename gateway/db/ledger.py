"""Reads and writes the ledger from the event loop. A change or a query is a plain function of a transaction.

`Ledger` queues each change as a job. One thread, the `Writer`, commits the waiting jobs as a group.
"""

import asyncio
import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct
from sqlalchemy.engine import Connection
from sqlalchemy.exc import SQLAlchemyError

from gateway.config.fields import SQLITE_PREFIX
from gateway.db.clock import LedgerClock
from gateway.db.database import BadLedger, Database, LedgerUnavailable
from gateway.db.sql import Keyring, Raced, Transaction
from gateway.db.sqlite import Sqlite
from gateway.telemetry import logs
from gateway.times import Clock, system_clock, uptime

_T = TypeVar("_T")

TIMEOUT_SECONDS = 6
"""How long a read or a write may take before the ledger counts as unavailable."""
_MAX_QUEUED = 20_000
_DEFER_SECONDS = 0.05
_OUTAGE_PAUSE_SECONDS = 0.2
_LOOP_SECONDS = 0.1
_RERUNS = 5


def database_at(url: str, keys: Iterable[str] = (), clock: Clock | None = None) -> Database:
    """With no `clock`, the time is the database's. Raises BadLedger."""
    if url.startswith(SQLITE_PREFIX):
        return Sqlite(Path(url.removeprefix(SQLITE_PREFIX)), clock or system_clock, Keyring(keys))
    try:
        from gateway.db.postgres import Postgres
    except ImportError:
        raise BadLedger('a PostgreSQL ledger needs the postgres extra: pip install ".[postgres]"') from None
    return Postgres(url, clock or system_clock, Keyring(keys))


class CommitHooks:
    """What the writer calls around each transaction. A replica overrides these to notice lost commits."""

    def before_jobs(self, tx: Transaction) -> Callable[[], None] | None:
        """If this returns a function, `tx` is committed with no job in it, and then the function is called."""
        return None

    def after_commit(self, at: int) -> None:
        """Called before any job's caller learns of the commit."""

    def close(self) -> None:
        """Called when the ledger is closed."""


class Job(Struct, eq=False):
    """One change. `work` may be run more than once, so it must change nothing but the database."""

    work: Callable[[Transaction], Any]
    locks: Iterable[bytes] = ()
    done: asyncio.Future[Any] | None = None
    persistent: bool = False
    """The job is kept through an outage and run again, even if its commit may have gone through."""
    deferred: bool = False
    """The job waits a short while for another job's commit, before it causes one of its own."""
    first: bool = False
    """The job goes to the front of the queue."""
    brief: bool = True
    """The work is bounded and short, so it may run on the event loop."""
    started: bool = False
    abandoned: bool = False
    failures: int = 0


class Ledger:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._loop = asyncio.get_running_loop()
        self._clock = LedgerClock(database)
        self._writer = Writer(database, self._clock)
        self._reader = database.reading_engine()
        self._reads: set[asyncio.Future[Any]] = set()
        self._closed = False

    def keep_time(self) -> None:
        """From the next write on, cancels steps of the wall clock."""
        self._clock.start()

    def now(self) -> int:
        return self._clock.now()

    def set_commit_hooks(self, hooks: CommitHooks) -> None:
        self._writer.hooks = hooks

    async def write(
        self,
        work: Callable[[Transaction], _T],
        locks: Iterable[bytes] = (),
        *,
        first: bool = False,
        brief: bool = False,
    ) -> _T:
        """Returns once the change is durable. Raises LedgerUnavailable.

        `work` takes its own locks. Naming them here too lets a group take them all at once, which avoids deadlocks.
        `first` and `brief` are explained in `Job`. The other write methods take only brief work.
        """
        done: asyncio.Future[_T] = self._loop.create_future()
        job = Job(work, locks, done, first=first, brief=brief)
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

    def write_deferred(self, work: Callable[[Transaction], _T], locks: Iterable[bytes] = ()) -> asyncio.Future[_T]:
        """Like `write_later`, for a caller that needs the result."""
        done: asyncio.Future[_T] = self._loop.create_future()
        if not self._writer.submit(Job(work, locks, done, deferred=True)):
            done.cancel()
        return done

    async def flush(self) -> None:
        """Commits every queued change. Raises LedgerUnavailable."""
        await self.write(lambda tx: None)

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
        def ask(connection: Connection) -> _T:
            # The pools do not roll back, because they log an error when a connection has just been cut.
            try:
                try:
                    return query(self.database.begin_read(connection.connection.cursor()))
                finally:
                    connection.connection.rollback()
            except (self.database.error, asyncio.CancelledError):
                connection.invalidate()
                raise

        try:
            async with asyncio.timeout(TIMEOUT_SECONDS), self._reader.connect() as connection:
                return await connection.run_sync(ask)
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
        await self._reader.dispose()


class _JobFailed(Exception):
    def __init__(self, job: Job, error: Exception) -> None:
        self.job, self.error = job, error


class Writer:
    """The one thread that writes to the ledger."""

    def __init__(self, database: Database, clock: LedgerClock) -> None:
        self.hooks = CommitHooks()
        self._database = database
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Job] = deque()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._commit_now = False
        self._closing = False
        self._down = False
        self._advice: str | None = None
        self._connection: Any = None
        self._thread = threading.Thread(target=self._serve, name="ledger-writer", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> bool:
        """Jobs commit in the order of submission, except for `first` ones. Returns False if the queue is full."""
        with self._lock:
            if self._closing or (len(self._queue) >= _MAX_QUEUED and not job.persistent):
                return False
            wake = not self._queue or not (job.deferred or self._commit_now)
            self._commit_now |= not job.deferred
            (self._queue.appendleft if job.first else self._queue.append)(job)
            if wake:
                self._changed.notify()
        return True

    def abandon(self, job: Job) -> bool:
        """Returns True if the job has not started, and so never will."""
        with self._changed:
            job.abandoned = True
            return not job.started

    async def close(self, seconds: float) -> None:
        """Commits the queued jobs, if the database is up."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        await asyncio.to_thread(self._thread.join, seconds)

    def _serve(self) -> None:
        while (group := self._next_group()) is not None:
            if group:
                self._commit(group)
        self._disconnect()

    def _next_group(self) -> list[Job] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closing)
            self._changed.wait_for(lambda: self._commit_now or self._closing, _DEFER_SECONDS)
            return self._take(self._database.max_group_size) if self._queue else None

    def _take(self, limit: int, *, only_brief: bool = False) -> list[Job]:
        taken: list[Job] = []
        while self._queue and len(taken) < limit and (self._queue[0].brief or not only_brief):
            job = self._queue.popleft()
            job.started = True
            if not job.abandoned:
                taken.append(job)
        self._commit_now = bool(self._queue)
        return taken

    def _commit(self, group: list[Job]) -> None:
        reconnected = False
        while group:
            was_connected, committing = self._connection is not None, False
            try:
                tx = self._begin(group)
                results = self._run(tx, group)
                committing = True
                self._connection.commit()
            except _JobFailed as failure:
                self._roll_back()
                group = self._jobs_to_rerun(group, failure)
            except Exception as error:
                stale = was_connected and self._database.is_broken(self._connection)
                if isinstance(self._database, Sqlite) and self._connection is not None:
                    # While the error refers to a cursor, closing alone would keep the file locked against everyone.
                    self._roll_back()
                self._disconnect()
                # A connection that went stale while idle says nothing about the database as it is now.
                if committing or reconnected or not stale:
                    return self._fail_all(group, error, in_doubt=committing)
                reconnected = True
            else:
                self.hooks.after_commit(tx.now)
                if self._down:
                    self._down, self._advice = False, None
                    logs.info("ledger_available", ledger=self._database.name)
                return self._report(list(zip(group, results, strict=True)))
        return None

    def _begin(self, group: list[Job]) -> Transaction:
        """Begins a transaction, after the clock and the hooks have committed whatever they need to."""
        self._connection = self._connection or self._database.connect()
        with self._blaming(group[0]):
            while True:
                uptime_before = uptime()
                tx = self._database.begin(self._connection, (name for job in group for name in job.locks))
                on_commit = [self._clock.date_write(tx, uptime_before), self.hooks.before_jobs(tx)]
                if not any(on_commit):
                    return tx
                # Committed alone, so that no job's failure can undo it.
                self._connection.commit()
                for action in filter(None, on_commit):
                    action()

    def _run(self, tx: Transaction, group: list[Job]) -> list[Any]:
        if not (isinstance(self._database, Sqlite) and all(job.brief for job in group)):
            return self._work(tx, group)

        def with_latecomers() -> list[Any]:
            # Jobs that came while the transaction began share its commit, since SQLite has no locks to take first.
            with self._lock:
                group.extend(self._take(self._database.max_group_size - len(group), only_brief=True))
            tx.now = self._clock.now()
            return self._work(tx, group)

        return self._on_the_loop(with_latecomers)

    def _work(self, tx: Transaction, group: list[Job]) -> list[Any]:
        results = []
        for job in group:
            with self._blaming(job):
                results.append(job.work(tx))
        return results

    @contextlib.contextmanager
    def _blaming(self, job: Job) -> Generator[None]:
        """Attributes any error but an outage to this job."""
        try:
            yield
        except Exception as error:
            if self._database.is_outage(error):
                raise
            raise _JobFailed(job, error) from error

    def _on_the_loop(self, work: Callable[[], list[Any]]) -> list[Any]:
        """Runs `work` on the event loop, and leaves to this thread only the waits for the lock and for the disk.

        On this thread, each statement would hand the GIL to the loop and back, which costs more than the statement.
        """
        turn = threading.Lock()
        ended: queue.SimpleQueue[list[Any] | Exception] = queue.SimpleQueue()

        def run() -> None:
            if turn.acquire(blocking=False):
                outcome: list[Any] | Exception = Raced()
                try:
                    outcome = work()
                except Exception as error:
                    outcome = error
                finally:
                    ended.put(outcome)

        with contextlib.suppress(RuntimeError):  # The event loop has closed.
            self._loop.call_soon_threadsafe(run)
        try:
            outcome = ended.get(timeout=_LOOP_SECONDS)
        except queue.Empty:
            # A stuck event loop must not keep other processes waiting for the database's lock.
            outcome = work() if turn.acquire(blocking=False) else ended.get()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _jobs_to_rerun(self, group: list[Job], failure: _JobFailed) -> list[Job]:
        """Returns the jobs to run again. The failed job is among them only if it lost a race, and has tries left."""
        job, error = failure.job, failure.error
        if isinstance(error, Raced | self._database.error):
            job.failures += 1
            if job.failures < (_RERUNS * 20 if job.persistent else _RERUNS):
                return group
            logs.fault("ledger_change_failed", error)
            error = LedgerUnavailable(type(error).__name__)
        elif job.done is None:
            logs.fault("ledger_change_failed", error)
        self._report([(job, error)])
        return [other for other in group if other is not job]

    def _fail_all(self, group: list[Job], error: Exception, *, in_doubt: bool) -> None:
        cause = str(error).strip().partition("\n")[0]
        if not self._down:
            self._down = True
            logs.warning("ledger_unavailable", ledger=self._database.name, cause=cause)
        if (advice := self._database.advice_if_lost(error)) and advice != self._advice:
            logs.warning("ledger_in_doubt", ledger=self._database.name, advice=advice)
        self._advice = advice
        with self._changed:
            # The jobs behind this group would wait just as long, and then fail in the same way.
            behind = list(self._queue)
            self._queue = deque(job for job in group + behind if job.persistent and not self._closing)
            self._commit_now = bool(self._queue)
        failed = [(job, LedgerUnavailable(cause, in_doubt=in_doubt, advice=advice)) for job in group]
        failed += [(job, LedgerUnavailable(cause, advice=advice)) for job in behind]
        self._report([(job, error) for job, error in failed if not job.persistent])
        time.sleep(_OUTAGE_PAUSE_SECONDS)

    def _report(self, outcomes: list[tuple[Job, Any]]) -> None:
        if awaited := [(job.done, outcome) for job, outcome in outcomes if job.done is not None]:
            with contextlib.suppress(RuntimeError):  # The event loop has closed.
                self._loop.call_soon_threadsafe(_resolve, awaited)

    def _roll_back(self) -> None:
        try:
            self._connection.rollback()
        except self._database.error:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._connection is not None:
            with contextlib.suppress(self._database.error):
                self._connection.close()
            self._connection = None


def _resolve(outcomes: list[tuple[asyncio.Future[Any], Any]]) -> None:
    for future, outcome in outcomes:
        if future.done():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)

"""The one thread that writes to the ledger, committing in groups."""

import asyncio
import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any

from msgspec import Struct

from gateway.db.database import Database, LedgerUnavailable
from gateway.db.sql import Raced, Transaction
from gateway.db.sqlite import Sqlite
from gateway.telemetry import logs
from gateway.times import uptime

_MOST_QUEUED = 20_000
_UNHURRIED_SECONDS = 0.05
_OUTAGE_PAUSE_SECONDS = 0.2
_LOOP_SECONDS = 0.1
_RERUNS = 5


_Endings = queue.SimpleQueue[list[Any] | Exception]


class Job(Struct, eq=False):
    """`work` may be run more than once, so it must change nothing but the database."""

    work: Callable[[Transaction], Any]
    locks: Iterable[bytes] = ()
    done: asyncio.Future[Any] | None = None
    persistent: bool = False
    """Kept through an outage and tried again, even when its commit may have gone through."""
    unhurried: bool = False
    """It rides with the next commit, and causes one only after a while."""
    first: bool = False
    """It goes ahead of the queue."""
    brief: bool = True
    """It is bounded and short, and so may hold up the event loop."""
    started: bool = False
    abandoned: bool = False
    failures: int = 0


class _JobFailed(Exception):
    def __init__(self, job: Job, error: Exception) -> None:
        self.job, self.error = job, error


class Writer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Job] = deque()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._hurry = False
        self._closing = False
        self._down = False
        self._advice: str | None = None
        self._connection: Any = None
        self._thread = threading.Thread(target=self._serve, name="ledger-writer", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> bool:
        """But for `first`, jobs commit in the order of submission. False if too many are waiting."""
        with self._lock:
            if self._closing or (len(self._queue) >= _MOST_QUEUED and not job.persistent):
                return False
            wake = not self._queue or not (job.unhurried or self._hurry)
            self._hurry |= not job.unhurried
            (self._queue.appendleft if job.first else self._queue.append)(job)
            if wake:
                self._changed.notify()
        return True

    def abandon(self, job: Job) -> bool:
        """True if the job has not begun, and now never will."""
        with self._changed:
            job.abandoned = True
            return not job.started

    async def close(self, seconds: float) -> None:
        """Commits what is queued, if the database lets it."""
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
            self._changed.wait_for(lambda: self._hurry or self._closing, _UNHURRIED_SECONDS)
            return self._take(self._database.group) if self._queue else None

    def _take(self, most: int, *, only_brief: bool = False) -> list[Job]:
        taken: list[Job] = []
        while self._queue and len(taken) < most and (self._queue[0].brief or not only_brief):
            job = self._queue.popleft()
            job.started = True
            if not job.abandoned:
                taken.append(job)
        self._hurry = bool(self._queue)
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
                group = self._without_culprit(group, failure)
            except Exception as error:
                stale = was_connected and self._database.is_broken(self._connection)
                self._disconnect()
                # A connection that went stale while idle says nothing about the database as it is now.
                if committing or reconnected or not stale:
                    return self._outage(group, error, in_doubt=committing)
                reconnected = True
            else:
                if continuity := self._database.continuity:
                    continuity.committed(tx.now)
                if self._down:
                    self._down, self._advice = False, None
                    logs.info("ledger_available", ledger=self._database.name)
                return self._settle(list(zip(group, results, strict=True)))
        return None

    def _begin(self, group: list[Job]) -> Transaction:
        """Begins a transaction whose time is steady, on a ledger that has been checked for forgotten commits."""
        database = self._database
        self._connection = self._connection or database.connect()
        clock, continuity = database.steady_clock, database.continuity
        with self._blaming(group[0]):
            while True:
                asked = uptime()
                tx = database.begin(self._connection, (name for member in group for name in member.locks))
                unset = clock is not None and clock.needs_setting(tx.now, asked)
                tx.now = clock.time_at(tx.now, asked) if clock else tx.now
                on_commit = [clock.set(tx, database.wall_clock)] if clock and unset else []
                if continuity and not continuity.count(tx, database.server):
                    on_commit.append(continuity.audit(tx, database))
                if not on_commit:
                    return tx
                # By itself, so that no job's failure can undo it.
                self._connection.commit()
                for action in on_commit:
                    action()

    def _run(self, tx: Transaction, group: list[Job]) -> list[Any]:
        database = self._database
        if not (isinstance(database, Sqlite) and all(job.brief for job in group)):
            return self._work(tx, group)

        def on_the_loop() -> list[Any]:
            # What came while the transaction began shares its commit, since SQLite has no locks to take first.
            with self._lock:
                group.extend(self._take(database.group - len(group), only_brief=True))
            tx.now = time_now(database)
            return self._work(tx, group)

        return self._on_the_loop(on_the_loop)

    def _work(self, tx: Transaction, group: list[Job]) -> list[Any]:
        results = []
        for job in group:
            with self._blaming(job):
                results.append(job.work(tx))
        return results

    @contextlib.contextmanager
    def _blaming(self, job: Job) -> Generator[None]:
        try:
            yield
        except Exception as error:
            if self._database.is_outage(error):
                raise
            raise _JobFailed(job, error) from error

    def _on_the_loop(self, work: Callable[[], list[Any]]) -> list[Any]:
        """This thread keeps what waits, for the lock and for the disk. Here, each statement would hand the
        interpreter to the loop and back, which costs more than the statement does.
        """
        turn, ended = threading.Lock(), _Endings()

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
            # Other processes are waiting for the lock, so a loop that is stuck does not keep it.
            outcome = work() if turn.acquire(blocking=False) else ended.get()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _without_culprit(self, group: list[Job], failure: _JobFailed) -> list[Job]:
        """One job's failure is not the group's. One that lost a race gets a few more tries."""
        job, error = failure.job, failure.error
        if isinstance(error, Raced | self._database.error):
            job.failures += 1
            if job.failures < (_RERUNS * 20 if job.persistent else _RERUNS):
                return group
            logs.fault("ledger_change_failed", error)
            error = LedgerUnavailable(type(error).__name__)
        elif job.done is None:
            logs.fault("ledger_change_failed", error)
        self._settle([(job, error)])
        return [other for other in group if other is not job]

    def _outage(self, group: list[Job], error: Exception, *, in_doubt: bool) -> None:
        cause = str(error).strip().partition("\n")[0]
        if not self._down:
            self._down = True
            logs.warning("ledger_unavailable", ledger=self._database.name, cause=cause)
        if (advice := self._database.advice_on(error)) and advice != self._advice:
            logs.warning("ledger_in_doubt", ledger=self._database.name, advice=advice)
        self._advice = advice
        with self._changed:
            # What queued up behind this group would only wait as long again to fail in the same way.
            behind = list(self._queue)
            self._queue = deque(job for job in group + behind if job.persistent and not self._closing)
            self._hurry = bool(self._queue)
        failed = [(job, LedgerUnavailable(cause, in_doubt=in_doubt, advice=advice)) for job in group]
        failed += [(job, LedgerUnavailable(cause, advice=advice)) for job in behind]
        self._settle([(job, error) for job, error in failed if not job.persistent])
        time.sleep(_OUTAGE_PAUSE_SECONDS)

    def _settle(self, outcomes: list[tuple[Job, Any]]) -> None:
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


def time_now(database: Database) -> int:
    """The ledger's time, without asking the database."""
    clock, asked = database.steady_clock, uptime()
    return clock.time_at(database.clock(), asked) if clock else database.clock()


def _resolve(outcomes: list[tuple[asyncio.Future[Any], Any]]) -> None:
    for future, outcome in outcomes:
        if future.done():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)

"""The one thread that writes to the ledger. It commits the waiting jobs as a group."""

import asyncio
import contextlib
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from msgspec import Struct

from gateway.db.clock import LedgerClock
from gateway.db.database import Database, LedgerUnavailable
from gateway.db.sql import Raced, Transaction, WrongGuess
from gateway.db.sqlite import Sqlite
from gateway.telemetry import logs
from gateway.times import uptime

_MAX_QUEUED = 20_000
_MAX_GROUP = 128
_DEFER_SECONDS = 0.05
_OUTAGE_PAUSE_SECONDS = 0.2
_LOOP_SECONDS = 0.1
_RERUNS = 5

Preload = tuple[Callable[[Transaction, list[Any]], None], Any]
"""A function that reads ahead for all the jobs of a group that name it, and what this job needs it to read."""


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
    batched: bool = True
    """Its statements may be sent with other jobs', as `db/batch.py` explains. A wrong guess ends that."""
    preload: Preload | None = None
    started: bool = False
    abandoned: bool = False
    failures: int = 0


class _JobFailed(Exception):
    def __init__(self, job: Job, error: Exception) -> None:
        self.job, self.error = job, error


class Writer:
    """The one thread that writes to the ledger."""

    def __init__(self, database: Database, clock: LedgerClock) -> None:
        self.hooks = CommitHooks()
        self.loop_is_idle: Callable[[], bool] = lambda: False
        self._database = database
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Job] = deque()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._room = _MAX_GROUP
        """The size of the next group. It takes all its locks at once, so it should not be far more than will fit."""
        self._commit_now = False
        self._asleep = False
        """The thread waits with no timeout. Until then a deferred job need not wake it."""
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
            wake = self._asleep or not (job.deferred or self._commit_now)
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
            while not (
                self._changed.wait_for(lambda: self._commit_now or self._closing, _DEFER_SECONDS) or self._queue
            ):
                self._asleep = True
                self._changed.wait()
                self._asleep = False
            return self._take(self._room) if self._queue or not self._closing else None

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
                # The rest of the group is of no concern to this transaction, nor to its failure.
                group = self._put_back(group, len(results))
                committing = True
                self._connection.commit()
            except WrongGuess as wrong:
                self._roll_back()
                # Jobs that have not been tried guess no more either, since each could undo all this work again.
                for job in (*wrong.jobs, *group[group.index(wrong.last) + 1 :]):
                    job.batched = False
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

    def _put_back(self, group: list[Job], done: int) -> list[Job]:
        """Keeps the first `done` jobs. The others are the next to be taken, after any `first` ones."""
        rest = group[done:]
        # Twice what was done. A group that was done whole is no reason for a smaller one.
        self._room = min(max(2 * done, 0 if rest else self._room), _MAX_GROUP)
        if rest:
            with self._lock:
                for job in rest:
                    job.started = False
                waiting = [*rest, *self._queue]
                self._queue, self._commit_now = deque(sorted(waiting, key=lambda job: not job.first)), True
        return group[:done]

    def _begin(self, group: list[Job]) -> Transaction:
        """Begins a transaction, after the clock and the hooks have committed whatever they need to."""
        self._connection = self._connection or self._database.connect()
        try:
            while True:
                uptime_before = uptime()
                tx = self._database.begin(self._connection, (name for job in group for name in job.locks))
                anchored = self._clock.date_write(tx, uptime_before)
                tx.batch_for(group[0] if group[0].batched and not anchored else None)
                on_commit = [anchored, self.hooks.before_jobs(tx)]
                if not any(on_commit):
                    return tx
                tx.flush()
                # Committed alone, so that no job's failure can undo it.
                self._connection.commit()
                for action in filter(None, on_commit):
                    action()
        except Exception as error:
            self._blame(group[0], error)

    def _run(self, tx: Transaction, group: list[Job]) -> list[Any]:
        # A lone caller that waits for this group leaves the loop nothing to do.
        alone = self.loop_is_idle() and not all(job.deferred for job in group)
        if alone or not (isinstance(self._database, Sqlite) and all(job.brief for job in group)):
            return self._work(tx, group)

        def with_latecomers() -> list[Any]:
            # Jobs that came while the transaction began share its commit, since SQLite has no locks to take first.
            with self._lock:
                group.extend(self._take(_MAX_GROUP - len(group), only_brief=True))
            tx.now = self._clock.now()
            return self._work(tx, group)

        return self._on_the_loop(with_latecomers)

    def _work(self, tx: Transaction, group: list[Job]) -> list[Any]:
        """Gives the results of as many jobs as the transaction had room for."""
        results: list[Any] = []
        job, guessing = group[0], [job for job in group if job.batched]
        try:
            for load, wanted in _preloads(guessing).items():
                load(tx, wanted)
            for job in group:
                guessing = [job] if tx.batch_for(job if job.batched else None) else []
                results.append(job.work(tx))
                if tx.is_full:
                    break
            tx.flush()
        except Exception as error:
            self._blame(job, error, guessing)
        return results

    def _blame(self, job: Job, error: Exception, guessing: Sequence[Job] = ()) -> NoReturn:
        """Attributes any error but an outage to this job."""
        if isinstance(error, WrongGuess) or self._database.is_outage(error):
            raise error
        if guessing:
            # What goes on from a wrong guess may fail in any way.
            raise WrongGuess(guessing) from error
        raise _JobFailed(job, error) from error

    def _on_the_loop(self, work: Callable[[], list[Any]]) -> list[Any]:
        """Runs `work` on the event loop, and leaves to this thread only the waits for the lock and for the disk.

        On this thread, each statement would hand the GIL to a busy loop and back, which costs more than the statement.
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
            self._database.roll_back(self._connection)
        except self._database.error:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._connection is not None:
            with contextlib.suppress(self._database.error):
                self._connection.close()
            self._connection = None


def _preloads(group: list[Job]) -> dict[Callable[[Transaction, list[Any]], None], list[Any]]:
    wanted = defaultdict(list)
    for job in group:
        if job.preload:
            wanted[job.preload[0]].append(job.preload[1])
    return {load: keys for load, keys in wanted.items() if len(keys) > 1}


def _resolve(outcomes: list[tuple[asyncio.Future[Any], Any]]) -> None:
    for future, outcome in outcomes:
        if future.done():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)

"""The real schema on SQLite in memory, behind a ledger whose commits take time, fail and go unacknowledged."""

import contextlib
import functools
import sqlite3
import tempfile
from pathlib import Path

from gateway.db.clock import LedgerClock
from gateway.db.database import LedgerUnavailable
from gateway.db.keyring import Keyring
from gateway.db.ledger import Ledger
from gateway.db.migrate import migrate
from gateway.db.sqlite import Sqlite
from gateway.db.tables import metadata

_RETRY_SECONDS = 0.2


@functools.cache
def _migrated():
    """One connection serves every seed, since migrating and preparing statements cost more than a seed does."""
    memory = sqlite3.connect(":memory:", isolation_level=None, cached_statements=256)
    with tempfile.TemporaryDirectory() as folder:
        on_disk = Sqlite(Path(folder) / "ledger.db")
        migrate(on_disk)
        with contextlib.closing(on_disk.connect()) as connection:
            connection.backup(memory)
    memory.execute("PRAGMA foreign_keys = ON")
    return memory


class Storage(Sqlite):
    def __init__(self, clock, *, sees_exits, encrypted):
        """`sees_exits`: as on one machine, where a dead replica is known at once. Otherwise its lease must end."""
        self.keys = Keyring(["a key for the simulator"] if encrypted else [])
        super().__init__(Path("simulated"), clock, self.keys)
        self.connection = _migrated()
        self.down_until = 0
        self.stalled_until = 0
        self.exited = set()
        self._sees_exits = sees_exits
        self.connection.rollback()
        for table in reversed(metadata.sorted_tables):
            self.connection.execute(f"DELETE FROM {table.name}")

    def witness_folders(self):
        return []

    def register_replica(self, replica, on_loss):
        pass

    def has_exited(self, replica):
        return self._sees_exits and replica in self.exited

    @contextlib.contextmanager
    def transaction(self):
        """Rolled back unless the block commits it."""
        try:
            yield self.begin(self.connection, [])
        finally:
            self.connection.rollback()


class SimulatedLedger(Ledger):
    """The real write methods, over a writer with no thread."""

    def __init__(self, world, host):
        self.database = world.storage
        self._loop = host.process
        self._clock = LedgerClock(self.database)
        self._writer = _Writer(world, host)

    async def read(self, query):
        if self._loop.time() < self.database.down_until:
            raise LedgerUnavailable("it is down")
        with self.database.transaction() as tx:
            return query(tx)

    read_inline = read


class _Writer:
    """Keeps the real writer's contract: jobs commit in order and in groups, and persistent ones outlast a failure."""

    def __init__(self, world, host):
        self._world = world
        self._host = host
        self._queue = []
        self._busy = False

    def submit(self, job):
        self._queue.insert(0 if job.first else len(self._queue), job)
        self._wake()
        return True

    def abandon(self, job):
        job.abandoned = True
        return not job.started

    def _wake(self):
        if self._queue and not self._busy:
            self._busy = True
            # Whole milliseconds, so that replicas often commit at the same moment and the scheduler orders them.
            when = round(self._host.process.time() + self._world.random.choice((0.001, 0.002, 0.005, 0.05)), 3)
            self._host.process.call_at(when, self._take)

    def _take(self):
        group, self._queue = [job for job in self._queue if not job.abandoned], []
        for job in group:
            job.started = True
        if self._world.faults.strikes("commit stalls", self._host.name):
            storage, until = self._world.storage, self._host.process.time() + self._world.random.uniform(1, 9)
            storage.stalled_until = max(storage.stalled_until, until)
            self._host.process.call_at(until, self._commit, group)
        else:
            self._commit(group)

    def _commit(self, group):
        world, host = self._world, self._host
        if host.process.dead:
            return None
        if host.process.time() < world.storage.down_until:
            return self._fail(group, in_doubt=False)
        with world.storage.transaction() as tx:
            results = [job.work(tx) for job in group]
            steps = world.history.steps_under_way()
            if not all(host.passes(f"before {step}") for step in steps):
                # A paused process that held the write lock would be an outage, which is a fault of its own.
                return host.process.call_soon(self._commit, group)
            if world.faults.strikes("commit fails", host.name):
                return self._fail(group, in_doubt=True)
            world.storage.connection.commit()
        world.committed(host.name)
        for step in steps:
            host.passes(f"after {step}")
        if world.faults.strikes("acknowledgement lost", host.name):
            return self._fail(group, in_doubt=True)
        for job, result in zip(group, results, strict=True):
            if job.done and not job.done.done():
                job.done.set_result(result)
        return self._rest()

    def _fail(self, group, *, in_doubt):
        jobs, self._queue = group + self._queue, []
        for job in jobs:
            if job.persistent:
                self._queue.append(job)
            elif job.done and not job.done.done():
                job.done.set_exception(LedgerUnavailable("it is down", in_doubt=in_doubt and job in group))
        self._host.process.call_later(_RETRY_SECONDS, self._rest)

    def _rest(self):
        self._busy = False
        self._wake()

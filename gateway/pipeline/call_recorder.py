"""Adds calls to their runs' records in the ledger, in the background and in batches."""

import asyncio
import threading
from dataclasses import dataclass, field

from msgspec.structs import replace

from gateway.core.identity import RunContext, RunKey
from gateway.db.ledger import Ledger
from gateway.db.sql import Transaction
from gateway.features.costs import span_store
from gateway.features.loops import store as loop_store
from gateway.ledger import runs
from gateway.ledger.runs import CallRecord, Spent

_QUEUED_AT_ONCE = 32
_MOST_WAITING = 20_000


@dataclass(slots=True)
class _Batch:
    """All that one run's calls have added since its last commit."""

    run_context: RunContext
    uncounted: list[RunContext] = field(default_factory=list)
    with_usage: list[RunContext] = field(default_factory=list)
    """The calls whose usage and trace are still to be counted, whether or not they count as calls."""
    entries: list[CallRecord] = field(default_factory=list)
    traffic: int = 0
    size: int = 0


class CallRecorder:
    """Records calls in the background. However many come, they cannot crowd out a write."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._lock = threading.Lock()
        self._open: dict[RunKey, _Batch] = {}
        self._waiting: dict[RunKey, _Batch] = {}
        self._queued = 0
        self._backlog = 0

    def add(
        self,
        run_context: RunContext,
        *,
        call: bool = False,
        count_usage: bool = False,
        traffic: int = 0,
        entry: CallRecord | None = None,
    ) -> None:
        """Queues a call's record. An outage, or a backlog past the bound, drops the record.

        `call`: no transaction has counted it. `count_usage`: it counts as no call, but its usage and trace do.
        """
        if self._backlog >= _MOST_WAITING:
            return
        self._backlog += 1
        with self._lock:
            batch = self._open.get(key := run_context.key)
            if batch is None:
                batch = self._open[key] = self._waiting[key] = _Batch(run_context)
            batch.size += 1
            batch.traffic += traffic
            if call:
                batch.uncounted.append(run_context)
            if call or count_usage:
                batch.with_usage.append(run_context)
            if entry:
                batch.entries.append(entry)
        if self._waiting:
            self._queue_more()

    async def flush(self, run_context: RunContext | None = None) -> None:
        """Commits one run's calls, or every run's. Raises LedgerUnavailable."""
        if run_context is None:
            self.queue_all()
        elif batch := self._waiting.pop(run_context.key, None):
            self._queue(batch)
        await self._ledger.flush()

    def queue_all(self) -> None:
        while self._waiting:
            self._queue(self._waiting.pop(next(iter(self._waiting))))

    def _queue_more(self) -> None:
        while self._waiting and self._queued < _QUEUED_AT_ONCE:
            self._queue(self._waiting.pop(next(iter(self._waiting))))

    def _queue(self, batch: _Batch) -> None:
        def record(tx: Transaction) -> None:
            self._close(batch)
            _record(tx, batch)

        def ended(done: asyncio.Future[None]) -> None:
            if not done.cancelled():
                done.exception()
            self._close(batch)
            self._queued -= 1
            self._backlog -= batch.size
            self._queue_more()

        self._queued += 1
        locks, preload = runs.locks_of(batch.run_context), (runs.preload, batch.run_context)
        self._ledger.write_deferred(record, locks, preload).add_done_callback(ended)

    def _close(self, batch: _Batch) -> None:
        with self._lock:
            if self._open.get(batch.run_context.key) is batch:
                del self._open[batch.run_context.key]


def _record(tx: Transaction, batch: _Batch) -> None:
    group = next((run_context.group for run_context in batch.uncounted if run_context.group), batch.run_context.group)
    run, turns = runs.enter(tx, replace(batch.run_context, group=group)), 0
    for run_context in batch.with_usage:
        run = span_store.count_new_usage(tx, run, run_context)
    for run_context in batch.uncounted:
        turns += run_context.turn is None or runs.mark(tx, run, runs.turn_mark(run_context.turn))
    runs.add(
        tx, run, Spent(turns=turns, calls=len(batch.uncounted), traffic=batch.traffic), batch.run_context.allowance
    )
    runs.add_calls(tx, run, batch.entries)
    for entry in batch.entries:
        if entry.loop:
            loop_store.announce(tx, run, entry.seen, entry.loop)

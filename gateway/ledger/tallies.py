"""Records calls in the background. However many come, they cannot crowd out a write."""

import asyncio
import threading
from dataclasses import dataclass, field

from msgspec.structs import replace

from gateway.budgets.limits import Spent
from gateway.budgets.visits import Visit
from gateway.ledger import journal, runs, usages
from gateway.ledger.journal import Entry
from gateway.ledger.ledger import Ledger
from gateway.ledger.sql import Transaction

_QUEUED_AT_ONCE = 32
_MOST_WAITING = 20_000

_Key = tuple[str, str | None, str]


@dataclass(slots=True)
class _Tally:
    """All that one run's calls have added since its last commit."""

    visit: Visit
    uncounted: list[Visit] = field(default_factory=list)
    unread: list[Visit] = field(default_factory=list)
    """Those whose usage and trace are still to be taken, though they may not count as calls."""
    entries: list[Entry] = field(default_factory=list)
    traffic: int = 0
    size: int = 0


class Tallies:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._lock = threading.Lock()
        self._open: dict[_Key, _Tally] = {}
        self._waiting: dict[_Key, _Tally] = {}
        self._queued = 0
        self._backlog = 0

    def add(
        self, visit: Visit, *, call: bool = False, unread: bool = False, traffic: int = 0, entry: Entry | None = None
    ) -> None:
        """An outage, or a backlog past the bound, drops it.

        `call`: no transaction has counted it. `unread`: it counts as no call, but its usage and trace do.
        """
        if self._backlog >= _MOST_WAITING:
            return
        self._backlog += 1
        with self._lock:
            tally = self._open.get(key := visit.key)
            if tally is None:
                tally = self._open[key] = self._waiting[key] = _Tally(visit)
            tally.size += 1
            tally.traffic += traffic
            if call:
                tally.uncounted.append(visit)
            if call or unread:
                tally.unread.append(visit)
            if entry:
                tally.entries.append(entry)
        self._queue_more()

    async def flush(self, visit: Visit | None = None) -> None:
        """Commits one run's, or all. Raises LedgerUnavailable."""
        if visit is None:
            self.queue_all()
        elif tally := self._waiting.pop(visit.key, None):
            self._queue(tally)
        await self._ledger.flush()

    def queue_all(self) -> None:
        while self._waiting:
            self._queue(self._waiting.pop(next(iter(self._waiting))))

    def _queue_more(self) -> None:
        while self._waiting and self._queued < _QUEUED_AT_ONCE:
            self._queue(self._waiting.pop(next(iter(self._waiting))))

    def _queue(self, tally: _Tally) -> None:
        def record(tx: Transaction) -> None:
            self._close(tally)
            _record(tx, tally)

        def ended(done: asyncio.Future[None]) -> None:
            if not done.cancelled():
                done.exception()
            self._close(tally)
            self._queued -= 1
            self._backlog -= tally.size
            self._queue_more()

        self._queued += 1
        self._ledger.unhurried(record, runs.locks_of(tally.visit)).add_done_callback(ended)

    def _close(self, tally: _Tally) -> None:
        with self._lock:
            if self._open.get(tally.visit.key) is tally:
                del self._open[tally.visit.key]


def _record(tx: Transaction, tally: _Tally) -> None:
    group = next((visit.group for visit in tally.uncounted if visit.group), tally.visit.group)
    run, turns = runs.enter(tx, replace(tally.visit, group=group)), 0
    for visit in tally.unread:
        run = usages.catch_up(tx, run, visit)
    for visit in tally.uncounted:
        turns += visit.turn is None or runs.mark(tx, run, f"turn/{visit.turn}")
    runs.add(tx, run, Spent(turns=turns, calls=len(tally.uncounted), traffic=tally.traffic), tally.visit.allowance)
    for entry in tally.entries:
        journal.add(tx, run, entry)

"""The ledger's time, which passes as real time does even when the wall clock is stepped.

The ledger's time is the database's wall clock plus an offset that all processes share. Each process compares that sum
with its own machine's uptime, which cannot be set. When the two disagree, the wall clock has been stepped, and the
offset is changed to cancel the step.
"""

from collections.abc import Callable

import msgspec
from msgspec import Struct
from sqlalchemy import func, select

from gateway.db import shared_values
from gateway.db.database import Database, WrongState
from gateway.db.sql import Statement, Transaction
from gateway.db.tables.gateways import LEASE, replicas
from gateway.telemetry import logs
from gateway.times import DAY, SECOND, boot_id, system_clock, uptime

_JUMPS, _ANCHORS = "clock/jumps", "clock/anchor/"
_ANCHOR_LIFETIME = 10 * SECOND
_JITTER = 100
# Twice the fastest rate at which NTP slews a clock.
_DRIFT = 0.001
# Leases are renewed each second, so a ledger that is in use has a record no older than this.
_IN_USE = 2 * SECOND
_MAX_JUMPS = 200
_MAX_ANCHORS = 100
_FOREVER = 36_500 * DAY
_LATEST_LEASE = Statement(select(func.max(replicas.c.lease_ends)))


class _Jump(Struct, frozen=True, array_like=True):
    """A moment at which the wall clock and the measured time disagreed."""

    at: int
    offset: int
    """The ledger's time minus the wall clock's, from then on."""
    undercount: int = 0
    """Time that the ledger left out, but that may have passed: a paused virtual machine sees its pause as a step."""
    overcount: int = 0
    """Time that the ledger counted, but that may not have passed: across a reboot, only the wall clock shows it."""


class _Anchor(Struct, frozen=True, array_like=True):
    """The ledger's time was `time` at some moment between two readings of this machine's uptime."""

    time: int
    uptime_before: int
    uptime_after: int
    offset: int

    def estimate(self) -> int:
        return self.time + uptime() - self.uptime_after

    def agrees_with(self, time: int, uptime_before: int) -> bool:
        """Whether the ledger's time can have been `time` at some moment since `uptime_before`."""
        shortest, longest = uptime_before - self.uptime_after, uptime() - self.uptime_before
        slack = _JITTER + longest * _DRIFT
        return shortest - slack <= time - self.time <= longest + slack


class LedgerClock:
    """Turns readings of the wall clock into the ledger's time. Until `start`, the two are the same.

    Each `uptime_before` is the uptime just before the wall clock was read.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._started = False
        self._anchor: _Anchor | None = None

    def start(self) -> None:
        """Takes effect at the next write. A substitute for the wall clock is trusted as it is."""
        self._started = self._database.clock is system_clock

    def now(self) -> int:
        """The ledger's time, without asking the database."""
        uptime_before, wall = uptime(), self._database.clock()
        if anchor := self._anchor:
            # Every call asks, and a clock that is this close needs no second reading of the uptime.
            time = wall + anchor.offset
            if abs(time - anchor.time - (uptime_before - anchor.uptime_after)) <= _JITTER:
                return time
        return self.time_at(wall, uptime_before)

    def time_at(self, wall: int, uptime_before: int) -> int:
        if (anchor := self._anchor) is None:
            return wall
        return wall + anchor.offset if anchor.agrees_with(wall + anchor.offset, uptime_before) else anchor.estimate()

    def date_write(self, tx: Transaction, uptime_before: int) -> Callable[[], None] | None:
        """Changes `tx.now` from the wall clock to the ledger's time.

        If that needed a new anchor, returns a function to call once `tx` is committed.
        """
        if self._started and not self._is_anchored(tx.now, uptime_before):
            return self._set_anchor(tx)
        tx.now = self.time_at(tx.now, uptime_before)
        return None

    def _is_anchored(self, wall: int, uptime_before: int) -> bool:
        anchor = self._anchor
        if anchor is None or uptime_before - anchor.uptime_after >= _ANCHOR_LIFETIME:
            return False
        return anchor.agrees_with(wall + anchor.offset, uptime_before)

    def _set_anchor(self, tx: Transaction) -> Callable[[], None]:
        tx.lock([b"clock"])
        stored = _stored_anchors(tx)
        offset, previous = _jumps(tx)[-1].offset, self._anchor or stored.get(boot_id() or "")
        uptime_before, wall, uptime_after = uptime(), self._database.wall_clock(tx), uptime()
        jump = None
        if not (previous and previous.agrees_with(wall + offset, uptime_before)):
            jump = _find_jump(wall, offset, previous, _latest_record(tx, stored))
        if jump:
            _add_jump(tx, jump)
        new_offset = jump.offset if jump else offset
        anchor = _Anchor(wall + new_offset, uptime_before, uptime_after, new_offset)
        # Every boot of every machine leaves an anchor. A machine whose anchor is gone counts as rebooted.
        for boot in sorted(stored, key=lambda boot: stored[boot].time)[:-_MAX_ANCHORS]:
            shared_values.drop(tx, _ANCHORS + boot)
        _store_anchor(tx, anchor)
        tx.now = anchor.time

        def committed() -> None:
            self._anchor = anchor
            if new_offset != offset:
                logs.warning("clock_stepped", seconds=(offset - new_offset) / SECOND, ledger_ahead=new_offset / SECOND)

        return committed


def _find_jump(wall: int, offset: int, anchor: _Anchor | None, latest: int | None) -> _Jump | None:
    """Explains a wall clock that no anchor agrees with. `latest` is a time that the ledger has already reached."""
    shown = wall + offset
    in_use = latest is not None and abs(shown - latest) <= _IN_USE
    if anchor:
        time = max(anchor.estimate(), latest or 0)
        # Other machines have kept the time while this one was paused.
        if in_use and time > anchor.estimate() + _IN_USE:
            return None
        return _Jump(time, time - wall, undercount=max(shown - time, 0))
    if latest is None or in_use:
        return None
    if shown < latest:
        # No transaction is dated later than this after the latest anchor, so the ledger's time does not run backwards.
        time = latest + _ANCHOR_LIFETIME
        return _Jump(time, time - wall, undercount=_FOREVER, overcount=_ANCHOR_LIFETIME)
    return _Jump(shown, offset, overcount=shown - latest)


def catch_up(tx: Transaction) -> int:
    """Moves the ledger's time forward to the wall clock, and returns by how much. Raises WrongState."""
    tx.lock([b"clock"])
    if any(ends and ends > tx.now for (ends,) in tx.rows(_LATEST_LEASE)):
        raise WrongState("a gateway is using the ledger: stop every one first, and wait 8 seconds if one was killed")
    if (behind := -_jumps(tx)[-1].offset) <= 0:
        return 0
    _add_jump(tx, _Jump(tx.now + behind, 0, overcount=behind))
    for boot in _stored_anchors(tx):
        shared_values.drop(tx, _ANCHORS + boot)
    _store_anchor(tx, _Anchor(tx.now + behind, uptime(), uptime(), 0))
    return behind


def _add_jump(tx: Transaction, jump: _Jump) -> None:
    shared_values.put(tx, _JUMPS, msgspec.json.encode([*_jumps(tx), jump][-_MAX_JUMPS:]).decode())


def _store_anchor(tx: Transaction, anchor: _Anchor) -> None:
    """Lets the next process on this machine measure how long no gateway was running."""
    shared_values.put(tx, _ANCHORS + (boot_id() or "unknown"), msgspec.json.encode(anchor).decode())


def _stored_anchors(tx: Transaction) -> dict[str, _Anchor]:
    return {boot: msgspec.json.decode(text, type=_Anchor) for boot, text in shared_values.under(tx, _ANCHORS).items()}


def _latest_record(tx: Transaction, anchors: dict[str, _Anchor]) -> int | None:
    renewals = [ends - LEASE for (ends,) in tx.rows(_LATEST_LEASE) if ends]
    return max([*renewals, *(anchor.time for anchor in anchors.values())], default=None)


def _jumps(tx: Transaction) -> list[_Jump]:
    stored = shared_values.get(tx, _JUMPS)
    return msgspec.json.decode(stored, type=list[_Jump]) if stored else [_Jump(0, 0)]


def wall_time(tx: Transaction, moment: int) -> int:
    """What the wall clock showed at this moment of the ledger's time, for comparing with an upstream's dates."""
    jumps = _jumps(tx)
    return moment - next((jump for jump in reversed(jumps) if jump.at <= moment), jumps[0]).offset


def undercount_since(tx: Transaction, moment: int) -> int:
    """How much more time may have passed since that moment than the ledger has counted."""
    return sum(jump.undercount for jump in _jumps(tx) if jump.at >= moment)


def overcount_since(tx: Transaction, moment: int) -> int:
    """How much less time may have passed since that moment than the ledger has counted."""
    return sum(jump.overcount for jump in _jumps(tx) if jump.at > moment)

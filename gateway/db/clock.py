"""The ledger's time, which passes as real time does even when the wall clock is stepped.

It is the database's wall clock plus an offset that all processes share. Each process holds that sum against its own
machine's uptime, which cannot be set. When the two part, the wall clock has been stepped, and the offset takes it up.
"""

from collections.abc import Callable

import msgspec
from msgspec import Struct
from sqlalchemy import func, select

from gateway.db import shared_values
from gateway.db.database import WrongState
from gateway.db.sql import Statement, Transaction
from gateway.db.tables.gateways import LEASE, replicas
from gateway.telemetry import logs
from gateway.times import DAY, SECOND, boot_id, uptime

_JUMPS, _ANCHORS = "clock/jumps", "clock/anchor/"
_ANCHOR_LASTS = 10 * SECOND
_JITTER = 100
# Twice the fastest rate at which NTP slews a clock.
_DRIFT = 0.001
# Leases are renewed each second, so a ledger that is in use has a record no older than this.
_IN_USE = 2 * SECOND
_MOST_JUMPS = 200
_ANY_LENGTH = 36_500 * DAY
_LATEST_LEASE = Statement(select(func.max(replicas.c.lease_ends)))


class Jump(Struct, frozen=True, array_like=True):
    """A moment at which the wall clock and measured time parted."""

    at: int
    offset: int
    """The ledger's time less the wall clock's, from then on."""
    uncounted: int = 0
    """Time that the ledger left out and that may have passed: a paused virtual machine sees its pause as a step."""
    unmeasured: int = 0
    """Time that the ledger counted on the wall clock's word alone, as across a reboot."""


class _Anchor(Struct, frozen=True, array_like=True):
    """The ledger's time was `time` at some moment between two readings of this machine's uptime."""

    time: int
    asked: int
    answered: int
    offset: int

    def estimate(self) -> int:
        return self.time + uptime() - self.answered

    def allows(self, time: int, asked: int) -> bool:
        """Whether the ledger's time can have been `time` at some moment since the uptime was `asked`."""
        longest = uptime() - self.asked
        slack = _JITTER + longest * _DRIFT
        return asked - self.answered - slack <= time - self.time <= longest + slack


class SteadyClock:
    def __init__(self) -> None:
        self._anchor: _Anchor | None = None

    def time_at(self, wall: int, asked: int) -> int:
        """The ledger's time, given a reading of the wall clock that was taken since the uptime was `asked`."""
        if (anchor := self._anchor) is None:
            return wall
        return wall + anchor.offset if anchor.allows(wall + anchor.offset, asked) else anchor.estimate()

    def needs_setting(self, wall: int, asked: int) -> bool:
        anchor = self._anchor
        return not (anchor and asked - anchor.answered < _ANCHOR_LASTS and anchor.allows(wall + anchor.offset, asked))

    def set(self, tx: Transaction, wall_clock: Callable[[Transaction], int]) -> Callable[[], None]:
        """Takes up any step, and dates `tx`. Call what it returns once `tx` is committed."""
        tx.lock([b"clock"])
        stored = _stored_anchors(tx)
        offset, previous = _jumps(tx)[-1].offset, self._anchor or stored.get(boot_id() or "")
        asked, wall, answered = uptime(), wall_clock(tx), uptime()
        jump = None
        if not (previous and previous.allows(wall + offset, asked)):
            jump = _jump(wall, offset, previous, _latest_record(tx, stored))
        if jump:
            _add_jump(tx, jump)
        new_offset = jump.offset if jump else offset
        anchor = _Anchor(wall + new_offset, asked, answered, new_offset)
        _store_anchor(tx, anchor)
        tx.now = anchor.time

        def committed() -> None:
            self._anchor = anchor
            if new_offset != offset:
                logs.warning("clock_stepped", seconds=(offset - new_offset) / SECOND, ledger_ahead=new_offset / SECOND)

        return committed


def _jump(wall: int, offset: int, anchor: _Anchor | None, latest: int | None) -> Jump | None:
    """What to make of a time that no anchor confirms. `latest` is a time that the ledger has already reached."""
    shown = wall + offset
    in_use = latest is not None and abs(shown - latest) <= _IN_USE
    if anchor:
        time = max(anchor.estimate(), latest or 0)
        # Others have kept the time while this machine was paused.
        if in_use and time > anchor.estimate() + _IN_USE:
            return None
        return Jump(time, time - wall, uncounted=max(shown - time, 0))
    if latest is None or in_use:
        return None
    if shown < latest:
        # No transaction comes later than this after a record, so the ledger's time does not run backwards.
        time = latest + _ANCHOR_LASTS
        return Jump(time, time - wall, uncounted=_ANY_LENGTH, unmeasured=_ANCHOR_LASTS)
    return Jump(shown, offset, unmeasured=shown - latest)


def catch_up(tx: Transaction) -> int:
    """Counts the steps forward as time that has passed, and says how much that was. Raises WrongState."""
    tx.lock([b"clock"])
    if any(ends and ends > tx.now for (ends,) in tx.rows(_LATEST_LEASE)):
        raise WrongState("a gateway is using the ledger: stop every one first, and wait 8 seconds if one was killed")
    if (behind := -_jumps(tx)[-1].offset) <= 0:
        return 0
    _add_jump(tx, Jump(tx.now + behind, 0, unmeasured=behind))
    for boot in _stored_anchors(tx):
        shared_values.drop(tx, _ANCHORS + boot)
    _store_anchor(tx, _Anchor(tx.now + behind, uptime(), uptime(), 0))
    return behind


def _add_jump(tx: Transaction, jump: Jump) -> None:
    shared_values.put(tx, _JUMPS, msgspec.json.encode([*_jumps(tx), jump][-_MOST_JUMPS:]).decode())


def _store_anchor(tx: Transaction, anchor: _Anchor) -> None:
    """The next process on this machine measures from it the time for which none was running."""
    shared_values.put(tx, _ANCHORS + (boot_id() or "unknown"), msgspec.json.encode(anchor).decode())


def _stored_anchors(tx: Transaction) -> dict[str, _Anchor]:
    return {boot: msgspec.json.decode(it, type=_Anchor) for boot, it in shared_values.under(tx, _ANCHORS).items()}


def _latest_record(tx: Transaction, anchors: dict[str, _Anchor]) -> int | None:
    renewals = [ends - LEASE for (ends,) in tx.rows(_LATEST_LEASE) if ends]
    return max([*renewals, *(anchor.time for anchor in anchors.values())], default=None)


def _jumps(tx: Transaction) -> list[Jump]:
    stored = shared_values.get(tx, _JUMPS)
    return msgspec.json.decode(stored, type=list[Jump]) if stored else [Jump(0, 0)]


def wall_time(tx: Transaction, moment: int) -> int:
    """What the wall clock showed at this moment of the ledger's time, for comparing with an upstream's dates."""
    jumps = _jumps(tx)
    return moment - next((jump for jump in reversed(jumps) if jump.at <= moment), jumps[0]).offset


def uncounted_since(tx: Transaction, moment: int) -> int:
    """How much more time than the ledger has counted may have passed since then."""
    return sum(jump.uncounted for jump in _jumps(tx) if jump.at >= moment)


def unmeasured_since(tx: Transaction, moment: int) -> int:
    """How much of the time that the ledger has counted since then may not have passed."""
    return sum(jump.unmeasured for jump in _jumps(tx) if jump.at > moment)

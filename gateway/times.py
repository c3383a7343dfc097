"""Times and durations, which are whole milliseconds inside the gateway, and ids that sort by time."""

import contextlib
import functools
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

_CROCKFORD = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ" * 8
"""A digit for each byte."""


def new_id(prefix: str, now: int | None = None) -> str:
    """A prefixed ULID, so that ids sort by age. Where that order decides something, give the ledger's time."""
    high, low = divmod(system_clock() if now is None else now, 1024)
    digits = _digits_of(high) + bytes(divmod(low, 32)) + os.urandom(16)
    return f"{prefix}_{digits.translate(_CROCKFORD).decode()}"


def start_of_ids(prefix: str, moment: int) -> str:
    """Sorts before every id of this moment, and after those of earlier ones."""
    return new_id(prefix, moment)[:-16]


@functools.lru_cache(1)
def _digits_of(number: int) -> bytes:
    return bytes(number >> shift & 31 for shift in range(35, -1, -5))


Clock = Callable[[], int]

SECOND = 1000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_UNITS = {"d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 1}
_DURATION = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?(ms|s|m|h|d)")
_LONGEST = 36_500 * DAY
_LAST_MOMENT = 253_402_300_799_999
"""The end of the year 9999."""
# Each goes on counting while its machine is suspended.
if sys.platform == "linux":
    _UPTIME = time.CLOCK_BOOTTIME
else:
    _UPTIME = time.CLOCK_MONOTONIC


def system_clock() -> int:
    return time.time_ns() // 1_000_000


def uptime() -> int:
    """A clock that cannot be set, and that every process of one boot shares."""
    return time.clock_gettime_ns(_UPTIME) // 1_000_000


@functools.cache
def boot_id() -> str | None:
    """The same for all processes whose `uptime` can be compared. None where the system does not say."""
    found = None
    with contextlib.suppress(OSError):
        found = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # A container can be given an uptime of its own.
        found = "/".join([found, *Path("/proc/self/timens_offsets").read_text().split()])
    return found


def parse_duration(text: str) -> int:
    found = _DURATION.fullmatch(text.strip())
    if found is None:
        raise ValueError(f'"{text}" is not a duration (write it like 500ms, 30s, 5m, 24h or 30d)')
    length = int(Decimal(found[1]) * _UNITS[found[2]])
    if not 0 < length <= _LONGEST:
        raise ValueError(f'"{text}" is out of range (a duration is between 1ms and 36500d)')
    return length


def format_duration(length: int) -> str:
    return next(f"{length // size}{unit}" for unit, size in _UNITS.items() if length % size == 0)


@dataclass(frozen=True, slots=True)
class TimeRange:
    """From `since` up to, and without, `until`. It is false if it has neither."""

    since: int | None = None
    until: int | None = None

    def __bool__(self) -> bool:
        return self.since is not None or self.until is not None

    def __contains__(self, moment: int) -> bool:
        return (self.since is None or self.since <= moment) and (self.until is None or moment < self.until)


def parse_time(text: str) -> int:
    """Reads an ISO 8601 time or date, in UTC unless it names an offset. Raises ValueError."""
    # In a URL, an offset's plus sign that was not escaped arrives as a space.
    found = datetime.fromisoformat(re.sub(r"(?<=[0-9]:[0-9]{2})(\.[0-9]+)? (?=[0-9])", r"\1+", text.strip().upper()))
    elapsed = found.replace(tzinfo=found.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)
    return max(-(-elapsed // timedelta(milliseconds=1)), 0)


def parse_moment(text: str, now: int) -> int:
    """Reads a time, a date, or a duration ago. Raises ValueError."""
    with contextlib.suppress(ValueError):
        return max(now - parse_duration(text), 0)
    with contextlib.suppress(ValueError):
        return min(parse_time(text), _LAST_MOMENT)
    raise ValueError(f'"{text}" is not a time (write it like 2026-03-01T09:30:00Z, 2026-03-01, or 24h for a day ago)')


@functools.lru_cache(16)
def format_time(moment: int) -> str:
    """RFC 3339, in UTC."""
    return f"{_format_second(moment // SECOND)}.{moment % SECOND:03}Z"


@functools.lru_cache(64)
def _format_second(second: int) -> str:
    return f"{datetime.fromtimestamp(second, UTC):%Y-%m-%dT%H:%M:%S}"

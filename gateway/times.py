"""Times and durations, which are whole milliseconds inside the gateway, and ids that sort by time."""

import contextlib
import functools
import os
import re
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

_CROCKFORD = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ" * 8
"""A digit for each byte."""


def new_id(prefix: str, now: int | None = None) -> str:
    """A prefixed ULID, so that ids sort by age. Where that order decides something, give the ledger's time."""
    high, low = divmod(system_clock() if now is None else now, 1024)
    digits = _digits_of(high) + bytes(divmod(low, 32)) + os.urandom(16)
    return f"{prefix}_{digits.translate(_CROCKFORD).decode()}"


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


@functools.lru_cache(16)
def format_time(moment: int) -> str:
    """RFC 3339, in UTC."""
    return f"{_format_second(moment // SECOND)}.{moment % SECOND:03}Z"


@functools.lru_cache(64)
def _format_second(second: int) -> str:
    return f"{datetime.fromtimestamp(second, UTC):%Y-%m-%dT%H:%M:%S}"

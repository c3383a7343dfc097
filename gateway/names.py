"""Makes the gateway's own ids, and checks the names that callers choose."""

import functools
import os
import re

from gateway.times import system_clock

LONGEST_NAME = 255

_CROCKFORD = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ" * 8
"""A digit for each byte."""
_NOT_TEXT = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")


def new_id(prefix: str, now: int | None = None) -> str:
    """A prefixed ULID, so that ids sort by age. Where that order decides something, give the ledger's time."""
    high, low = divmod(system_clock() if now is None else now, 1024)
    digits = _digits_of(high) + bytes(divmod(low, 32)) + os.urandom(16)
    return f"{prefix}_{digits.translate(_CROCKFORD).decode()}"


@functools.lru_cache(1)
def _digits_of(number: int) -> bytes:
    return bytes(number >> shift & 31 for shift in range(35, -1, -5))


def checked_name(value: object, what: str) -> str:
    """A run, step, key or the like, fit for an index and a log line. Raises ValueError."""
    if isinstance(value, int) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str) or not value:
        raise ValueError(f"{what} must be a string that is not empty")
    if len(value) > LONGEST_NAME:
        raise ValueError(f"{what} is {len(value)} characters long, and the limit is {LONGEST_NAME}")
    if _NOT_TEXT.search(value):
        raise ValueError(f"{what} must not contain control characters")
    return value

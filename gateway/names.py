"""Makes the gateway's own ids, and checks the names that callers choose."""

import os
import re

from gateway.times import system_clock

LONGEST_NAME = 255

_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_PAIRS = [first + second for first in _CROCKFORD for second in _CROCKFORD]
_NOT_TEXT = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")


def new_id(prefix: str) -> str:
    """A prefixed ULID, so that ids sort by age."""
    number = system_clock() << 80 | int.from_bytes(os.urandom(10))
    return f"{prefix}_{''.join([_PAIRS[number >> shift & 1023] for shift in range(120, -1, -10)])}"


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

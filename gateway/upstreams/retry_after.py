"""Reads the Retry-After header."""

import email.utils
import time


def seconds_to_wait(value: str) -> int | None:
    """None unless the value is a number of seconds or a date."""
    try:
        moment = time.time() + int(value) if value.isdigit() else email.utils.parsedate_to_datetime(value).timestamp()
    except (ValueError, OverflowError):
        return None
    return max(0, round(moment - time.time()))

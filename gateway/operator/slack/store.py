"""What replicas share about Slack: the messages that can still change, and whose turn it is to call its API."""

import msgspec

from gateway.db import shared_values
from gateway.db.sql import Transaction

_MESSAGES = "slack/message/"
_BUSY_UNTIL = "slack/busy_until"
TURN_LOCK = f"setting/{_BUSY_UNTIL}".encode()

UNKNOWN = 0
"""The `round` of a message about an unknown outcome. An approval's rounds count from 1."""


class Posted(msgspec.Struct, frozen=True):
    operation: str
    round: int
    channel: str
    ts: str
    """Slack's id of the message."""
    version: str
    """That of the `Standing` which the message shows."""


def _name(posted: Posted) -> str:
    return f"{_MESSAGES}{posted.operation}/{posted.round}"


def messages(tx: Transaction, operation: str = "") -> list[Posted]:
    """About this operation, or else all."""
    found = shared_values.under(tx, f"{_MESSAGES}{operation}/" if operation else _MESSAGES)
    return [msgspec.json.decode(found[name], type=Posted) for name in sorted(found)]


def keep(tx: Transaction, posted: Posted) -> None:
    shared_values.put(tx, _name(posted), msgspec.json.encode(posted).decode())


def forget(tx: Transaction, posted: Posted) -> None:
    shared_values.drop(tx, _name(posted))


def busy_for(tx: Transaction) -> int:
    """How long until Slack may be called: another replica has the turn, or Slack has asked for a pause."""
    return max(int(shared_values.get(tx, _BUSY_UNTIL) or 0) - tx.now, 0)


def take_turn(tx: Transaction, lease: int) -> bool:
    """One replica calls Slack at a time, so that no message is posted twice or updated out of order."""
    tx.lock([TURN_LOCK])
    if busy_for(tx):
        return False
    set_busy(tx, lease)
    return True


def set_busy(tx: Transaction, duration: int) -> None:
    # Zero is free at once, even to a replica whose clock is behind.
    shared_values.put(tx, _BUSY_UNTIL, str(duration and tx.now + duration))

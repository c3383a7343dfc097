"""Remembers which links, signed requests and sign-ins to the console are spent, for every replica."""

from gateway.db import shared_values
from gateway.db.sql import Transaction

# Ledgers have sign-outs stored under this name, and older replicas take this lock.
_PREFIX = "signed_out"
_LOCK = f"setting/{_PREFIX}".encode()


def is_spent(tx: Transaction, name: str) -> bool:
    return shared_values.get(tx, f"{_PREFIX}/{name}") is not None


def spend(tx: Transaction, name: str, remember_for: int) -> bool:
    """Returns False if it was spent before. The caller must refuse one that is older than `remember_for`."""
    tx.lock([_LOCK])
    is_new = not is_spent(tx, name)
    shared_values.put_expiring(tx, f"{_PREFIX}/{name}", "", remember_for)
    return is_new

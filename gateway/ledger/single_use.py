"""Lets a link or a signed request work once, on whichever replica it reaches first."""

from gateway.db import shared_values
from gateway.db.sql import Transaction


def spend(tx: Transaction, name: str, remember_for: int) -> bool:
    """Returns False if it was spent before. The caller must refuse one that is older than `remember_for`."""
    tx.lock([shared_values.SIGN_OUT_LOCK])
    is_new = not shared_values.is_signed_out(tx, name)
    shared_values.sign_out(tx, name, remember_for)
    return is_new

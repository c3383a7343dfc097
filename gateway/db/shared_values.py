"""Named values in the `settings` table, which all replicas share."""

import secrets

from sqlalchemy import bindparam, delete, select

from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.gateways import settings

_GET = Statement(select(settings.c.value).where(settings.c.name == bindparam("name")))
_KEYS = Statement(select(settings.c.name, settings.c.value).where(settings.c.name.like("key/%")))
_UNDER = Statement(select(settings.c.name, settings.c.value).where(settings.c.name.like(bindparam("names"))))
_ADD = inserting(settings)
_DROP = Statement(delete(settings).where(settings.c.name == bindparam("name")))
_DROP_BELOW = Statement(
    delete(settings).where(settings.c.name.like(bindparam("names")), settings.c.value < bindparam("value"))
)


def get(tx: Transaction, name: str) -> str | None:
    row = tx.row(_GET, name=name)
    return row[0] if row else None


def put(tx: Transaction, name: str, value: str) -> None:
    tx.lock([f"setting/{name}".encode()])
    tx.run(_DROP, name=name)
    tx.run(_ADD, name=name, value=value)


def drop(tx: Transaction, name: str) -> None:
    tx.run(_DROP, name=name)


def put_expiring(tx: Transaction, name: str, value: str, lasts: int) -> None:
    """Also forgets the expired values whose names start like this one, up to its last slash."""
    tx.run(_DROP_BELOW, names=f"{name.rpartition('/')[0]}/%", value=f"{tx.now:020}")
    # Padded, so that the times compare as text.
    put(tx, name, f"{tx.now + lasts if lasts else 0:020}{value}")


def get_unexpired(tx: Transaction, name: str) -> str | None:
    stored = get(tx, name)
    return stored[20:] if stored and int(stored[:20]) > tx.now else None


def under(tx: Transaction, prefix: str) -> dict[str, str]:
    """Returns the values whose names start with `prefix`, keyed by the rest of the name."""
    return {name.removeprefix(prefix): value for name, value in tx.rows(_UNDER, names=f"{prefix}%")}


def adopt_keys(tx: Transaction) -> bool:
    """Records which key encrypts from now on. Returns False if the keyring lacks the ledger's latest key."""
    tx.lock([b"setting/keys"])
    used = [name.removeprefix("key/") for name, _ in sorted(tx.rows(_KEYS), key=lambda row: int(row[1]))]
    if used and used[-1] not in tx.keys.names:
        return False
    for name in set(tx.keys.names[:1]) - set(used):
        tx.run(_ADD, name=f"key/{name}", value=str(len(used)))
    return True


def shared_secret(tx: Transaction, name: str) -> bytes:
    """The first replica that asks creates the secret."""
    tx.lock([f"setting/{name}".encode()])
    if (value := get(tx, name)) is None:
        put(tx, name, value := secrets.token_hex(32))
    return bytes.fromhex(value)

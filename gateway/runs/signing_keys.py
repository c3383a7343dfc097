"""The keys that sign certificates. Every replica signs with the newest, and old ones stay to verify with."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import select, update

from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.gateways import signing_keys
from gateway.ledger import runs
from gateway.names import new_id

LOCK = b"signing keys"

_PUBLIC = Statement(select(signing_keys.c.public).order_by(signing_keys.c.created_at.desc(), signing_keys.c.id.desc()))
_CURRENT = Statement(
    select(signing_keys.c.id, signing_keys.c.sealed_by, signing_keys.c.private).where(
        signing_keys.c.private.is_not(None)
    )
)
_RETIRE = Statement(update(signing_keys).values(sealed_by=None, private=None))
_ADD = inserting(signing_keys)


def public(tx: Transaction) -> list[bytes]:
    """Newest first."""
    return [bytes(key) for (key,) in tx.rows(_PUBLIC)]


def current(tx: Transaction) -> bytes:
    """A new one if there is none, if it cannot be read, or if it was stored before the ledger was encrypted."""
    tx.lock([LOCK])
    row = tx.row(_CURRENT)
    private = tx.keys.open(row[1], row[2], f"{row[0]}/private") if row and (row[1] or not tx.keys.names) else None
    return bytes(private) if private else rotate(tx, None)


def rotate(tx: Transaction, actor: str | None) -> bytes:
    tx.lock([LOCK])
    key, name = Ed25519PrivateKey.generate(), new_id("key")
    sealed_by, stored = tx.keys.seal(key.private_bytes_raw(), f"{name}/private")
    tx.run(_RETIRE)
    tx.run(
        _ADD,
        id=name,
        public=key.public_key().public_bytes_raw(),
        created_at=tx.now,
        sealed_by=sealed_by,
        private=stored,
    )
    runs.add_event(tx, None, "key_made", actor=actor, subject=name)
    return key.private_bytes_raw()

"""Empties SQLite's -wal file, which otherwise keeps earlier versions of pages, and so what has been deleted."""

import asyncio

from gateway.db.ledger import Ledger
from gateway.db.sqlite import Sqlite

_TRIES = 20
_PAUSE_SECONDS = 0.1


async def empty_write_ahead_log(ledger: Ledger) -> bool:
    """False if a reader, such as a backup, held on to it. PostgreSQL's is not ours. Raises LedgerUnavailable."""
    if not isinstance(database := ledger.database, Sqlite):
        return True
    for _ in range(_TRIES):
        emptied = database.empty_wal_at_next_write()
        await ledger.flush()
        if emptied.is_set():
            return True
        await asyncio.sleep(_PAUSE_SECONDS)
    return False

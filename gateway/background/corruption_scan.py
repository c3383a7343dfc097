"""Scans a large SQLite ledger for corruption while the gateway starts to serve. Writes wait for the verdict.

The scan reads the whole file, which takes seconds for a million operations. A small file is scanned before the start.
"""

import asyncio
import concurrent.futures
import os
import threading

from gateway.db.database import BadLedger, Database
from gateway.db.sqlite import Sqlite
from gateway.ledger.replicas import Replica
from gateway.pipeline.gateway import Gateway
from gateway.telemetry import logs

LARGE_BYTES = 32 << 20


def is_needed(database: Database) -> bool:
    """Whether the ledger is too large to be scanned before the start."""
    return isinstance(database, Sqlite) and os.path.isfile(database.path) and database.path.stat().st_size > LARGE_BYTES


def begin(gateway: Gateway) -> None:
    database = gateway.ledger.database
    if isinstance(database, Sqlite) and is_needed(database):
        gateway.replica.ledger_scanned.clear()
        gateway.spawn(_scan(database, gateway.replica))


async def _scan(database: Sqlite, replica: Replica) -> None:
    verdict = concurrent.futures.Future[None]()
    verdict.set_running_or_notify_cancel()

    def check() -> None:
        try:
            database.check()
        except Exception as error:
            verdict.set_exception(error)
        else:
            verdict.set_result(None)

    # A daemon, so that a gateway which is told to stop does not wait for the scan.
    threading.Thread(target=check, name="corruption-scan", daemon=True).start()
    try:
        await asyncio.wrap_future(verdict)
    except BadLedger as error:
        database.loss_advice = f"It failed its check at the start: {error}."
        logs.warning("ledger_corrupt", cause=str(error))
    else:
        logs.info("ledger_scanned", ledger=database.name)
    replica.ledger_scanned.set()

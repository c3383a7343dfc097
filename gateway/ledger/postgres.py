"""PostgreSQL as the ledger, shared by any number of replicas."""

import hashlib
import os
import subprocess
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from sqlalchemy import NullPool, create_engine, event
from sqlalchemy.dialects.postgresql import psycopg as psycopg_dialect
from sqlalchemy.engine import Dialect, Engine
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from gateway.ledger.database import BadLedger
from gateway.ledger.encryption import Keyring
from gateway.ledger.sql import Transaction
from gateway.ledger.tables import metadata
from gateway.times import Clock

# A cut connection must be noticed well within a lease. The URL may set these otherwise.
_CONNECTION = {
    "application_name": "onceward",
    "client_encoding": "utf8",
    "connect_timeout": "3",
    "keepalives_idle": "3",
    "keepalives_interval": "1",
    "keepalives_count": "3",
    "tcp_user_timeout": "5000",
}
# Set for each transaction, so that they hold behind a pooler too. The first one frees the locks of a paused replica.
_BEGIN = """
    SELECT set_config('idle_in_transaction_session_timeout', '3s', true), set_config('lock_timeout', '5s', true),
        CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END
"""
_NOW = "(extract(epoch FROM clock_timestamp()) * 1000)::bigint"
_LOCK = f"SELECT count(pg_advisory_xact_lock(name)), {_NOW} FROM unnest(%s::bigint[]) AS name"
_ONE_JOBS_OWN = (psycopg.IntegrityError, psycopg.DataError, errors.DeadlockDetected, errors.ProgramLimitExceeded)


class Postgres:
    reach = "every gateway that uses this database"
    # A group holds all its locks to its end. With large ones, replicas that meet the same retries take turns.
    group = 8
    dialect: Dialect = psycopg_dialect.dialect(paramstyle="pyformat")  # type: ignore[no-untyped-call]
    error: type[Exception] = psycopg.Error

    def __init__(self, url: str, keys: Keyring, clock: Clock | None = None) -> None:
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:
            # The driver's own text may quote the password.
            raise BadLedger(
                "the ledger's URL is not one that PostgreSQL understands (percent-encode the password)"
            ) from None
        self._options: dict[str, Any] = _CONNECTION | given
        self.name = f"postgresql://{given.get('host', '')}:{given.get('port', 5432)}/{given.get('dbname', '')}"
        self._keys = keys
        self._clock = clock

    def prepare(self) -> None:
        """The database is its administrator's to create."""

    def connect(self) -> psycopg.Connection[Any]:
        connection = psycopg.connect(**self._options)
        # Each statement must see what was committed while it waited for a lock.
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        return connection

    def begin(self, connection: Any, locks: Iterable[bytes]) -> Transaction:
        cursor, locks = connection.execute(_BEGIN), list(locks)
        tx = Transaction(cursor, self.dialect, 0, self._keys, partial(_lock, cursor), held=locks)
        now = _lock(cursor, locks)
        tx.now = self._clock() if self._clock else now
        return tx

    def reading(self, cursor: Any) -> Transaction:
        cursor.execute(f"SELECT {_NOW}")
        return Transaction(cursor, self.dialect, self._clock() if self._clock else cursor.fetchone()[0], self._keys)

    def is_outage(self, error: Exception) -> bool:
        return isinstance(error, psycopg.Error) and not isinstance(error, _ONE_JOBS_OWN)

    def is_broken(self, connection: Any) -> bool:
        return bool(connection.closed)

    def inspection_engine(self) -> Engine:
        return create_engine("postgresql+psycopg://", creator=self.connect, poolclass=NullPool)

    def migration_engine(self) -> Engine:
        engine = self.inspection_engine()
        event.listen(engine, "begin", lambda connection: _lock(connection.connection.cursor(), [b"migration"]))
        return engine

    def reading_engine(self) -> AsyncEngine:
        return create_async_engine(
            "postgresql+psycopg://",
            async_creator=lambda: psycopg.AsyncConnection.connect(**self._options),
            isolation_level="REPEATABLE READ",
            pool_size=4,
            max_overflow=0,
            pool_pre_ping=True,
            pool_reset_on_return=None,
        )

    def check(self) -> None:
        """PostgreSQL checks its own pages."""

    def back_up(self, target: Path) -> None:
        with self.connect() as connection:
            (schema,) = connection.execute("SELECT quote_ident(current_schema())").fetchall()[0]
        # The database may hold other programs' data too.
        tables = [f"--table={schema}.{table}" for table in (*metadata.tables, "alembic_version")]
        options = dict(self._options)
        password = {"PGPASSWORD": options.pop("password")} if "password" in options else {}
        command = [
            "pg_dump",
            "--format=custom",
            "--no-password",
            *tables,
            f"--file={target}",
            f"--dbname={make_conninfo(**options)}",
        ]
        try:
            dumped = subprocess.run(command, env=os.environ | password, capture_output=True, text=True, check=False)
        except FileNotFoundError:
            raise BadLedger("a PostgreSQL ledger is backed up with pg_dump, which is not on the PATH") from None
        if dumped.returncode:
            raise BadLedger(f"cannot back up the ledger {self.name}: {dumped.stderr.strip()}")

    def announce(self, replica: str) -> None:
        """A replica's lease is all that the others know of it."""

    def has_exited(self, replica: str) -> bool:
        return False

    def close(self) -> None:
        """It holds nothing but connections, which their users close."""


def _lock(cursor: Any, names: list[bytes]) -> int:
    """Takes the locks in one order, so that two groups cannot deadlock, and gives the time after that."""
    numbers = {int.from_bytes(hashlib.sha256(name).digest()[:8], signed=True) for name in names}
    now: int = cursor.execute(_LOCK, ["{" + ",".join(map(str, sorted(numbers))) + "}"]).fetchone()[1]
    return now

"""PostgreSQL as the ledger, shared by any number of replicas."""

import contextlib
import hashlib
import ipaddress
import os
import subprocess
import time
from collections.abc import Callable, Iterable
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

from gateway import state
from gateway.db.batch import BatchingTransaction, ReadingTransaction
from gateway.db.database import HOW_TO_ACCEPT, BadLedger, witness_folder
from gateway.db.keyring import Keyring
from gateway.db.sql import Transaction
from gateway.db.tables import metadata
from gateway.times import Clock, system_clock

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
# Each statement must see what was committed while it waited for a lock. The settings are for each transaction, so that
# they hold behind a pooler too. The first frees the locks of a paused replica. The planner cannot see a batch's
# parameters, and would scan a table in the hope of an early match, or compile a plan for rows that are not there.
_BEGIN = """
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SELECT pg_postmaster_start_time()::text,
        set_config('idle_in_transaction_session_timeout', '3s', true), set_config('lock_timeout', '5s', true),
        set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true),
        CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END
"""
_NOW = "(extract(epoch FROM clock_timestamp()) * 1000)::bigint"
# A row that holds the ids of its own table and transaction. A restore keeps that value, but changes both real ids.
_ORIGIN = "'settings'::regclass::oid || '/' || txid_current() % 4294967296"
_MARK_ORIGIN = f"INSERT INTO settings VALUES ('ledger/origin', {_ORIGIN}) ON CONFLICT (name) DO NOTHING"
_MOVE_ORIGIN = (
    f"UPDATE settings SET value = {_ORIGIN} WHERE name = 'ledger/origin' AND value <> tableoid || '/' || xmin"
)
_SERVER = "SELECT pg_postmaster_start_time(), host(inet_server_addr()), current_setting('port'), current_database()"
_PREPARE_AFTER = 2
_PLAN_SECONDS = 2
_JOB_ERRORS = (psycopg.IntegrityError, psycopg.DataError, errors.DeadlockDetected, errors.ProgramLimitExceeded)


class Postgres:
    reach = "every gateway that uses this database"
    dialect: Dialect = psycopg_dialect.dialect(paramstyle="pyformat")  # type: ignore[no-untyped-call]
    error: type[Exception] = psycopg.Error

    def __init__(self, url: str, clock: Clock, keys: Keyring) -> None:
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
        self._replan_at = 0.0
        self.clock: Clock = clock

    def prepare(self) -> None:
        """An administrator creates the database."""

    def connect(self) -> psycopg.Connection[Any]:
        connection = psycopg.connect(**self._options, prepare_threshold=None, autocommit=True)
        # Behind a pooler, each transaction may get a session that lacks the prepared statements.
        if _is_direct(connection):
            connection.prepare_threshold = _PREPARE_AFTER
        return connection

    def begin(self, connection: Any, locks: Iterable[bytes]) -> Transaction:
        locks = list(locks)
        replan = ""
        if connection.prepare_threshold and time.monotonic() >= self._replan_at:
            # A plan that was made while a table was small may read all of it, and PostgreSQL would keep that plan.
            replan, self._replan_at = "DISCARD PLANS", time.monotonic() + _PLAN_SECONDS
        cursor = connection.execute(f"{_BEGIN}; {_locking(locks)}; {replan}", prepare=False)
        server, now = cursor.set_result(1).fetchone()[0], self._now(cursor.set_result(2).fetchone()[1])

        def lock(names: list[bytes]) -> None:
            cursor.execute(_locking(names), prepare=False)

        return BatchingTransaction(cursor, self.dialect, now, self._keys, lock, locks, server)

    def roll_back(self, connection: Any) -> None:
        # The driver's own `rollback` also drops the prepared statements, in case the transaction altered a table.
        if connection.pgconn.exec_(b"ROLLBACK").status != psycopg.pq.ExecStatus.COMMAND_OK:
            raise psycopg.OperationalError("the rollback failed")

    def begin_read(self, cursor: Any) -> Transaction:
        cursor.execute(f"SELECT {_NOW}")
        return ReadingTransaction(cursor, self.dialect, self._now(cursor.fetchone()[0]), self._keys)

    def _now(self, server_time: int) -> int:
        """All replicas go by the server's clock, unless a substitute was given."""
        return server_time if self.clock is system_clock else self.clock()

    def wall_clock(self, tx: Transaction) -> int:
        return int(tx.cursor.execute(f"SELECT {_NOW}").fetchone()[0])

    def detect_restore(self, tx: Transaction) -> str | None:
        # This fails until the table has its primary key, so nothing is written while a restore is under way.
        tx.cursor.execute(_MARK_ORIGIN)
        return "It was restored from a dump." if tx.cursor.execute(_MOVE_ORIGIN).rowcount else None

    def timeline(self, tx: Transaction) -> str:
        # A service that has replaced PostgreSQL's storage may have no WAL to ask about.
        refusals = (psycopg.NotSupportedError, errors.ObjectNotInPrerequisiteState, errors.InsufficientPrivilege)
        with contextlib.suppress(*refusals), tx.cursor.connection.transaction():
            return str(tx.cursor.execute("SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)").fetchone()[0])
        return ""

    def advice_if_lost(self, error: Exception) -> str | None:
        if not isinstance(error, errors.UndefinedTable):
            return None
        return f"Its tables are gone. Restore them, or make new ones with `onceward ledger migrate`. {HOW_TO_ACCEPT}"

    def is_outage(self, error: Exception) -> bool:
        return isinstance(error, psycopg.Error) and not isinstance(error, _JOB_ERRORS)

    def is_broken(self, connection: Any) -> bool:
        return bool(connection.closed)

    def inspection_engine(self) -> Engine:
        return create_engine(
            "postgresql+psycopg://",
            creator=partial(psycopg.connect, **self._options, prepare_threshold=None),
            isolation_level="READ COMMITTED",
            poolclass=NullPool,
        )

    def migration_engine(self) -> Engine:
        engine = self.inspection_engine()
        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(_locking([b"migration"])))
        return engine

    def reading_engine(self) -> AsyncEngine:
        return create_async_engine(
            "postgresql+psycopg://",
            async_creator=lambda: psycopg.AsyncConnection.connect(**self._options, prepare_threshold=None),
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
            options = self._direct_options(connection)
            # For a ledger that only an earlier release has served. A standby or a backup's own role cannot write.
            with contextlib.suppress(errors.ReadOnlySqlTransaction, errors.InsufficientPrivilege):
                connection.execute(_MARK_ORIGIN)
        # The database may hold other programs' data too.
        tables = [f"--table={schema}.{table}" for table in (*metadata.tables, "alembic_version")]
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

    def _direct_options(self, connection: psycopg.Connection[Any]) -> dict[str, Any]:
        """Returns the options for reaching this connection's server without a pooler. Raises BadLedger.

        pg_dump empties its session's search path, and a pooler would hand that session to the gateways afterwards.
        """
        if _is_direct(connection):
            return dict(self._options)
        started, address, port, name = connection.execute(_SERVER).fetchall()[0]
        beside_the_pooler = address is None or ipaddress.ip_address(address).is_loopback
        options = self._options | {"port": port, "dbname": name} | ({} if beside_the_pooler else {"host": address})
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(**options) as direct:
            if direct.execute(_SERVER).fetchall()[0][0] == started:
                return options
        raise BadLedger(
            f"cannot back up the ledger {self.name}: pg_dump cannot work through a connection pooler, and the server "
            "behind it cannot be reached from here. Give the server's own URL with --ledger"
        )

    def witness_folders(self) -> list[Path]:
        # One database may hold several ledgers, in schemas that the user or the options choose.
        ledger_name = " ".join([self.name, *(self._options.get(name, "") for name in ("service", "user", "options"))])
        return [witness_folder(state.folder(), ledger_name)]

    def register_replica(self, replica: str, on_loss: Callable[[str], None]) -> None:
        """Replicas may be on other machines, so only their leases show that they are alive."""

    def has_exited(self, replica: str) -> bool:
        return False

    def close(self) -> None:
        """The writer and the engines close their own connections."""


def _is_direct(connection: psycopg.Connection[Any]) -> bool:
    """A pooler greets its clients with a process id of its own making, so that it can route their cancellations."""
    return connection.execute("SELECT pg_backend_pid()").fetchall() == [(connection.info.backend_pid,)]


def _locking(names: list[bytes]) -> str:
    """Takes the locks in one order, so that two groups cannot deadlock, and gives the server's time after that."""
    numbers = sorted({int.from_bytes(hashlib.sha256(name).digest()[:8], signed=True) for name in set(names)})
    each = f"unnest('{{{','.join(map(str, numbers))}}}'::bigint[])"
    return f"SELECT count(pg_advisory_xact_lock(name)), {_NOW} FROM {each} AS name"

"""SQLite as the ledger: one file, in WAL mode with full sync, for the gateways of one machine."""

import contextlib
import fcntl
import os
import sqlite3
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import URL, NullPool, create_engine, event
from sqlalchemy.dialects import sqlite
from sqlalchemy.engine import Dialect, Engine
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from gateway.budgets.loops import Kind
from gateway.ledger.database import BadLedger
from gateway.ledger.encryption import Keyring
from gateway.ledger.payloads import Payload
from gateway.ledger.sql import Transaction
from gateway.operations.states import Check, State
from gateway.policy.rules import Effect, OnUnknown
from gateway.times import Clock, system_clock

_T = TypeVar("_T")

_BUSY_SECONDS = 3
_MIGRATION_BUSY_SECONDS = 120
_PRAGMAS = (
    "synchronous = FULL",
    "fullfsync = ON",
    "foreign_keys = ON",
    "secure_delete = ON",
    "cache_size = -16000",
    # Each checkpoint copies the same few index pages again.
    "wal_autocheckpoint = 4000",
    f"journal_size_limit = {64 << 20}",
)


# For a value with no adapter, the driver raises and drops an error before it binds it as these do.
sqlite3.register_adapter(type(None), {None: None}.get)
sqlite3.register_adapter(bytes, bytes)
sqlite3.register_adapter(bool, int)
for _words in (State, Check, Effect, OnUnknown, Payload, Kind):
    sqlite3.register_adapter(_words, str)


class Sqlite:
    reach = "only gateways on this machine that open this same file"
    group = 128
    dialect: Dialect = sqlite.dialect(paramstyle="qmark")
    error: type[Exception] = sqlite3.Error

    def __init__(self, path: Path, clock: Clock = system_clock, keys: Keyring | None = None) -> None:
        self.path = path
        self.name = str(path)
        self.clock = clock
        self._keys = keys or Keyring()
        self._inode: int | None = None
        self._glancing: sqlite3.Connection | None = None
        self._presences = Path(f"{path.resolve()}-replicas")
        self._presence: tuple[Path, int] | None = None

    def prepare(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # SQLite gives its -wal and -shm files the mode of this one.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except OSError as error:
            raise BadLedger(f"cannot create the ledger {self.name}: {error.strerror}") from None

    def connect(self, busy_seconds: float = _BUSY_SECONDS) -> sqlite3.Connection:
        self._still_there()
        uri = f"{self.path.absolute().as_uri()}?mode=rw"
        connection = sqlite3.connect(
            uri, uri=True, timeout=busy_seconds, isolation_level=None, cached_statements=256, check_same_thread=False
        )
        try:
            _enter_wal_mode(connection, busy_seconds)
            for pragma in _PRAGMAS:
                connection.execute(f"PRAGMA {pragma}")
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def begin(self, connection: Any, locks: Iterable[bytes]) -> Transaction:
        self._still_there()
        # One writer at a time, so no lock by name is needed. A script lets go of the interpreter only once.
        return Transaction(connection.executescript("BEGIN IMMEDIATE"), self.dialect, self.clock(), self._keys)

    def _still_there(self) -> None:
        """SQLite goes on writing to a file that was deleted or replaced, and those writes are lost with the process."""
        if self._inode is not None and self._inode != _inode_of(self.path):
            raise sqlite3.OperationalError("the file was deleted or replaced while the gateway ran (restart it)")

    def reading(self, cursor: Any) -> Transaction:
        cursor.execute("BEGIN")
        return Transaction(cursor, self.dialect, self.clock(), self._keys)

    def glance(self, question: Callable[[Transaction], _T]) -> _T:
        """On the caller's thread, and so it fails rather than wait for a lock."""
        connection = self._glancing = self._glancing or self.connect(busy_seconds=0)
        try:
            return question(self.reading(connection.cursor()))
        finally:
            connection.rollback()

    def is_outage(self, error: Exception) -> bool:
        return type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError)

    def is_broken(self, connection: Any) -> bool:
        return False

    def _connect_read_only(self) -> sqlite3.Connection:
        return sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=ro", uri=True, timeout=_MIGRATION_BUSY_SECONDS)

    def check(self) -> None:
        try:
            with contextlib.closing(self._connect_read_only()) as connection:
                (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
        except sqlite3.OperationalError as error:
            raise BadLedger(f"cannot open the ledger {self.name}: {error}") from None
        except sqlite3.DatabaseError as error:
            verdict = str(error)
        if verdict != "ok":
            raise BadLedger(
                f"the ledger {self.name} is corrupt ({' '.join(verdict.split())}). It was left untouched. "
                "A new ledger would forget what has been done, so restore a backup if you have one"
            )

    def back_up(self, target: Path) -> None:
        try:
            with contextlib.closing(self._connect_read_only()) as connection:
                connection.execute("VACUUM INTO ?", [str(target.absolute())])
        except sqlite3.Error as error:
            raise BadLedger(f"cannot back up the ledger {self.name}: {error}") from None

    def inspection_engine(self) -> Engine:
        return create_engine("sqlite://", creator=self._connect_read_only, poolclass=NullPool)

    def migration_engine(self) -> Engine:
        engine = create_engine("sqlite://", creator=lambda: self.connect(_MIGRATION_BUSY_SECONDS), poolclass=NullPool)
        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
        return engine

    def reading_engine(self) -> AsyncEngine:
        url = URL.create(
            "sqlite+aiosqlite", database=self.path.absolute().as_uri(), query={"mode": "rw", "uri": "true"}
        )
        return create_async_engine(
            url, connect_args={"timeout": _BUSY_SECONDS}, pool_size=4, max_overflow=0, pool_reset_on_return=None
        )

    def announce(self, replica: str) -> None:
        """Locks a file. The kernel unlocks it when the process dies, so a restart need not wait for the lease."""
        self._inode = _inode_of(self.path)
        self._presences.mkdir(mode=0o700, exist_ok=True)
        path = self._presences / replica
        self._presence = path, os.open(path, os.O_CREAT | os.O_WRONLY, 0o600)
        fcntl.flock(self._presence[1], fcntl.LOCK_EX)

    def has_exited(self, replica: str) -> bool:
        path = self._presences / replica
        try:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return False
        path.unlink(missing_ok=True)
        return True

    def close(self) -> None:
        if self._glancing:
            self._glancing.close()
            self._glancing = None
        if self._presence:
            self._presence[0].unlink(missing_ok=True)
            os.close(self._presence[1])
            self._presence = None


def _inode_of(path: Path) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def _enter_wal_mode(connection: sqlite3.Connection, busy_seconds: float) -> None:
    """Two processes that switch a new file at the same moment get SQLITE_BUSY with no wait, so wait here."""
    deadline = time.monotonic() + busy_seconds
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
        else:
            return

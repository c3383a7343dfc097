"""SQLite as the ledger, shared by the gateways on one machine.

SQLite goes on using files that were deleted, replaced or overwritten, and what it writes then is lost. So
`_LedgerFiles` checks the files before each transaction, and also checkpoints the write-ahead log (WAL).
"""

import contextlib
import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
from sqlalchemy import URL, NullPool, create_engine, event
from sqlalchemy.dialects import sqlite
from sqlalchemy.engine import Dialect, Engine

from gateway import state
from gateway.db import shared_values
from gateway.db.database import HOW_TO_ACCEPT, BadLedger, LedgerUnavailable, owner_has_exited, witness_folder
from gateway.db.keyring import Keyring
from gateway.db.sql import Transaction
from gateway.times import Clock, format_time, system_clock

# Each checkpoint copies the same few index pages again, so they are far apart.
_WAL_LIMIT = 16 << 20
_RETRY_AFTER_BYTES = 1 << 20

_RESTORED = "ledger/restored"
"""The setting that marks a file as a restored copy, until a gateway has noticed and has stopped writes."""
_GENERATION = "ledger/generation"
"""The setting that holds the number of the last complete checkpoint. The main file's header holds it too."""

_REPLACED = (
    "Its file was deleted or replaced while a gateway ran.",
    "Its -wal file was deleted or replaced while a gateway ran.",
    "Its -shm file was deleted or replaced while a gateway ran.",
)
_OVERWRITTEN = "Its file was emptied, or overwritten with an older copy."


class _FilesLost(Exception):
    """The message says what happened to the files."""


class _LedgerFiles:
    """Opens the files only through SQLite, since closing any other descriptor would drop this process's locks."""

    def __init__(self, path: Path, connect: Callable[[], sqlite3.Connection]) -> None:
        self._path = path
        self._connect = connect
        self._names = (str(path), f"{path.resolve()}-wal", f"{path.resolve()}-shm")
        self._open_connection: sqlite3.Connection | None = None
        self._inodes: list[int | None] = []
        self._main_version: tuple[int, int] | None = None
        self._generation: int | None = None
        self._checkpoint_at = _WAL_LIMIT
        self.to_empty: list[threading.Event] = []
        """One for each request to empty the WAL, which is set if the next checkpoint does."""

    def watch(self) -> None:
        # One connection stays open, since SQLite deletes the -wal and -shm files when the last one closes.
        self._open_connection = self._connect()
        self._open_connection.execute("PRAGMA user_version").fetchall()
        self._inodes = [found and found.st_ino for found in map(_stat, self._names)]

    def need_maintenance(self) -> bool:
        """Raises _FilesLost."""
        main, wal, _ = found = list(map(_stat, self._names))
        for inode, now, what in zip(self._inodes, found, _REPLACED, strict=False):
            if inode != (now and now.st_ino):
                raise _FilesLost(what)
        if wal and wal.st_size <= _WAL_LIMIT:
            self._checkpoint_at = _WAL_LIMIT
        changed = bool(self._inodes) and _version(main) != self._main_version
        return changed or bool(self.to_empty) or (wal is not None and wal.st_size > self._checkpoint_at)

    def check(self) -> int:
        """Returns the main file's generation. Raises _FilesLost."""
        self.need_maintenance()
        generation = self._generation_on_disk()
        if generation is None or generation < (self._generation or 0):
            raise _FilesLost(_OVERWRITTEN)
        return generation

    def maintain(self, connection: sqlite3.Connection, tx: Transaction) -> None:
        """Checks the main file, checkpoints if that is due, and commits `tx`. Raises _FilesLost."""
        main, generation, known = _stat(self._names[0]), self.check(), self._generation
        if known is None and generation < int(shared_values.get(tx, _GENERATION) or 0):
            # An older main file lies under the WAL that a killed gateway left.
            shared_values.put(tx, _RESTORED, _OVERWRITTEN)
        # A new generation makes every copy that was taken until now recognisable as older.
        by_another_program = generation == known and _version(main) != self._main_version
        self._generation, self._main_version = generation, _version(main)
        if self.to_empty:
            self._empty_wal(connection, tx)
        elif known is None or by_another_program or self._wal_size() > self._checkpoint_at:
            connection.execute("PRAGMA shrink_memory")
            self._checkpoint(connection, tx)
        connection.commit()

    def _empty_wal(self, connection: sqlite3.Connection, tx: Transaction) -> None:
        """The commit after a complete checkpoint restarts the WAL, and cuts it down to `journal_size_limit`."""
        requests, self.to_empty = self.to_empty, []
        connection.execute("PRAGMA journal_size_limit = 0")
        try:
            self._checkpoint(connection, tx)
            size = self._wal_size()
            connection.commit()
        finally:
            connection.execute(f"PRAGMA journal_size_limit = {_WAL_LIMIT}")
        for request in requests if self._wal_size() < min(size, _WAL_LIMIT) else ():
            request.set()

    def _checkpoint(self, connection: sqlite3.Connection, tx: Transaction) -> None:
        """Before 3.51.3, SQLite can corrupt a file if one connection restarts the WAL as another begins a checkpoint.

        Only a writer restarts it, so one connection holds the write lock while a second checkpoints. SQLite's automatic
        checkpoints take no such lock, and its FULL ones go on without it when it is busy.
        """
        (current,) = connection.execute("PRAGMA user_version").fetchone()
        generation = max(current, self._generation or 0) + 1
        connection.execute(f"PRAGMA user_version = {generation}")
        connection.commit()
        connection.execute("BEGIN IMMEDIATE")
        with contextlib.closing(self._connect()) as second:
            busy, frames, copied = second.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
        self._generation, self._main_version = self._generation_on_disk(), _version(_stat(self._names[0]))
        # A reader may hold a checkpoint up, and only a later transaction can restart the WAL. So do not retry at once.
        self._checkpoint_at = max(_WAL_LIMIT, self._wal_size() + _RETRY_AFTER_BYTES)
        connection.rollback()
        # SQLite syncs only a complete checkpoint, and a power cut must not leave the header behind the setting.
        if not busy and frames == copied:
            connection.execute("BEGIN IMMEDIATE")
            shared_values.put(tx, _GENERATION, str(generation))

    def _generation_on_disk(self) -> int | None:
        """Reads the main file's header, ignoring the WAL. None if the file is not a database."""
        uri = f"{self._path.absolute().as_uri()}?immutable=1"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            # After a partial checkpoint, the header may count pages that are still in the WAL.
            connection.execute("PRAGMA writable_schema = ON")
            try:
                return int(connection.execute("PRAGMA user_version").fetchone()[0])
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
                    raise
                return None

    def _wal_size(self) -> int:
        return wal.st_size if (wal := _stat(self._names[1])) else 0

    def save_deleted_wal(self) -> None:
        """Checkpoints a deleted WAL that this process still has open, unless a new WAL has been started."""
        if self._open_connection and not self._wal_size() and _version(_stat(self._names[0])) == self._main_version:
            with contextlib.suppress(sqlite3.Error):
                self._open_connection.execute("PRAGMA wal_checkpoint(FULL)").fetchall()

    def close(self) -> None:
        if self._open_connection:
            self._open_connection.close()
            self._open_connection = None


def _stat(name: str) -> os.stat_result | None:
    try:
        return os.stat(name)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        # An outage, which says nothing about the file.
        raise sqlite3.OperationalError(error.strerror) from None


def _version(file: os.stat_result | None) -> tuple[int, int] | None:
    return (file.st_size, file.st_mtime_ns) if file else None


_T = TypeVar("_T")

_SCRATCH = "scratch"
_BUSY_SECONDS = 3
_MIGRATION_BUSY_SECONDS = 120
_PRAGMAS = (
    "synchronous = FULL",
    "fullfsync = ON",
    "foreign_keys = ON",
    "secure_delete = ON",
    "cache_size = -16000",
    # _LedgerFiles checkpoints, in a way that is safe with several writers on every version of SQLite.
    "wal_autocheckpoint = 0",
    f"journal_size_limit = {_WAL_LIMIT}",
)


# These change no value. They spare the driver a slow search for an adapter on each parameter.
sqlite3.register_adapter(type(None), {None: None}.get)
sqlite3.register_adapter(bytes, bytes)
sqlite3.register_adapter(bool, int)


class Sqlite:
    reach = "only gateways on this machine that open this same file"
    dialect: Dialect = sqlite.dialect(paramstyle="qmark")
    error: type[Exception] = sqlite3.Error

    def __init__(self, path: Path, clock: Clock = system_clock, keys: Keyring | None = None) -> None:
        self.path = path
        self.name = str(path)
        self.clock: Clock = clock
        self._keys = keys or Keyring()
        self.loss_advice: str | None = None
        """Set once the files have been lost, after which this process never uses them again."""
        self._on_loss: Callable[[str], None] = lambda evidence: None
        self._files = _LedgerFiles(path, self.connect)
        self._inline_reader: sqlite3.Connection | None = None
        self._replicas_folder = Path(f"{path.resolve()}-replicas")
        self._replica_lock: tuple[Path, int] | None = None

    def prepare(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # SQLite gives its -wal and -shm files the mode of this one.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except OSError as error:
            raise BadLedger(f"cannot create the ledger {self.name}: {error.strerror}") from None

    def mark_as_scratch(self) -> None:
        """For a ledger that is thrown away with its folder, and must leave nothing in the user's state folder."""
        self._replicas_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self._replicas_folder / _SCRATCH).touch()

    def connect(self, busy_seconds: float = _BUSY_SECONDS) -> sqlite3.Connection:
        self._refuse_if_lost()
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
        self._refuse_if_lost()
        with self._detecting_loss():
            if self._files.need_maintenance():
                self._files.maintain(connection, self._begin(connection))
        return self._begin(connection)

    def empty_wal_at_next_write(self) -> threading.Event:
        self._files.to_empty.append(emptied := threading.Event())
        return emptied

    def _begin(self, connection: Any) -> Transaction:
        # One writer at a time, so no lock by name is needed. `executescript` releases the GIL only once.
        return Transaction(connection.executescript("BEGIN IMMEDIATE"), self.dialect, self.clock(), self._keys)

    @contextlib.contextmanager
    def _detecting_loss(self) -> Generator[None]:
        try:
            yield
        except _FilesLost as loss:
            self.loss_advice = f"{loss} Every gateway that uses it must be restarted. {HOW_TO_ACCEPT}"
            self._on_loss(str(loss))
            self._files.save_deleted_wal()
            self._refuse_if_lost()

    def _refuse_if_lost(self) -> None:
        if self.loss_advice:
            raise sqlite3.OperationalError(self.loss_advice)

    def advice_if_lost(self, error: Exception) -> str | None:
        # Files that have been tampered with can fail in any way, even before a transaction begins.
        if not self.loss_advice:
            with contextlib.suppress(sqlite3.Error), self._detecting_loss():
                self._files.check()
        return self.loss_advice

    def wall_clock(self, tx: Transaction) -> int:
        return self.clock()

    def detect_restore(self, tx: Transaction) -> str | None:
        if evidence := shared_values.get(tx, _RESTORED):
            shared_values.drop(tx, _RESTORED)
        return evidence

    def timeline(self, tx: Transaction) -> str:
        return ""

    def roll_back(self, connection: Any) -> None:
        connection.rollback()

    def begin_read(self, cursor: Any) -> Transaction:
        cursor.execute("BEGIN")
        return Transaction(cursor, self.dialect, self.clock(), self._keys)

    def read_inline(self, query: Callable[[Transaction], _T]) -> _T:
        """Runs on the caller's thread, so it fails instead of waiting for a lock."""
        self._refuse_if_lost()
        connection = self._inline_reader = self._inline_reader or self.connect(busy_seconds=0)
        try:
            return query(self.begin_read(connection.cursor()))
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
                f"the ledger {self.name} is corrupt ({' '.join(verdict.split())}). Nothing more is written to it. "
                "A new ledger would forget what has been done, so restore a backup if you have one"
            )

    def back_up(self, target: Path) -> None:
        try:
            with contextlib.closing(self._connect_read_only()) as connection:
                connection.execute("VACUUM INTO ?", [str(target.absolute())])
            with contextlib.closing(sqlite3.connect(target)) as copy, copy:
                tx = Transaction(copy.cursor(), self.dialect, self.clock(), self._keys)
                shared_values.put(tx, _RESTORED, f"It was restored from a backup made at {format_time(tx.now)}.")
                shared_values.drop(tx, _GENERATION)
                copy.execute("PRAGMA user_version = 0")
        except sqlite3.Error as error:
            raise BadLedger(f"cannot back up the ledger {self.name}: {error}") from None

    def inspection_engine(self) -> Engine:
        return create_engine("sqlite://", creator=self._connect_read_only, poolclass=NullPool)

    def migration_engine(self) -> Engine:
        engine = create_engine("sqlite://", creator=lambda: self.connect(_MIGRATION_BUSY_SECONDS), poolclass=NullPool)
        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
        return engine

    def reading_engine(self) -> Engine:
        url = URL.create("sqlite", database=self.path.absolute().as_uri(), query={"mode": "rw", "uri": "true"})
        return create_engine(
            url, connect_args={"timeout": _BUSY_SECONDS}, pool_size=4, max_overflow=0, pool_reset_on_return=None
        )

    def witness_folders(self) -> list[Path]:
        """One is beside the ledger. The other survives when the ledger's whole folder is deleted or restored."""
        beside = self._replicas_folder / "witnesses"
        if (self._replicas_folder / _SCRATCH).exists():
            return [beside]
        elsewhere = state.folder()
        if self.path.resolve().is_relative_to(elsewhere.resolve()):
            elsewhere = platformdirs.user_cache_path("onceward")
        return [beside, witness_folder(elsewhere, os.path.abspath(self.path))]

    def register_replica(self, replica: str, on_loss: Callable[[str], None]) -> None:
        """Starts to watch the ledger's files, and locks a file named after the replica for `has_exited` to test."""
        try:
            self._files.watch()
        except sqlite3.Error as error:
            raise LedgerUnavailable(str(error)) from None
        self._on_loss = on_loss
        self._replicas_folder.mkdir(mode=0o700, exist_ok=True)
        path = self._replicas_folder / replica
        self._replica_lock = path, os.open(path, os.O_CREAT | os.O_WRONLY, 0o600)
        fcntl.flock(self._replica_lock[1], fcntl.LOCK_EX)

    def has_exited(self, replica: str) -> bool:
        path, exited = self._replicas_folder / replica, False
        with contextlib.suppress(OSError), path.open("rb") as file:
            exited = owner_has_exited(file)
        if exited:
            path.unlink(missing_ok=True)
        return exited

    def disconnect(self) -> None:
        if self._inline_reader:
            self._inline_reader.close()
            self._inline_reader = None
        self._files.close()

    def close(self) -> None:
        self.disconnect()
        if self._replica_lock:
            self._replica_lock[0].unlink(missing_ok=True)
            os.close(self._replica_lock[1])
            self._replica_lock = None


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

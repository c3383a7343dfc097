"""Watches a SQLite ledger's files, and copies its write-ahead log (WAL) into the main one.

SQLite goes on using files that were deleted, replaced or overwritten under it, and what it writes then is lost.
"""

import contextlib
import os
import sqlite3
from collections.abc import Callable
from pathlib import Path

from gateway.ledger import settings
from gateway.ledger.sql import Transaction

# Each checkpoint copies the same few index pages again, so they are far apart.
WAL_LIMIT = 16 << 20
_RETRY_AFTER_BYTES = 1 << 20

RESTORED = "ledger/restored"
"""The setting in which a file says that it is not the latest, until a gateway has stopped writes for that."""
GENERATION = "ledger/generation"
"""The setting that holds the number of the last complete checkpoint. The main file's header holds it too."""

_GONE = (
    "Its file was deleted or replaced while a gateway ran.",
    "Its -wal file was deleted or replaced while a gateway ran.",
    "Its -shm file was deleted or replaced while a gateway ran.",
)
_OVERWRITTEN = "Its file was emptied, or overwritten with an older copy."


class Displaced(Exception):
    """The text says what happened to the files."""


class LedgerFiles:
    """It never opens them but through SQLite: closing any other descriptor would drop this process's locks on them."""

    def __init__(self, path: Path, connect: Callable[[], sqlite3.Connection]) -> None:
        self._path = path
        self._connect = connect
        self._names = (str(path), f"{path.resolve()}-wal", f"{path.resolve()}-shm")
        self._keeper: sqlite3.Connection | None = None
        self._inodes: list[int | None] = []
        self._main_as_seen: tuple[int, int] | None = None
        self._generation: int | None = None
        self._checkpoint_at = WAL_LIMIT

    def watch(self) -> None:
        # SQLite itself deletes the -wal and -shm files when the last connection closes.
        self._keeper = self._connect()
        self._keeper.execute("PRAGMA user_version").fetchall()
        self._inodes = [found and found.st_ino for found in map(_stat, self._names)]

    def need_upkeep(self) -> bool:
        """Raises Displaced."""
        main, wal, _ = found = list(map(_stat, self._names))
        for inode, now, what in zip(self._inodes, found, _GONE, strict=False):
            if inode != (now and now.st_ino):
                raise Displaced(what)
        if wal and wal.st_size <= WAL_LIMIT:
            self._checkpoint_at = WAL_LIMIT
        changed = bool(self._inodes) and _version(main) != self._main_as_seen
        return changed or (wal is not None and wal.st_size > self._checkpoint_at)

    def check(self) -> int:
        """Gives the main file's generation. Raises Displaced."""
        self.need_upkeep()
        generation = self._generation_on_disk()
        if generation is None or generation < (self._generation or 0):
            raise Displaced(_OVERWRITTEN)
        return generation

    def upkeep(self, connection: sqlite3.Connection, tx: Transaction) -> None:
        """Checks the main file, and checkpoints if that is due. It commits `tx`. Raises Displaced."""
        main, generation, known = _stat(self._names[0]), self.check(), self._generation
        if known is None and generation < int(settings.get(tx, GENERATION) or 0):
            # An older main file lies under the WAL that a killed gateway left.
            settings.put(tx, RESTORED, _OVERWRITTEN)
        # A new generation makes every copy that was taken until now recognisable as older.
        by_another_program = generation == known and _version(main) != self._main_as_seen
        self._generation, self._main_as_seen = generation, _version(main)
        if known is None or by_another_program or self._wal_size() > self._checkpoint_at:
            connection.execute("PRAGMA shrink_memory")
            self._checkpoint(connection, tx)
        connection.commit()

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
        self._generation, self._main_as_seen = self._generation_on_disk(), _version(_stat(self._names[0]))
        # A reader may hold it up. Only a transaction that begins after it can restart the WAL.
        self._checkpoint_at = max(WAL_LIMIT, self._wal_size() + _RETRY_AFTER_BYTES)
        connection.rollback()
        # SQLite syncs only a complete one, and a power cut must not leave the header behind the setting.
        if not busy and frames == copied:
            connection.execute("BEGIN IMMEDIATE")
            settings.put(tx, GENERATION, str(generation))

    def _generation_on_disk(self) -> int | None:
        """From the main file alone, whatever the WAL holds. None if that is not a database."""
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

    def salvage(self) -> None:
        """Saves the commits in a deleted WAL, which this process still has open, unless a new one has been begun."""
        if self._keeper and not self._wal_size() and _version(_stat(self._names[0])) == self._main_as_seen:
            with contextlib.suppress(sqlite3.Error):
                self._keeper.execute("PRAGMA wal_checkpoint(FULL)").fetchall()

    def close(self) -> None:
        if self._keeper:
            self._keeper.close()
            self._keeper = None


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

"""What the ledger needs from a database, and the errors that the ledger raises."""

import fcntl
import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol

from sqlalchemy.engine import Dialect, Engine

from gateway.db.sql import Transaction

if TYPE_CHECKING:
    # It brings in the ORM, of 6 MB, which a SQLite ledger does without.
    from sqlalchemy.ext.asyncio import AsyncEngine

HOW_TO_ACCEPT = (
    "An operator must check the upstreams for writes that it lacks, since a retry of one would be sent again, "
    "and then run `onceward ledger accept`."
)
"""Ends every message about a ledger that may have lost commits."""


class BadLedger(Exception):
    """The ledger cannot be opened. The message names the ledger, the cause and the next step."""


class LedgerUnavailable(Exception):
    """The database is down, locked or full.

    `in_doubt` means that the change may have been committed anyway. `advice` is set if the ledger has been lost, which
    waiting will not fix. It says what happened and what to do.
    """

    def __init__(self, cause: str, *, in_doubt: bool = False, advice: str | None = None) -> None:
        super().__init__(cause)
        self.advice = advice
        self.in_doubt = in_doubt


class WrongState(Exception):
    """The request does not fit the state that the ledger holds. The message says what can be done instead."""


class Database(Protocol):
    """SQLite or PostgreSQL."""

    name: str
    """For messages. It holds no password."""
    reach: str
    """Says, for the log, which gateways deduplicate against each other through this ledger."""
    dialect: Dialect
    error: type[Exception]
    """The base class of the driver's errors."""
    clock: Callable[[], int]
    """This machine's wall clock, unless a test or a replay has given a substitute."""

    def prepare(self) -> None:
        """Makes the database ready to be migrated. Raises BadLedger."""

    def connect(self) -> Any:
        """Returns a DB-API connection that begins no transaction by itself."""

    def begin(self, connection: Any, locks: Iterable[bytes]) -> Transaction:
        """Begins a transaction that may write."""

    def roll_back(self, connection: Any) -> None: ...

    def begin_read(self, cursor: Any) -> Transaction:
        """Begins a transaction on a cursor of the reading engine."""

    def wall_clock(self, tx: Transaction) -> int:
        """Reads the wall clock of the machine that the database runs on."""

    def detect_restore(self, tx: Transaction) -> str | None:
        """Returns the evidence that this ledger is a restored copy. Each restore is reported once."""

    def timeline(self, tx: Transaction) -> str:
        """Returns an id that changes when a standby is promoted. Empty if the database has no standbys."""

    def is_outage(self, error: Exception) -> bool:
        """Whether the database as a whole has failed, and not just one statement."""

    def is_broken(self, connection: Any) -> bool:
        """Whether the connection has closed, so that a new one may work."""

    def advice_if_lost(self, error: Exception) -> str | None:
        """If this outage means that the ledger is lost, says what happened and what to do."""

    def check(self) -> None:
        """Raises BadLedger if the database is corrupt."""

    def back_up(self, target: Path) -> None:
        """Writes a consistent copy into an empty file, while others write. Raises BadLedger."""

    def inspection_engine(self) -> Engine:
        """Returns an engine for looking at a database that may belong to another program."""

    def migration_engine(self) -> Engine:
        """Returns an engine whose transactions exclude every other migration."""

    def reading_engine(self) -> "Engine | AsyncEngine": ...

    def witness_folders(self) -> list[Path]:
        """Where gateways record, outside the database, how many commits they have made in it."""

    def register_replica(self, replica: str, on_loss: Callable[[str], None]) -> None:
        """Marks this process as that replica until `close`. `on_loss` is told if the database's files are lost."""

    def has_exited(self, replica: str) -> bool:
        """True only if the replica has certainly exited, so that nobody need wait for its lease to end."""

    def close(self) -> None: ...


def witness_folder(root: Path, ledger_name: str) -> Path:
    return root / "witnesses" / hashlib.sha256(os.fsencode(ledger_name)).hexdigest()[:32]


def owner_has_exited(file: BinaryIO) -> bool:
    """For a file that a process keeps locked while it runs. The kernel unlocks the file when the process dies."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

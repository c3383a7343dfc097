"""What the ledger needs from a database, and the ways in which a change can fail."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from sqlalchemy.engine import Dialect, Engine
from sqlalchemy.ext.asyncio import AsyncEngine

from gateway.ledger.sql import Transaction


class BadLedger(Exception):
    """The ledger cannot be opened. The text names it, the cause and the next step."""


class LedgerUnavailable(Exception):
    """The database is down, locked or full. `in_doubt`: the change may have been committed all the same."""

    def __init__(self, cause: str, *, in_doubt: bool = False) -> None:
        super().__init__(cause)
        self.in_doubt = in_doubt


class WrongState(Exception):
    """What was asked does not fit the state that the ledger holds. The text says what can be done instead."""


class Database(Protocol):
    name: str
    """For messages. It holds no password."""
    reach: str
    """Which gateways this ledger protects against each other."""
    group: int
    """How many changes one transaction takes."""
    dialect: Dialect
    error: type[Exception]
    """The base of the driver's errors."""

    def prepare(self) -> None:
        """Makes it ready to be migrated. Raises BadLedger."""

    def connect(self) -> Any:
        """A DB-API connection that begins no transaction by itself."""

    def begin(self, connection: Any, locks: Iterable[bytes]) -> Transaction:
        """Begins a transaction that may write."""

    def reading(self, cursor: Any) -> Transaction:
        """Wraps a cursor of the reading engine."""

    def is_outage(self, error: Exception) -> bool:
        """Whether this is the database's trouble, and not that of one statement or one race."""

    def is_broken(self, connection: Any) -> bool:
        """Whether the connection itself has gone, which a new one may mend."""

    def check(self) -> None:
        """Raises BadLedger if it is damaged."""

    def back_up(self, target: Path) -> None:
        """Writes a consistent copy into an empty file, while others write. Raises BadLedger."""

    def inspection_engine(self) -> Engine:
        """An engine for looking at a database that may not be ours to change."""

    def migration_engine(self) -> Engine:
        """An engine whose transactions shut out every other migration."""

    def reading_engine(self) -> AsyncEngine: ...

    def announce(self, replica: str) -> None:
        """Lets `has_exited` know of this replica, until `close`."""

    def has_exited(self, replica: str) -> bool:
        """True only if it is certain, without waiting for the lease to end."""

    def close(self) -> None: ...

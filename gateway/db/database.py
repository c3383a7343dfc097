"""What the ledger needs from a database, and the ways in which a change can fail."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from sqlalchemy.engine import Dialect, Engine
from sqlalchemy.ext.asyncio import AsyncEngine

from gateway.db.sql import Transaction

if TYPE_CHECKING:
    from gateway.db.clock import SteadyClock
    from gateway.ledger.continuity import Continuity

HOW_TO_ACCEPT = (
    "An operator must check the upstreams for writes that it lacks, since a retry of one would be sent again, "
    "and then run `onceward ledger accept`."
)


class BadLedger(Exception):
    """The ledger cannot be opened. The text names it, the cause and the next step."""


class LedgerUnavailable(Exception):
    """The database is down, locked or full. `in_doubt`: the change may have been committed all the same.

    `advice` is set if the ledger has been lost, which waiting will not mend. It says what was seen, and the way on.
    """

    def __init__(self, cause: str, *, in_doubt: bool = False, advice: str | None = None) -> None:
        super().__init__(cause)
        self.advice = advice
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
    server: object
    """It changes when the latest transaction began on another server, or on one that has restarted."""
    steady_clock: "SteadyClock | None"
    continuity: "Continuity | None"

    def keep_time(self) -> None:
        """Sets `steady_clock`, unless a clock was given to stand for the passing of time."""

    def clock(self) -> int:
        """The wall clock on this machine, or the clock that was given."""

    def wall_clock(self, tx: Transaction) -> int:
        """The database's own, at this moment."""

    def signs_of_restore(self, tx: Transaction) -> str | None:
        """What shows that this ledger is a restored copy. It is said once."""

    def timeline(self, tx: Transaction) -> str:
        """It changes when a standby is promoted. Empty if the database has no such thing."""

    def advice_on(self, error: Exception) -> str | None:
        """If this outage is the loss of the ledger: what was seen, and the way on."""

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
        """Until `close`, this process is that replica: it keeps time and `continuity`, and `has_exited` sees it."""

    def has_exited(self, replica: str) -> bool:
        """True only if it is certain, without waiting for the lease to end."""

    def close(self) -> None: ...

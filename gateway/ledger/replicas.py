"""Which replicas are alive, the recovery of what a dead one left behind, and whether the ledger has all their commits.

Each replica counts its commits twice: in the ledger, and in witness files outside it. A ledger whose count is lower
than a witness's was deleted, replaced, restored or failed over. All writes then stop, since a retry of a lost one would
be sent again.
"""

import asyncio
import contextlib
import fcntl
import itertools
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Text, bindparam, delete, select, update

from gateway.core.operation import Operation, State
from gateway.core.outcome import Ending, Outcome
from gateway.db import shared_values
from gateway.db.database import Database, LedgerUnavailable, owner_has_exited
from gateway.db.ledger import TIMEOUT_SECONDS, Ledger
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.gateways import LEASE, replicas
from gateway.db.tables.gateways import settings as settings_table
from gateway.db.tables.operations import operations as operations_table
from gateway.db.tables.operations import waiters
from gateway.db.writer import CommitHooks
from gateway.ledger import operations, outcomes, runs, stops
from gateway.telemetry import logs
from gateway.times import SECOND, format_time, new_id, uptime

_FILE_BYTES = 512


class Witness(Struct, frozen=True, array_like=True):
    """What one process records of its commits, outside the ledger."""

    replica: str
    commits: int = 0
    at: int = 0
    """The ledger's time at the last commit."""
    loss: str | None = None
    """What happened to the ledger, if the process saw its files disappear."""


class _WitnessFiles:
    """This process's witness, in one file in each folder. The files stay locked while the process runs.

    A file is written after the commit that it counts, and is not synced each time. A crash or a power cut can leave it
    behind the ledger or unreadable, but never ahead, so neither raises a false alarm.
    """

    def __init__(self, replica: str, folders: list[Path]) -> None:
        self._paths = [folder / replica for folder in folders]
        self._open: list[int] = []

    def create(self, witness: Witness) -> None:
        """Creates the files and their folders, which may have been deleted."""
        for path in self._paths:
            try:
                for folder in reversed([path.parent, *path.parents[1:3]]):
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                draft = path.with_suffix(".new")
                self._open.append(file := os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600))
                fcntl.flock(file, fcntl.LOCK_EX)
                os.pwrite(file, _encode(witness), 0)
                os.fsync(file)
                draft.replace(path)
            except OSError as error:
                advice = "A ledger that is lost while no gateway runs may go unnoticed. Make this folder writable."
                logs.warning("no_witness", folder=path.parent, cause=error.strerror, advice=advice)

    def write(self, witness: Witness) -> None:
        data = _encode(witness)
        for file in self._open:
            with contextlib.suppress(OSError):
                os.pwrite(file, data, 0)

    def others(self) -> Iterator[tuple[Witness, Path | None]]:
        """Yields the witness of each other process, with the file's path if that process has exited."""
        for own in self._paths:
            for path in own.parent.glob("replica_*"):
                with contextlib.suppress(OSError), path.open("rb") as file:
                    exited = owner_has_exited(file)
                    if path != own and (witness := _decode(file.read(_FILE_BYTES))):
                        yield witness, path if exited else None

    def close(self) -> None:
        while self._open:
            os.close(self._open.pop())


def _encode(witness: Witness) -> bytes:
    text = msgspec.json.encode(witness)
    return (b"%08x%s" % (zlib.crc32(text), text)).ljust(_FILE_BYTES)


def _decode(data: bytes) -> Witness | None:
    text = data[8:].rstrip()
    return msgspec.json.decode(text, type=Witness) if text and data[:8] == b"%08x" % zlib.crc32(text) else None


_FAILOVER_WAIT = 30 * SECOND
"""How long replicas have, after a failover, to confirm that the new primary has all their commits."""

_COMMITS, _ACCEPTED, _TIMELINE, _UNCONFIRMED = (
    f"ledger/{name}" for name in ("commits/", "accepted_at", "timeline", "unconfirmed")
)
_NEXT = bindparam("next", type_=Text)
# The ledger already holds the next count if the last commit went through unacknowledged.
_COUNT = Statement(
    update(settings_table)
    .where(settings_table.c.name == bindparam("row"))
    .where(settings_table.c.value.in_([bindparam("last", type_=Text), _NEXT]))
    .values(value=_NEXT)
)
_REPLICAS = Statement(select(replicas.c.id))
LOCK = b"continuity"


class Continuity(CommitHooks):
    """Counts each transaction of this process, and audits the ledger whenever commits may have been lost."""

    def __init__(self, replica: str, database: Database) -> None:
        self._database = database
        self._own = Witness(replica)
        self._files = _WitnessFiles(replica, database.witness_folders())
        self._row = _COMMITS + replica
        self._audited_server: str | None = None
        self._audit_due: float = 0

    def before_jobs(self, tx: Transaction) -> Callable[[], None] | None:
        commits = self._own.commits
        audited = tx.server == self._audited_server and tx.now < self._audit_due
        if audited and tx.likely_changes(_COUNT, self._row, row=self._row, last=str(commits), next=str(commits + 1)):
            return None
        return self._audit(tx)

    def after_commit(self, at: int) -> None:
        self._own = Witness(self._own.replica, self._own.commits + 1, at)
        self._files.write(self._own)

    def _audit(self, tx: Transaction) -> Callable[[], None]:
        """Compares the ledger with every witness. Returns a function to call once `tx` is committed."""
        tx.lock([LOCK])
        # Read the files before the ledger, since a live process may commit again at any moment.
        others = list(self._files.others())
        loss = self._database.detect_restore(tx) or _find_loss(tx, [self._own, *(witness for witness, _ in others)])
        exited = {path: witness.replica for witness, path in others if path}
        waiting = _confirm_failover(tx, self._database.timeline(tx), {self._own.replica, *exited.values()})
        if waiting and tx.now >= waiting.at + _FAILOVER_WAIT:
            loss = loss or "PostgreSQL failed over, and a gateway that used the old primary has not come back."
            _end_failover_wait(tx)
        if loss:
            stops.doubt_ledger(tx, loss)
        shared_values.put(tx, self._row, str(self._own.commits + 1))
        doubt = stops.ledger_doubt(tx)

        def committed() -> None:
            first = not self._own.commits
            self.after_commit(tx.now)
            if first:
                self._files.create(self._own)
            self._audited_server, self._audit_due = tx.server, tx.now + SECOND if waiting else float("inf")
            # This process has now committed after the exited ones, so its own witness covers theirs.
            for path in exited:
                with contextlib.suppress(OSError):
                    path.unlink()
            if doubt and (loss or first):
                logs.warning("ledger_in_doubt", ledger=self._database.name, advice=doubt.note)

        return committed

    def record_loss(self, loss: str) -> None:
        """Leaves word of a loss for the next gateway to start, since this one can no longer write to the ledger."""
        self._files.create(replace(self._own, loss=loss))

    def close(self) -> None:
        self._files.close()


def _find_loss(tx: Transaction, witnesses: list[Witness]) -> str | None:
    # An operator has accepted every earlier loss, but witnesses on other machines do not know that.
    accepted_at = int(shared_values.get(tx, _ACCEPTED) or 0)
    current = [witness for witness in witnesses if witness.commits and witness.at >= accepted_at]
    for witness in sorted(current, key=lambda witness: witness.at, reverse=True):
        if witness.loss:
            return witness.loss
        if int(shared_values.get(tx, _COMMITS + witness.replica) or 0) < witness.commits:
            return f"It lacks what was committed at {format_time(witness.at)}, so it was deleted, replaced or set back."
    return None


def _confirm_failover(tx: Transaction, timeline: str, confirmed: set[str]) -> runs.Stop | None:
    """Stops writes after a failover until every replica has checked its own count. Returns that stop while it lasts.

    Otherwise a replica that lost nothing could send the retry of a write that another replica has lost.
    """
    known, unconfirmed = shared_values.get(tx, _TIMELINE), set((shared_values.get(tx, _UNCONFIRMED) or "").split())
    if timeline and timeline != known:
        shared_values.put(tx, _TIMELINE, timeline)
        unconfirmed |= {replica for (replica,) in tx.rows(_REPLICAS)} if known else set()
    if unconfirmed - confirmed:
        shared_values.put(tx, _UNCONFIRMED, " ".join(unconfirmed - confirmed))
        return stops.await_replicas(tx)
    if unconfirmed:
        _end_failover_wait(tx)
    return None


def _end_failover_wait(tx: Transaction) -> None:
    shared_values.drop(tx, _UNCONFIRMED)
    stops.lift(tx, runs.ALL_WRITES, runs.FAILOVER)


def accept_ledger(tx: Transaction, actor: str, note: str | None) -> None:
    """Lets writes go on with the ledger as it is. The caller holds LOCK."""
    stops.trust_ledger(tx, actor, note)
    _end_failover_wait(tx)
    shared_values.put(tx, _ACCEPTED, str(tx.now))


RECOVERED_AT_ONCE = 200

_LOST = Outcome(Ending.LOST, "the gateway that sent it stopped before the answer came")
_ONE = replicas.c.id == bindparam("replica")
_RENEW = Statement(update(replicas).where(_ONE).values(lease_ends=bindparam("lease_ends")))
_JOIN = inserting(replicas)
_ALL = Statement(select(replicas.c.id, replicas.c.lease_ends))
_END_LEASE = Statement(delete(replicas).where(_ONE))
_END_IF_NOT_RENEWED = Statement(delete(replicas).where(_ONE, replicas.c.lease_ends == bindparam("seen")))
_ALIVE = select(replicas.c.id)
_ORPHANS = Statement(
    select(*operations.COLUMNS)
    .where(operations_table.c.state == State.SENT.value, operations_table.c.owner.not_in(_ALIVE))
    .limit(RECOVERED_AT_ONCE)
)
_DROP_WAITERS = Statement(delete(waiters).where(waiters.c.replica.not_in(_ALIVE)).returning(waiters.c.operation))
_MAYBE_HEARD = Statement(
    update(operations_table).where(operations_table.c.id == bindparam("id")).values(maybe_heard=True)
)


def renew_lease(tx: Transaction, replica: str) -> bool:
    """Returns False if the replica had no lease, because it is new or the others took it for dead."""
    renewed = tx.run(_RENEW, replica=replica, lease_ends=tx.now + LEASE) > 0
    if not renewed:
        tx.run(_JOIN, id=replica, lease_ends=tx.now + LEASE)
    return renewed


def count_alive(tx: Transaction) -> int:
    return len(tx.rows(_ALL))


def end_lease(tx: Transaction, replica: str) -> None:
    tx.run(_END_LEASE, replica=replica)


def end_dead_leases(tx: Transaction, has_exited: Callable[[str], bool], *, grace_period: bool = False) -> None:
    """Ends the leases of replicas that have exited. Outside a grace period, also ends leases that have run out."""
    for replica, lease_ends in tx.rows(_ALL):
        if has_exited(replica) or (lease_ends <= tx.now and not grace_period):
            tx.run(_END_IF_NOT_RENEWED, replica=replica, seen=lease_ends)


def recover(tx: Transaction) -> list[Operation]:
    """Marks as unknown a batch of the operations that dead replicas had in flight, and their answers as missed."""
    orphans = [operations.from_row(row) for row in tx.rows(_ORPHANS)]
    tx.lock(orphan.content for orphan in orphans)
    for (operation,) in tx.rows(_DROP_WAITERS):
        tx.run(_MAYBE_HEARD, id=operation)
        outcomes.note_missed(tx, operation)
    return [outcomes.finish(tx, orphan, _LOST) for orphan in orphans]


_RENEW_SECONDS = 1.0
# The lease is trusted for a little less than the database grants it.
_TRUSTED_SECONDS = LEASE / 1000 - 1
# After an outage every lease has run out. The others get this long to renew theirs before they count as dead.
_GRACE_SECONDS = 3.0


class Replica:
    """This process, as one of the gateways that share a ledger."""

    def __init__(self, ledger: Ledger, monotonic: Callable[[], float] = lambda: uptime() / SECOND) -> None:
        self.id = new_id("replica")
        self.others_seen = 0
        """Counts the seconds in which another replica was seen alive."""
        self.ledger_scanned = asyncio.Event()
        """Clear while the ledger is being scanned for corruption. No write is claimed until it is set."""
        self.ledger_scanned.set()
        self._ledger = ledger
        self._monotonic = monotonic
        self._serial = itertools.count()
        self._term = 0
        self._trusted_until = float("-inf")
        self._grace_until = float("-inf")

    def next_id(self) -> str:
        return f"{self.id[-12:]}.{next(self._serial)}"

    def holds(self, term: int) -> bool:
        """Whether the lease has been unbroken since `term` began. If not, others may have recovered our operations."""
        return term == self._term and self._monotonic() < self._trusted_until

    async def term(self) -> int:
        """Renews a lapsed lease, and returns a number that rises with each lapse. Raises LedgerUnavailable."""
        if not self.ledger_scanned.is_set():
            await self._wait_for_scan()
        if not self.holds(self._term):
            await self.renew()
        return self._term

    async def _wait_for_scan(self) -> None:
        try:
            await asyncio.wait_for(self.ledger_scanned.wait(), TIMEOUT_SECONDS)
        except TimeoutError:
            raise LedgerUnavailable("it is still being scanned for corruption") from None

    async def start(self) -> None:
        """Raises LedgerUnavailable."""
        continuity = Continuity(self.id, self._ledger.database)
        self._ledger.database.register_replica(self.id, continuity.record_loss)
        self._ledger.keep_time()
        self._ledger.set_commit_hooks(continuity)
        await self.renew()
        await self._recover()

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            with logs.log_and_continue("lease_upkeep_failed"), contextlib.suppress(LedgerUnavailable):
                await self.renew()
                await self._recover()

    async def resign(self) -> None:
        self._trusted_until, self._grace_until = float("-inf"), float("inf")
        with contextlib.suppress(LedgerUnavailable):
            await self._ledger.write(lambda tx: end_lease(tx, self.id))
            await self._recover()

    async def renew(self) -> None:
        """Raises LedgerUnavailable."""
        asked = self._monotonic()
        unbroken = await self._ledger.write(lambda tx: renew_lease(tx, self.id), first=True, brief=True)
        if not unbroken or self._monotonic() >= self._trusted_until:
            self._grace_until = self._monotonic() + _GRACE_SECONDS
            self._term += 1
        self._trusted_until = max(self._trusted_until, asked + _TRUSTED_SECONDS)

    async def _recover(self) -> None:
        grace_period = self._monotonic() < self._grace_until

        def sweep(tx: Transaction) -> tuple[int, list[Operation]]:
            alive = count_alive(tx)
            end_dead_leases(tx, self._ledger.database.has_exited, grace_period=grace_period)
            return alive, recover(tx)

        while True:
            alive, recovered = await self._ledger.write(sweep)
            self.others_seen += alive > 1
            for operation in recovered:
                logs.warning("recovered", operation=operation.id, tool=operation.tool, state=operation.state)
            if len(recovered) < RECOVERED_AT_ONCE:
                return

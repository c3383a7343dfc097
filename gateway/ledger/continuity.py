"""Notices when the ledger has lost commits, and then stops all writes, since a retry of a lost one would be sent again.

Each gateway process counts its commits twice: in the ledger, and in witness files outside it. A ledger whose count is
lower than a witness's was deleted, replaced, restored or failed over.
"""

import contextlib
import fcntl
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import bindparam, select, update

from gateway.db import shared_values
from gateway.db.database import Database, owner_has_exited
from gateway.db.ledger import CommitHooks
from gateway.db.sql import Statement, Transaction
from gateway.db.tables.gateways import replicas
from gateway.db.tables.gateways import settings as settings_table
from gateway.ledger import stops
from gateway.telemetry import logs
from gateway.times import SECOND, format_time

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
# The ledger already holds the next count if the last commit went through unacknowledged.
_COUNT = Statement(
    update(settings_table)
    .where(settings_table.c.name == bindparam("row"))
    .where(settings_table.c.value.in_([bindparam("last"), bindparam("next")]))
    .values(value=bindparam("next"))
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
        if audited and tx.run(_COUNT, row=self._row, last=str(commits), next=str(commits + 1)):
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


def _confirm_failover(tx: Transaction, timeline: str, confirmed: set[str]) -> stops.Stop | None:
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
    stops.lift(tx, stops.ALL_WRITES, stops.FAILOVER)


def accept(tx: Transaction, actor: str, note: str | None) -> None:
    """Lets writes go on with the ledger as it is. The caller holds LOCK."""
    stops.trust_ledger(tx, actor, note)
    _end_failover_wait(tx)
    shared_values.put(tx, _ACCEPTED, str(tx.now))

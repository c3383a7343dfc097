"""Keeps, outside the ledger, how many commits each gateway process has made in it."""

import contextlib
import fcntl
import hashlib
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import bindparam, select, update

from gateway.db import shared_values
from gateway.db.database import Database, WrongState
from gateway.db.sql import Statement, Transaction
from gateway.db.tables.gateways import replicas
from gateway.db.tables.gateways import settings as settings_table
from gateway.ledger import stops
from gateway.telemetry import logs
from gateway.times import SECOND, format_time

_SIZE = 512


class Testimony(Struct, frozen=True, array_like=True):
    replica: str
    commits: int = 0
    at: int = 0
    """The ledger's time at the last of them."""
    seen: str | None = None
    """What happened to the ledger, where the process could no longer record it there."""


def folder_under(root: Path, ledger: str) -> Path:
    return root / "witnesses" / hashlib.sha256(os.fsencode(ledger)).hexdigest()[:32]


class WitnessFiles:
    """One file in each folder, locked for as long as this process lives.

    A file is written after the commit that it counts, and is not synced each time. A crash or a power cut can leave it
    behind the ledger or unreadable, but never ahead, so neither raises a false alarm.
    """

    def __init__(self, replica: str, folders: list[Path]) -> None:
        self._paths = [folder / replica for folder in folders]
        self._open: list[int] = []

    def create(self, testimony: Testimony) -> None:
        """Makes them anew, since their folders may have been deleted."""
        for path in self._paths:
            try:
                for folder in reversed([path.parent, *path.parents[1:3]]):
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                draft = path.with_suffix(".new")
                self._open.append(file := os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600))
                fcntl.flock(file, fcntl.LOCK_EX)
                os.pwrite(file, _encode(testimony), 0)
                os.fsync(file)
                draft.replace(path)
            except OSError as error:
                advice = "A ledger that is lost while no gateway runs may go unnoticed. Make this folder writable."
                logs.warning("no_witness", folder=path.parent, cause=error.strerror, advice=advice)

    def write(self, testimony: Testimony) -> None:
        data = _encode(testimony)
        for file in self._open:
            with contextlib.suppress(OSError):
                os.pwrite(file, data, 0)

    def others(self) -> Iterator[tuple[Testimony, Path | None]]:
        """What other processes have written, each with its file if that process has ended."""
        for own in self._paths:
            for path in own.parent.glob("replica_*"):
                with contextlib.suppress(OSError), path.open("rb") as file:
                    ended = _is_unlocked(file.fileno())
                    if path != own and (testimony := _decode(file.read(_SIZE))):
                        yield testimony, path if ended else None

    def close(self) -> None:
        while self._open:
            os.close(self._open.pop())


def _is_unlocked(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _encode(testimony: Testimony) -> bytes:
    text = msgspec.json.encode(testimony)
    return (b"%08x%s" % (zlib.crc32(text), text)).ljust(_SIZE)


def _decode(data: bytes) -> Testimony | None:
    text = data[8:].rstrip()
    return msgspec.json.decode(text, type=Testimony) if text and data[:8] == b"%08x" % zlib.crc32(text) else None


ROLL_CALL = 30 * SECOND
"""How long replicas have, after a failover, to confirm that the new primary has all their commits."""

_COMMITS, _ACCEPTED, _TIMELINE, _UNCONFIRMED = (
    f"ledger/{name}" for name in ("commits/", "accepted_at", "timeline", "unconfirmed")
)
# The count is already the next one after a commit that went through unacknowledged.
_COUNT = Statement(
    update(settings_table)
    .where(settings_table.c.name == bindparam("row"))
    .where(settings_table.c.value.in_([bindparam("last"), bindparam("next")]))
    .values(value=bindparam("next"))
)
_REPLICAS = Statement(select(replicas.c.id))
_LOCK = b"continuity"


class Continuity:
    def __init__(self, replica: str, folders: list[Path]) -> None:
        self._own = Testimony(replica)
        self._files = WitnessFiles(replica, folders)
        self._row = _COMMITS + replica
        self._server: object = None
        self._audit_due: float = 0

    def count(self, tx: Transaction, server: object) -> bool:
        """Counts this transaction. False if the ledger must be audited before anything is decided from it."""
        if server != self._server or tx.now >= self._audit_due:
            return False
        commits = self._own.commits
        return tx.run(_COUNT, row=self._row, last=str(commits), next=str(commits + 1)) > 0

    def committed(self, at: int) -> None:
        """Call it before any caller learns of the commit, so that no write is sent without a witness."""
        self._own = Testimony(self._own.replica, self._own.commits + 1, at)
        self._files.write(self._own)

    def audit(self, tx: Transaction, database: Database) -> Callable[[], None]:
        """Holds the ledger against every witness. Call what it returns once `tx` is committed."""
        tx.lock([_LOCK])
        # The files first: a live process may commit again at any moment.
        others = list(self._files.others())
        seen = database.signs_of_restore(tx) or _loss(tx, [self._own, *(testimony for testimony, _ in others)])
        ended = {path: testimony.replica for testimony, path in others if path}
        waiting = _roll_call(tx, database.timeline(tx), {self._own.replica, *ended.values()})
        if waiting and tx.now >= waiting.at + ROLL_CALL:
            seen = seen or "PostgreSQL failed over, and a gateway that used the old primary has not come back."
            _end_roll_call(tx)
        if seen:
            stops.doubt_ledger(tx, seen)
        shared_values.put(tx, self._row, str(self._own.commits + 1))
        doubt, server = stops.ledger_doubt(tx), database.server

        def committed() -> None:
            first = not self._own.commits
            self.committed(tx.now)
            if first:
                self._files.create(self._own)
            self._server, self._audit_due = server, tx.now + SECOND if waiting else float("inf")
            # This process has now written later in the same ledger, so its own files cover theirs.
            for path in ended:
                with contextlib.suppress(OSError):
                    path.unlink()
            if doubt and (seen or first):
                logs.warning("ledger_in_doubt", ledger=database.name, advice=doubt.note)

        return committed

    def testify(self, seen: str) -> None:
        """For what cannot be written in the ledger any more. The next gateway to start records it there."""
        self._files.create(replace(self._own, seen=seen))

    def close(self) -> None:
        self._files.close()


def _loss(tx: Transaction, testimonies: list[Testimony]) -> str | None:
    # An operator has answered for all that came before, which witnesses on other machines do not know.
    accepted_at = int(shared_values.get(tx, _ACCEPTED) or 0)
    current = [it for it in testimonies if it.commits and it.at >= accepted_at]
    for it in sorted(current, key=lambda it: it.at, reverse=True):
        if it.seen:
            return it.seen
        if int(shared_values.get(tx, _COMMITS + it.replica) or 0) < it.commits:
            return f"It lacks what was committed at {format_time(it.at)}, so it was deleted, replaced or set back."
    return None


def _roll_call(tx: Transaction, timeline: str, confirmed: set[str]) -> stops.Stop | None:
    """After a failover, a replica that lost nothing must not send the retry of a write that another has lost.

    So writes wait until every replica has checked its own count. Gives the stop that makes them wait.
    """
    known, unconfirmed = shared_values.get(tx, _TIMELINE), set((shared_values.get(tx, _UNCONFIRMED) or "").split())
    if timeline and timeline != known:
        shared_values.put(tx, _TIMELINE, timeline)
        unconfirmed |= {replica for (replica,) in tx.rows(_REPLICAS)} if known else set()
    if unconfirmed - confirmed:
        shared_values.put(tx, _UNCONFIRMED, " ".join(unconfirmed - confirmed))
        return stops.await_replicas(tx)
    if unconfirmed:
        _end_roll_call(tx)
    return None


def _end_roll_call(tx: Transaction) -> None:
    shared_values.drop(tx, _UNCONFIRMED)
    stops.lift(tx, stops.ALL_WRITES, stops.FAILOVER)


def accept(tx: Transaction, actor: str, note: str | None) -> stops.Stop:
    """Lets writes go on with the ledger as it is, and gives the stop that this lifts. Raises WrongState."""
    tx.lock([_LOCK])
    if (doubt := stops.ledger_doubt(tx)) is None:
        raise WrongState("the ledger is not in doubt, so there is nothing to accept")
    stops.trust_ledger(tx, actor, note)
    _end_roll_call(tx)
    shared_values.put(tx, _ACCEPTED, str(tx.now))
    return doubt

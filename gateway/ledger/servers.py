"""Recognises each configured upstream as a server that the ledger knows, under whatever name or address it has now.

Operations are kept under a server's id. It stays the same when the upstream is renamed, or when it moves, and two
upstreams of one configuration never share it.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

from sqlalchemy import bindparam, delete, select

from gateway.ledger import stops
from gateway.ledger.sql import Statement, Transaction, inserting
from gateway.ledger.tables.of_gateways import upstreams
from gateway.policy import addresses
from gateway.policy.config import COMMAND_LINE, LONE_UPSTREAM, Config, UpstreamConfig

_ALL = Statement(select(upstreams).order_by(upstreams.c.seen_at.desc(), upstreams.c.position))
_ADD = inserting(upstreams)
_DROP = Statement(
    delete(upstreams).where(upstreams.c.source == bindparam("source"), upstreams.c.name == bindparam("name"))
)


@dataclass(frozen=True)
class Entry:
    """One upstream as some configuration last had it."""

    source: str
    """The configuration within which its name means something. See `Config.source`."""
    name: str
    address: str | None
    """None where only the name is known, because its operations are of ledger format 0001."""
    credentials: str
    position: int
    retention: int
    server: str = ""
    seen_at: int = 0


def entries_of(config: Config) -> list[Entry]:
    return [_entry(config, upstream, position) for position, upstream in enumerate(config.upstreams.values())]


def _entry(config: Config, upstream: UpstreamConfig, position: int) -> Entry:
    address, credentials = addresses.address_of(upstream.server), addresses.credentials_of(upstream.server)
    # The command line names no upstream, so there another address is always another server.
    name = address if config.source == COMMAND_LINE else upstream.name
    return Entry(config.source, name, address, credentials, position, config.retention)


def _same_place(ours: Entry, known: Entry) -> bool:
    return (ours.address, ours.credentials) == (known.address, known.credentials)


def _unchanged(ours: Entry, known: Entry) -> bool:
    return (ours.source, ours.name, ours.address) == (known.source, known.name, known.address)


def _named_in_first_format(ours: Entry, known: Entry) -> bool:
    return known.address is None and ours.name == known.name


def _renamed(ours: Entry, known: Entry) -> bool:
    return ours.source == known.source and _same_place(ours, known)


def _moved(ours: Entry, known: Entry) -> bool:
    return (ours.source, ours.name) == (known.source, known.name)


def _copied(ours: Entry, known: Entry) -> bool:
    return ours.name == known.name and _same_place(ours, known)


def _file_moved(ours: Entry, known: Entry) -> bool:
    """A stdio server's working folder moves with its project."""
    same = (ours.name, ours.address) == (known.name, known.address)
    return same and os.path.isabs(known.source) and not os.path.exists(known.source)


_EVIDENCE: tuple[Callable[[Entry, Entry], bool], ...] = (
    _unchanged,
    _named_in_first_format,
    _renamed,
    _moved,
    _copied,
    _same_place,
    _file_moved,
)
"""The strongest first."""


def register(tx: Transaction, entries: Sequence[Entry]) -> list[str]:
    """Records one configuration's upstreams, and gives the server id of each."""
    tx.lock([b"servers"])
    known = [Entry(*row) for row in tx.rows(_ALL)]
    found = _recognise(entries, known)
    taken = {it.server for it in known}
    ids = []
    for entry in entries:
        earlier = found.get(entry)
        if earlier and earlier.address is None:
            tx.run(_DROP, source=earlier.source, name=earlier.name)
        if earlier and earlier.name not in (it.name for it in entries):
            _keep_stop(tx, LONE_UPSTREAM if earlier.source == COMMAND_LINE else earlier.name, entry)
        ids.append(earlier.server if earlier else _new_id(entry, taken))
        taken.add(ids[-1])
        tx.run(_DROP, source=entry.source, name=entry.name)
        tx.run(_ADD, **asdict(replace(entry, server=ids[-1], seen_at=tx.now)))
    return ids


def _recognise(entries: Sequence[Entry], known: list[Entry]) -> dict[Entry, Entry]:
    in_a_file = {it.server for it in known if it.source != COMMAND_LINE}

    def tried_without_a_file(ours: Entry, it: Entry) -> bool:
        """`serve --upstream` came first, and the file may have added credentials."""
        if it.address is None:
            return it.name == LONE_UPSTREAM and len(entries) == 1
        return it.address == ours.address and it.server not in in_a_file

    found: dict[Entry, Entry] = {}
    for fits in (*_EVIDENCE, tried_without_a_file):
        for entry in (entry for entry in entries if entry not in found):
            claimed = {it.server for it in found.values()}
            if earlier := next((it for it in known if it.server not in claimed and fits(entry, it)), None):
                found[entry] = earlier
    return found


def _keep_stop(tx: Transaction, old_name: str, entry: Entry) -> None:
    """An operator stops an upstream's writes by its name, and a rename must not lift that."""
    name = LONE_UPSTREAM if entry.source == COMMAND_LINE else entry.name
    for stop in stops.switches(tx):
        if stop.upstream == old_name != name:
            stops.switch(tx, name, stop.actor or "", stop.note, stopped=True)


def _new_id(entry: Entry, taken: set[str]) -> str:
    """Not random, so that a ledger which loses this entry comes to the same id again."""
    first = entry.name if entry.source in ("", COMMAND_LINE) else f"{entry.address}{entry.credentials}"
    candidates = (first, *(f"{first}#{number}" for number in range(2, len(taken) + 2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def longest_retention(tx: Transaction, source: str) -> int:
    """That of the other configuration files which share the user's ledger."""
    others = (it for it in (Entry(*row) for row in tx.rows(_ALL)) if it.source != source)
    return max((it.retention for it in others if os.path.isabs(it.source) and os.path.exists(it.source)), default=0)

"""Matches a configuration's upstreams and agents with those that the ledger knows.

Operations are kept under a server's id, which outlasts the upstream's name and address, and under a principal's name.
Where either has changed, the old one is kept as a former name, under which a call is looked up too.
"""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

from sqlalchemy import bindparam, delete, select

from gateway.config import addresses
from gateway.config.config import (
    ANONYMOUS,
    COMMAND_LINE,
    JWT_PREFIX,
    LONE_UPSTREAM,
    Config,
    FormerName,
    Role,
    UpstreamConfig,
)
from gateway.db import shared_values
from gateway.db.ledger import Ledger
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.gateways import upstreams
from gateway.db.tables.operations import operations
from gateway.ledger import stops

_ALL = Statement(select(upstreams).order_by(upstreams.c.seen_at.desc(), upstreams.c.position))
_ADD = inserting(upstreams)
_DROP = Statement(
    delete(upstreams).where(upstreams.c.source == bindparam("source"), upstreams.c.name == bindparam("name"))
)


@dataclass(frozen=True)
class UpstreamRecord:
    """One upstream as some configuration last had it."""

    source: str
    """The configuration within which the name means something. See `Config.source`."""
    name: str
    address: str | None
    """None where only the name is known, because its operations are of ledger format 0001."""
    credentials: str
    position: int
    retention: int
    server: str = ""
    seen_at: int = 0
    former: str = "[]"
    """As JSON, each id that the upstream had before a move, and when it moved."""


def _records_of(config: Config) -> list[UpstreamRecord]:
    return [_entry(config, upstream, position) for position, upstream in enumerate(config.upstreams.values())]


def _entry(config: Config, upstream: UpstreamConfig, position: int) -> UpstreamRecord:
    address, credentials = addresses.address_of(upstream.server), addresses.credentials_of(upstream.server)
    # The command line names no upstream, so there another address is always another server.
    name = address if config.source == COMMAND_LINE else upstream.name
    return UpstreamRecord(config.source, name, address, credentials, position, config.retention)


def _same_place(ours: UpstreamRecord, known: UpstreamRecord) -> bool:
    return (ours.address, ours.credentials) == (known.address, known.credentials)


def _unchanged(ours: UpstreamRecord, known: UpstreamRecord) -> bool:
    return (ours.source, ours.name, ours.address) == (known.source, known.name, known.address)


def _named_in_first_format(ours: UpstreamRecord, known: UpstreamRecord) -> bool:
    return known.address is None and ours.name == known.name


def _renamed(ours: UpstreamRecord, known: UpstreamRecord) -> bool:
    return ours.source == known.source and _same_place(ours, known)


def _moved(ours: UpstreamRecord, known: UpstreamRecord) -> bool:
    return (ours.source, ours.name) == (known.source, known.name)


def _copied(ours: UpstreamRecord, known: UpstreamRecord) -> bool:
    return ours.name == known.name and _same_place(ours, known)


def _file_moved(ours: UpstreamRecord, known: UpstreamRecord) -> bool:
    """A stdio server's working folder moves with its project."""
    same = (ours.name, ours.address) == (known.name, known.address)
    same = same and ours.credentials.partition("/")[0] == known.credentials.partition("/")[0]
    return same and os.path.isabs(known.source) and not os.path.exists(known.source)


_EVIDENCE: tuple[Callable[[UpstreamRecord, UpstreamRecord], bool], ...] = (
    _unchanged,
    _named_in_first_format,
    _renamed,
    _moved,
    _copied,
    _same_place,
    _file_moved,
)
"""The ways to recognise an upstream, the strongest first."""


def _register_upstreams(tx: Transaction, entries: Sequence[UpstreamRecord]) -> list[UpstreamRecord]:
    """Records one configuration's upstreams, and gives them with their ids."""
    tx.lock([b"servers"])
    known = [UpstreamRecord(*row) for row in tx.rows(_ALL)]
    found = _recognise(entries, known)
    in_use = {earlier.server for earlier in found.values()}
    registered = []
    for entry in entries:
        earlier = found.get(entry)
        if earlier and earlier.address is None:
            tx.run(_DROP, source=earlier.source, name=earlier.name)
        if earlier and earlier.name not in (other.name for other in entries):
            _keep_stop(tx, LONE_UPSTREAM if earlier.source == COMMAND_LINE else earlier.name, entry)
        registered.append(_with_id(replace(entry, seen_at=tx.now), earlier, known, in_use))
        in_use.add(registered[-1].server)
        tx.run(_DROP, source=entry.source, name=entry.name)
        tx.run(_ADD, **asdict(registered[-1]))
    return registered


def _with_id(
    entry: UpstreamRecord, earlier: UpstreamRecord | None, known: list[UpstreamRecord], in_use: set[str]
) -> UpstreamRecord:
    """An upstream that moves keeps its id, unless that would join two servers. Then the old id becomes a former one."""
    taken = in_use | {other.server for other in known}
    if earlier is None:
        return replace(entry, server=_new_id(entry, taken))
    own = (entry.source, entry.name) == (earlier.source, earlier.name)
    if own and earlier.address is not None and not _same_place(entry, earlier):
        there = next((other for other in known if _same_place(entry, other) and other.server not in in_use), None)
        left_behind = any(other.server == earlier.server and other.source != entry.source for other in known)
        arrived = any(other.server == earlier.server and _same_place(entry, other) for other in known)
        if not arrived and (there or left_behind):
            server = there.server if there else _new_id(entry, taken)
            former = [pair for pair in json.loads(earlier.former) if pair[0] != server]
            return replace(entry, server=server, former=json.dumps([*former, [earlier.server, entry.seen_at]]))
    inherits = own or entry.source != COMMAND_LINE
    return replace(entry, server=earlier.server, former=earlier.former if inherits else entry.former)


def _recognise(entries: Sequence[UpstreamRecord], known: list[UpstreamRecord]) -> dict[UpstreamRecord, UpstreamRecord]:
    in_a_file = {it.server for it in known if it.source != COMMAND_LINE}

    def tried_without_a_file(ours: UpstreamRecord, it: UpstreamRecord) -> bool:
        """`serve --upstream` came first, and the file may have added credentials."""
        if it.address is None:
            return it.name == LONE_UPSTREAM and len(entries) == 1
        return it.address == ours.address and it.server not in in_a_file

    found: dict[UpstreamRecord, UpstreamRecord] = {}
    for fits in (*_EVIDENCE, tried_without_a_file):
        for entry in (entry for entry in entries if entry not in found):
            claimed = {it.server for it in found.values()}
            if earlier := next((it for it in known if it.server not in claimed and fits(entry, it)), None):
                found[entry] = earlier
    return found


def _keep_stop(tx: Transaction, old_name: str, entry: UpstreamRecord) -> None:
    """An operator stops an upstream's writes by its name, and a rename must not lift that."""
    name = LONE_UPSTREAM if entry.source == COMMAND_LINE else entry.name
    for stop in stops.switches(tx):
        if stop.upstream == old_name != name:
            stops.switch(tx, name, stop.actor or "", stop.note, stopped=True)


def _new_id(entry: UpstreamRecord, taken: set[str]) -> str:
    """Not random, so that a ledger which loses this entry comes to the same id again."""
    first = entry.name if entry.source in ("", COMMAND_LINE) else f"{entry.address}{entry.credentials}"
    candidates = (first, *(f"{first}#{number}" for number in range(2, len(taken) + 2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def longest_retention(tx: Transaction, source: str) -> int:
    """The longest `retention` among the other configuration files that share the user's ledger."""
    others = (it for it in (UpstreamRecord(*row) for row in tx.rows(_ALL)) if it.source != source)
    return max((it.retention for it in others if os.path.isabs(it.source) and os.path.exists(it.source)), default=0)


_ANONYMOUS_UNTIL = "anonymous_until"
_ANY_OPERATION = Statement(select(operations.c.id).where(operations.c.principal == bindparam("principal")).limit(1))


def _agents_credentials(config: Config) -> dict[str, list[str]]:
    """For each agent, what it would still be known by if it were renamed."""
    return {
        agent.name: [
            *([addresses.slow_digest(agent.token)] if agent.token else []),
            *([JWT_PREFIX + agent.subject] if agent.subject else []),
        ]
        for agent in config.principals
        if agent.role is Role.AGENT
    }


def _register_agents(
    tx: Transaction, config: Config, credentials: dict[str, list[str]]
) -> dict[str, tuple[FormerName, ...]]:
    """Gives each agent's former names. Those under ANONYMOUS are every agent's."""
    tx.lock([b"principals"])
    former = {ANONYMOUS: _before_tokens(tx, config)}
    for agent, its in credentials.items():
        # A name that another agent has now is that agent's.
        names = {name for credential in its for name in _names_of(tx, credential, agent)} - credentials.keys()
        former[agent] = tuple(FormerName(name) for name in sorted(names) if _has_operations(tx, name))
    return former


def _before_tokens(tx: Transaction, config: Config) -> tuple[FormerName, ...]:
    """Until the first token every caller was anonymous, so any agent may be retrying what was sent then."""
    since = shared_values.get(tx, _ANONYMOUS_UNTIL)
    if config.has_agents != bool(since):
        shared_values.put(tx, _ANONYMOUS_UNTIL, since := str(tx.now) if config.has_agents else "")
    if not (since and _has_operations(tx, ANONYMOUS)):
        return ()
    return (FormerName(ANONYMOUS, int(since) if config.allow_anonymous else None),)


def _names_of(tx: Transaction, credential: str, agent: str) -> list[str]:
    setting = f"principal/{credential}"
    names: list[str] = json.loads(shared_values.get(tx, setting) or "[]")
    if agent not in names:
        shared_values.put(tx, setting, json.dumps([*names, agent]))
    return [*names, credential] if credential.startswith(JWT_PREFIX) else names


def _has_operations(tx: Transaction, principal: str) -> bool:
    return tx.row(_ANY_OPERATION, principal=principal) is not None


async def register(ledger: Ledger, config: Config, earlier: Config | None = None) -> Config:
    """Fills in each upstream's id and each agent's former names. Raises LedgerUnavailable.

    An edit that changes nothing of these since `earlier` needs no ledger, and so is taken up during an outage too.
    """
    entries, credentials = _records_of(config), _agents_credentials(config)
    if earlier and _callers(earlier) == _callers(config) and _records_of(earlier) == entries:
        ids, former_names = [(it.id, it.former_ids) for it in earlier.upstreams.values()], earlier.former_names
    else:
        records, former_names = await ledger.write(
            lambda tx: (_register_upstreams(tx, entries), _register_agents(tx, config, credentials))
        )
        ids = [(record.server, tuple(FormerName(*pair) for pair in json.loads(record.former))) for record in records]
    upstreams = {
        upstream.name: replace(upstream, id=server, former_ids=former)
        for upstream, (server, former) in zip(config.upstreams.values(), ids, strict=True)
    }
    return replace(config, upstreams=upstreams, former_names=former_names)


def as_known(tx: Transaction, config: Config) -> Config:
    """`config` with only the upstreams that have been served, each with its id. It writes nothing."""
    found = _recognise(_records_of(config), [UpstreamRecord(*row) for row in tx.rows(_ALL)])
    upstreams = {ours.name: replace(config.upstreams[ours.name], id=known.server) for ours, known in found.items()}
    return replace(config, upstreams=upstreams)


def _callers(config: Config) -> object:
    return _agents_credentials(config), config.has_agents, config.allow_anonymous

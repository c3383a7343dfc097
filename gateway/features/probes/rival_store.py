"""Finds the other writes, of any run, principal or replica, that may have touched what a comparing probe reads."""

import functools
from dataclasses import dataclass

from sqlalchemy import and_, bindparam, func, or_, select, union

from gateway.config.config import Config
from gateway.core.operation import UNSENT, Operation, State
from gateway.db.sql import Statement, Transaction
from gateway.db.tables.operations import SERVER, events, payloads
from gateway.db.tables.operations import operations as operations_table
from gateway.features.probes import observation_store, store
from gateway.features.probes.comparison_rules import Sign
from gateway.features.probes.rival_rules import Overlap, ReadTarget
from gateway.features.probes.rules import DOUBTS, ProbeAnswer
from gateway.features.probes.state_rules import Mentions, texts_in
from gateway.ledger import operations
from gateway.ledger.operations import Payload
from gateway.protocol.jsonvalue import JsonObject
from gateway.times import SECOND

_MOST_EVENTS = 50_000
_MOST_WRITES = 2000
_SMALL_BYTES = 4096
_OUT_OF_ORDER = 30 * SECOND
"""A transaction is dated when it begins, so its event may be numbered after those of later ones."""
_NO_EFFECT = (*UNSENT, State.SHADOWED, State.NOT_APPLIED)

# Every change of an operation leaves an event, so walking back through those needs no index that each write pays for.
_NEWEST = select(func.max(events.c.id)).correlate(None).scalar_subquery()
_LAST_EVENT_BEFORE = Statement(
    select(events.c.id, events.c.at)
    .where(or_(events.c.at < bindparam("since"), events.c.id <= _NEWEST - _MOST_EVENTS))
    .order_by(events.c.id.desc())
    .limit(1)
)
# Each probe of each doubt goes through all recent writes, so a query for each one's arguments would delay verdicts.
_SMALL_ARGUMENTS = and_(
    payloads.c.operation == operations_table.c.id,
    payloads.c.kind == Payload.ARGUMENTS.value,
    func.length(payloads.c.data) <= _SMALL_BYTES,
)
_ON_SERVERS = (
    select(*operations.COLUMNS, payloads.c.sealed_by, payloads.c.data)
    .select_from(operations_table.outerjoin(payloads, _SMALL_ARGUMENTS))
    .where(or_(bindparam("server") == SERVER, bindparam("other") == SERVER))
)
_MOVED_SINCE = Statement(
    union(
        _ON_SERVERS.where(
            operations_table.c.id.in_(select(events.c.operation).where(events.c.id > bindparam("event"))),
            operations_table.c.changed_at > bindparam("since"),
        ),
        _ON_SERVERS.where(operations_table.c.state == State.SENT.value),
    ).limit(_MOST_WRITES + 1)
)


@dataclass(frozen=True)
class RivalSearch:
    """Whose rivals are looked for."""

    config: Config
    tool: str
    servers: tuple[str, str]
    """The write's and the read's."""
    target: ReadTarget
    read_at: int
    """When the baseline was read."""
    own: str | None = None


@dataclass(frozen=True, slots=True)
class _Write:
    operation: Operation
    sealed_by: str | None
    small_arguments: bytes | None

    def arguments(self, tx: Transaction) -> JsonObject | None:
        if self.small_arguments is None:
            return operations.get_payload(tx, self.operation, Payload.ARGUMENTS)
        return operations.decode_payload(
            tx.keys, self.operation, Payload.ARGUMENTS, self.sealed_by, self.small_arguments, tx
        )


def _moved_since(tx: Transaction, search: RivalSearch, since: int, slack: int) -> list[_Write] | None:
    """None if there are too many, or if some may have been pruned."""
    if since < tx.now - search.config.retention:
        return None
    event, at = tx.row(_LAST_EVENT_BEFORE, since=since - slack) or (0, 0)
    if at >= since - slack:
        return None
    rows = tx.rows(_MOVED_SINCE, server=search.servers[0], other=search.servers[1], event=event, since=since)
    if len(rows) > _MOST_WRITES:
        return None
    found = (_Write(operations.from_row(row), row[-2], row[-1]) for row in rows)
    others = (it for it in found if it.operation.id != search.own)
    return [it for it in others if it.operation.state not in _NO_EFFECT or it.operation.landed_late]


def _overlap(tx: Transaction, search: RivalSearch, other: _Write) -> Overlap:
    return search.target.overlap(other.arguments(tx), same_tool=other.operation.tool == search.tool)


def _overlaps_in_time(search: RivalSearch, other: Operation) -> bool:
    return other.state is State.SENT or other.changed_at > search.read_at


def during(tx: Transaction, search: RivalSearch, *, for_verdict: bool) -> Overlap:
    """How near the target the writes came that were under way at some time since the baseline was read."""
    others = _moved_since(tx, search, search.read_at, _OUT_OF_ORDER if for_verdict else 0)
    if others is None:
        return Overlap.SAME
    return max((_overlap(tx, search, it) for it in others), default=Overlap.ELSEWHERE)


def any_with(tx: Transaction, search: RivalSearch, values: JsonObject) -> bool:
    """Whether a write since the baseline may have had all these values, and so have added a row that looks alike."""
    others, texts = _moved_since(tx, search, search.read_at, _OUT_OF_ORDER), list(texts_in(values))
    given = (Mentions(it.arguments(tx) or values) for it in others or ())
    return others is None or any(all(text in mentions for text in texts) for mentions in given)


def not_yet_shown(tx: Transaction, search: RivalSearch, lag: int, *, read_may_lag: bool) -> list[Operation] | None:
    """The writes on the target that ended before the baseline was read, and may be missing from it. None: too many."""

    @functools.cache
    def never_shows(server: str, tool: str) -> bool:
        upstream = search.config.upstream_for(server)
        probes = upstream.policy.rule_for(tool).comparisons if upstream else ()
        signs = {it.status for probe in probes for it in observation_store.earlier_successes(tx, server, tool, probe)}
        return Sign.UNCHANGED in signs and Sign.CHANGED not in signs

    def may_be_missing(other: Operation, overlap: Overlap) -> bool:
        if other.was_turned_away or overlap < Overlap.RELATED:
            return False
        if other.state in DOUBTS or other.landed_late:
            return True
        observed = observation_store.observed_of(tx, other).values()
        if any(it.within is not None and it.ended_at + it.within <= search.read_at for it in observed):
            return False
        looks = store.history_of(tx, other)
        if any(it.answer == ProbeAnswer.APPLIED and it.at <= search.read_at for it in looks):
            return False
        seen_missing = any(it.hidden_for is not None for it in observed) and not never_shows(other.server, other.tool)
        # Nobody has looked for it yet, so what the read did for earlier writes says nothing of this one.
        awaits_a_look = other.probed and other.due_at is not None and not looks
        return seen_missing or ((read_may_lag or awaits_a_look) and overlap is Overlap.SAME)

    if (others := _moved_since(tx, search, search.read_at - lag, 0)) is None:
        return None
    ended = (it for it in others if not _overlaps_in_time(search, it.operation))
    return [it.operation for it in ended if may_be_missing(it.operation, _overlap(tx, search, it))]

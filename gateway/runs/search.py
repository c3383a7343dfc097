"""Finds runs by the start of their name, and operations by a name or a business key, in any letter case.

Indexes are exact, and hold a business key only as a digest. So they are asked for each usual spelling of the text,
and the latest rows are read through for any other. The cost has a bound, however large the ledger is.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sqlalchemy import bindparam, func, select

from gateway.config.config import Config, UpstreamConfig
from gateway.core import identity
from gateway.core.identity import Intent, MissingKeyPart
from gateway.db.sql import Statement, Transaction
from gateway.db.tables.operations import identities, payloads
from gateway.db.tables.operations import operations as operations_table
from gateway.db.tables.runs import runs as runs_table
from gateway.ledger import operations
from gateway.ledger.operations import Payload
from gateway.runs.history import LARGEST_PAYLOAD

NAMES_READ = 20_000
ARGUMENTS_READ = 1000
MOST_FOUND = 1000
BUSINESS_KEY = "business key"

_NAMES = ("key", "step", "tool", "principal")
_RUNS = select(runs_table.c.id, runs_table.c.name, runs_table.c.group_name, runs_table.c.principal)
_LATEST_RUNS = Statement(_RUNS.order_by(runs_table.c.id.desc()).limit(bindparam("limit")))
_RUNS_FROM = Statement(
    _RUNS.where(runs_table.c.name >= bindparam("text")).order_by(runs_table.c.name).limit(bindparam("limit"))
)
_RUNS_IN_GROUP = Statement(
    _RUNS.where(runs_table.c.group_name == bindparam("text")).order_by(runs_table.c.id.desc()).limit(bindparam("limit"))
)
_LATEST = select(operations_table.c.id).order_by(operations_table.c.id.desc()).limit(bindparam("limit"))
_LATEST_NAMES = Statement(_LATEST.add_columns(*(operations_table.c[name] for name in _NAMES)))
_WITH_NAME = {name: Statement(_LATEST.where(operations_table.c[name] == bindparam("text"))) for name in _NAMES}
_BOUND_TO = Statement(
    select(identities.c.operation)
    .join(operations_table)
    # An erased subject's key still stops its retries, but must not lead a reader to its writes.
    .where(identities.c.digest == bindparam("digest"), ~operations_table.c.erased)
)
_LATEST_ARGUMENTS = Statement(
    select(*operations.COLUMNS, payloads.c.sealed_by, payloads.c.data)
    .select_from(
        operations_table.outerjoin(
            payloads,
            (payloads.c.operation == operations_table.c.id)
            & (payloads.c.kind == Payload.ARGUMENTS.value)
            & (func.length(payloads.c.data) <= LARGEST_PAYLOAD),
        )
    )
    .order_by(operations_table.c.id.desc())
    .limit(bindparam("limit"))
)


@dataclass(frozen=True, slots=True)
class Matches:
    ids: list[str]
    """Newest first."""
    partial: bool = False
    """The ledger is too large to read through, so there may be older matches."""

    @classmethod
    def of(cls, ids: set[str], *, partial: bool) -> "Matches":
        return cls(sorted(ids, reverse=True)[:MOST_FOUND], partial or len(ids) > MOST_FOUND)


def _folded(text: str | None) -> str | None:
    return text and text.strip().casefold()


def _spellings(text: str) -> set[str]:
    return {spell(text.strip()) for spell in (str, str.lower, str.upper, str.capitalize)}


def runs_starting_with(tx: Transaction, text: str, equal: Mapping[str, str]) -> Matches:
    """`equal` may name a `group` and a `principal`."""
    latest, start = tx.rows(_LATEST_RUNS, limit=NAMES_READ), text.strip().casefold()
    partial = len(latest) == NAMES_READ
    older = [row for it in _spellings(text) if partial for row in tx.rows(_RUNS_FROM, text=it, limit=MOST_FOUND)]
    ids = {
        run
        for run, name, group, principal in (*latest, *older)
        if name.strip().casefold().startswith(start)
        and (equal.get("group", group), equal.get("principal", principal)) == (group, principal)
    }
    return Matches.of(ids, partial=partial)


def group_named(tx: Transaction, text: str) -> str | None:
    """The group's name as its runs spell it."""
    exact = (row for it in (text, *sorted(_spellings(text))) for row in tx.rows(_RUNS_IN_GROUP, text=it, limit=1))
    if row := next(exact, None):
        return str(row[2])
    wanted = _folded(text)
    return next((row[2] for row in tx.rows(_LATEST_RUNS, limit=NAMES_READ) if _folded(row[2]) == wanted), None)


def operations_matching(tx: Transaction, config: Config, text: str) -> dict[str, Matches]:
    """By what matched: the business key, or the key, step, tool or principal."""
    latest, wanted = tx.rows(_LATEST_NAMES, limit=NAMES_READ), text.strip().casefold()
    partial, found = len(latest) == NAMES_READ, {BUSINESS_KEY: _by_business_key(tx, config, text)}
    for position, name in enumerate(_NAMES, 1):
        older = (
            row for it in _spellings(text) if partial for row in tx.rows(_WITH_NAME[name], text=it, limit=MOST_FOUND)
        )
        ids = {row[0] for row in latest if _folded(row[position]) == wanted} | {row[0] for row in older}
        found[name] = Matches.of(ids, partial=partial)
    return found


def _by_business_key(tx: Transaction, config: Config, text: str) -> Matches:
    """Also finds the writes of other tools that have the key's argument, such as the charge of a refunded order."""
    upstreams = config.upstreams.values()
    parts = {
        upstream.name: {part for rule in upstream.policy.all_variants if rule.key for part in rule.key.parts}
        for upstream in upstreams
    }
    if not any(parts.values()):
        return Matches([])
    digests = {digest for upstream in upstreams for digest in _digests(upstream, text)}
    ids = {operation for digest in digests for (operation,) in tx.rows(_BOUND_TO, digest=digest)}
    latest, wanted = tx.rows(_LATEST_ARGUMENTS, limit=ARGUMENTS_READ), text.strip().casefold()
    for row in latest:
        operation = operations.from_row(row)
        if (upstream := config.upstream_for(operation.server)) is None or not parts[upstream.name]:
            continue
        arguments = operations.decode_payload(tx.keys, operation, Payload.ARGUMENTS, *row[-2:]) or {}
        intent = Intent(operation.principal, upstream.name, operation.tool, arguments)
        for part in parts[upstream.name]:
            with contextlib.suppress(MissingKeyPart):
                if isinstance(value := identity.key_value(part, intent), str) and _folded(value) == wanted:
                    ids.add(operation.id)
    return Matches.of(ids, partial=len(latest) == ARGUMENTS_READ)


def _digests(upstream: UpstreamConfig, text: str) -> Iterator[bytes]:
    """The identities that the text would have as a whole business key. Spaces divide a key of several parts."""
    rules = (entry for layer in upstream.policy.layers for entry in layer.rules.items())
    keys = {(it.key.name or tool, len(it.key.parts)) for tool, rule in rules for it in rule.variants if it.key}
    for name, size in keys:
        for spelling in _spellings(text):
            yield identity.digest("business", upstream.id, name, spelling.split(maxsplit=size - 1))

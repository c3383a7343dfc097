"""The record that an erasure took place. It holds neither the subject nor a digest of it."""

from dataclasses import dataclass

import msgspec
from sqlalchemy import bindparam, select

from gateway.db.sql import Statement, Transaction
from gateway.db.tables.runs import run_events
from gateway.ledger import runs, time_ranges
from gateway.times import TimeRange

_KIND = "erasure"
_LARGEST_ID = 2**63 - 1
_NEWEST_FIRST = (
    select(*(run_events.c[name] for name in ("id", "at", "actor", "note", "subject")))
    .where(run_events.c.run.is_(None), run_events.c.kind == _KIND, run_events.c.id < bindparam("before"))
    .order_by(run_events.c.id.desc())
    .limit(bindparam("limit"))
)
_NEWEST = Statement(_NEWEST_FIRST)


@dataclass
class Counts:
    """What one erasure removed that was still there."""

    operations: int = 0
    captures: int = 0
    plans: int = 0
    mentions: int = 0
    """Notes, queued webhooks, and probe states and evidence of others' operations."""


@dataclass(frozen=True)
class ErasureRecord:
    id: int
    at: int
    actor: str
    note: str | None
    counts: Counts


def add(tx: Transaction, actor: str, note: str | None, counts: Counts) -> int:
    """Gives the record's time."""
    runs.add_event(tx, None, _KIND, actor=actor, subject=msgspec.json.encode(counts).decode(), note=note)
    return tx.now


def newest_id(tx: Transaction) -> int:
    """Zero if there has been no erasure."""
    row = tx.row(_NEWEST, before=_LARGEST_ID, limit=1)
    return int(row[0]) if row else 0


def latest(tx: Transaction, before: int | None, limit: int, within: TimeRange) -> list[ErasureRecord]:
    query = Statement(_NEWEST_FIRST.where(*time_ranges.conditions_on(run_events.c.at, within)))
    rows = tx.rows(query, before=before or _LARGEST_ID, limit=limit)
    return [ErasureRecord(row[0], row[1], row[2], row[3], msgspec.json.decode(row[4], type=Counts)) for row in rows]

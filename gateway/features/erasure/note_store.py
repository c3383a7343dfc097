"""Erases free text outside a subject's own operations: its runs' notes, any note that names it, and queued webhooks."""

import json
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Column, ColumnElement, bindparam, case, or_, select, update

from gateway.config.config import Topic
from gateway.db.sql import Row, Statement, Transaction
from gateway.db.tables.gateways import notices
from gateway.db.tables.operations import events, operations
from gateway.db.tables.reviews import approvals, looks, undos
from gateway.db.tables.runs import run_events, stops
from gateway.features.erasure.rules import ERASED, Subject
from gateway.features.erasure.search_store import Pages
from gateway.features.undo.store import ORDERED
from gateway.ledger import outbox, runs


def _is_any(column: Column[Any], *values: str) -> ColumnElement[bool]:
    return or_(*(column == value for value in values))


class NoteColumn:
    """A column of free text. The gateway reads its own words back from the rows of the `coded` kinds."""

    def __init__(self, column: Column[Any], *coded: str) -> None:
        key = list(column.table.primary_key)
        text = case((_is_any(column.table.c.kind, *coded), None), else_=column) if coded else column
        self.pages = Pages(select(text), key, 1000)
        self._names = [f"key_{part.name}" for part in key]
        same_row = (part == bindparam(name) for part, name in zip(key, self._names, strict=True))
        self._erase = Statement(update(column.table).where(*same_row).values({column.name: ERASED}))

    def erase(self, tx: Transaction, key: Row) -> int:
        return tx.run(self._erase, **dict(zip(self._names, key, strict=True)))


COLUMNS = (
    NoteColumn(events.c.note, "refused", "duplicated"),
    NoteColumn(run_events.c.note, "loop"),
    *map(NoteColumn, (stops.c.note, approvals.c.note, operations.c.detail, looks.c.detail, undos.c.detail)),
)


def look(subject: Subject, tx: Transaction, row: Row) -> Row | None:
    return row[1:] if row[0] != ERASED and subject.is_named_in(row[0]) else None


_OF_RUN = (
    Statement(
        update(run_events)
        .where(run_events.c.run == bindparam("id"), run_events.c.note != ERASED)
        .where(_is_any(run_events.c.kind, "stopped", "resumed", "classified", ORDERED))
        .values(note=ERASED)
    ),
    Statement(
        update(stops)
        .where(stops.c.scope == bindparam("id"), stops.c.note != ERASED)
        .where(_is_any(stops.c.cause, runs.BY_OPERATOR, runs.COMPENSATION))
        .values(note=ERASED)
    ),
)


def erase_in_run(tx: Transaction, run_id: str) -> int:
    """Nobody can tell whom a note on a run is about, so all that people wrote there goes."""
    return sum(tx.run(statement, id=run_id) for statement in _OF_RUN)


NOTICES = Pages(select(notices.c.kind, notices.c.facts), [notices.c.id, notices.c.endpoint], 200)
_REWORD = Statement(update(notices).where(notices.c.id == bindparam("notice")).values(facts=bindparam("facts")))


@dataclass(frozen=True)
class NoticeSearch:
    subject: Subject
    operations: set[str]
    runs: set[tuple[str, str]]
    """Each run's principal and name."""

    def look(self, tx: Transaction, row: Row) -> tuple[str, str] | None:
        """The notice's id and its new facts, if they change."""
        kind, facts = row[0], json.loads(row[1])
        in_its_run = (facts.get("principal"), facts.get("run")) in self.runs
        is_subjects = facts["operation"] in self.operations if "operation" in facts else in_its_run
        # An overdue undo's cause may quote a note. Other causes are the gateway's own words.
        free_text = ("note", "cause") if kind == Topic.OVERDUE else ("note",)
        gone = [
            name
            for name in ("note", "cause")
            if facts.get(name, ERASED) != ERASED
            and ((is_subjects and name in free_text) or self.subject.is_surely_named_in(facts[name]))
        ]
        return (row[2], json.dumps(facts | dict.fromkeys(gone, ERASED))) if gone else None


def reword_notice(tx: Transaction, found: tuple[str, str]) -> int:
    """By its id alone, since the notice may have been copied to its endpoints since it was read."""
    tx.lock([outbox.LOCK])
    return tx.run(_REWORD, notice=found[0], facts=found[1])

"""Finds a subject's operations and erases them, and takes the subject out of what probes saw for other operations."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import BindParameter, bindparam, delete, func, or_, select, update

from gateway.core.identity import Intent
from gateway.core.operation import Operation, State
from gateway.db.sql import Row, Statement, Transaction
from gateway.db.tables.operations import events, payloads
from gateway.db.tables.operations import operations as operations_table
from gateway.db.tables.reviews import approvals, looks, undos
from gateway.db.tables.runs import runs
from gateway.features.approvals import store as approval_store
from gateway.features.erasure.rules import ERASED, Subject, tag
from gateway.features.erasure.search_store import Pages, SubjectSearch
from gateway.features.undo import store as undo_store
from gateway.ledger import operations
from gateway.ledger.operations import Payload
from gateway.ledger.outcomes import PROBE
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject

# Most operations have only these two payloads, and small ones. They come with the page, and need no query each.
_USUAL = (Payload.ARGUMENTS, Payload.RESULT)
_ITS_PAYLOAD = payloads.c.operation == operations_table.c.id
_IS_SMALL = func.length(payloads.c.data) <= 8 << 10
_USUAL_PAYLOADS = [
    select(column).where(_ITS_PAYLOAD, payloads.c.kind == kind.value, _IS_SMALL).scalar_subquery()
    for kind in _USUAL
    for column in (payloads.c.sealed_by, payloads.c.data)
]
_PAYLOAD_COUNT = select(func.count()).where(_ITS_PAYLOAD).scalar_subquery()
_ROUNDS = select(func.count()).where(approvals.c.operation == operations_table.c.id).scalar_subquery()

_COLUMNS = (*operations.COLUMNS, runs.c.name, runs.c.named, _ROUNDS, _PAYLOAD_COUNT, *_USUAL_PAYLOADS)

PAGES = Pages(select(*_COLUMNS).select_from(operations_table.join(runs)), [operations_table.c.id], 200)

_UNFINISHED = (State.HELD, State.SENT, State.AWAITING_INPUT, State.UNKNOWN)
_STATES_SEEN = (Payload.BEFORE, Payload.SEEN, Payload.BASELINES, Payload.OBSERVED)
_BACKGROUND = ("goal", "reason", "state")
"""The parts of an approval's evidence that can speak of others than the call does."""
_WITH_FREE_TEXT = ("resolved", "released", "accepted", "approved", "denied", "asked_again")

_ID: BindParameter[str] = bindparam("id")
_MARK = Statement(
    update(operations_table)
    .where(operations_table.c.id == _ID)
    .values(erased=True, has_result=False, subjects=bindparam("subjects"), detail=bindparam("detail"))
)
_FORGET_NOTES = [
    Statement(
        update(events)
        .where(events.c.operation == _ID, or_(*(events.c.kind == kind for kind in _WITH_FREE_TEXT)))
        # What an undo or a probe released has the gateway's own words.
        .where(events.c.note.not_like("by op%"), events.c.actor.is_distinct_from(PROBE))
        .values(note=ERASED)
    ),
    Statement(update(approvals).where(approvals.c.operation == _ID, approvals.c.note != "").values(note=ERASED)),
    Statement(update(looks).where(looks.c.operation == _ID).values(detail=None)),
    Statement(update(undos).where(undos.c.operation == _ID).values(detail=None)),
]
_DROP_PAYLOAD = Statement(delete(payloads).where(payloads.c.operation == _ID, payloads.c.kind == bindparam("kind")))
_SET_EVIDENCE = Statement(
    update(approvals)
    .where(approvals.c.operation == _ID, approvals.c.round == bindparam("round"))
    .values(sealed_by=bindparam("sealed_by"), evidence=bindparam("evidence"))
)


@dataclass(frozen=True)
class FoundOperation:
    operation: Operation
    is_subjects: bool
    naming: tuple[Payload, ...] = ()
    """The payloads of another's operation that name the subject."""
    named_by_caller: bool = False
    """Its key, its step or its run's name has the subject in it."""
    unreadable: bool = False


@dataclass(frozen=True)
class Erased:
    operation: str
    erased: bool = False
    unfinished: bool = False
    still_named: bool = False
    states: int = 0


def look(search: SubjectSearch, tx: Transaction, row: Row) -> FoundOperation | None:
    """Notes the subject's operations in `search` at once, since an undo is known by the write before it."""
    operation, subject = operations.from_row(row), search.subject
    run, named, rounds, count, *usual = row[len(operations.COLUMNS) : len(_COLUMNS)]
    is_subjects = subject.is_among(operation.subjects, operation.content) or operation.undoes in search.operations
    stored = {} if is_subjects or operation.pruned else _payloads_of(tx, operation, count, usual)
    if (arguments := stored.get(Payload.ARGUMENTS)) is not None:
        call = Intent(operation.principal, operation.upstream, operation.tool, arguments, run if named else None)
        is_subjects = bool(search.is_about_subject(search.config.upstream_for(operation.server), call))
    in_names = any(map(subject.is_surely_named_in, (operation.key, operation.step, run)))
    if is_subjects:
        search.operations.add(operation.id)
        search.runs.update(operations.runs_of(tx, operation))
        return FoundOperation(operation, True, named_by_caller=in_names)
    naming = tuple(kind for kind, value in stored.items() if subject.is_surely_named_in(value))
    unreadable = None in stored.values()
    if naming or in_names or unreadable or (stored and rounds and _evidence_names(tx, operation, subject)):
        return FoundOperation(operation, False, naming, in_names, unreadable)
    return None


def _payloads_of(
    tx: Transaction, operation: Operation, count: int, usual: list[Any]
) -> dict[Payload, JsonObject | None]:
    """`usual` has the values of _USUAL_PAYLOADS, and `count` says how many payloads there are in all."""
    found = [row for row in zip(_USUAL, usual[::2], usual[1::2], strict=True) if row[2] is not None]
    if len(found) < count:
        return operations.all_payloads(tx, operation)
    return {
        kind: operations.decode_payload(tx.keys, operation, kind, sealed_by, data, tx)
        for kind, sealed_by, data in found
    }


def _evidence_names(tx: Transaction, operation: Operation, subject: Subject) -> bool:
    requests = approval_store.rounds(tx, operation) if subject.is_distinctive else ()
    return any(subject.is_named_in(approval_store.evidence_of(tx, request)) for request in requests)


def apply(tx: Transaction, subject: Subject, actor: str, found: FoundOperation) -> Erased:
    current = operations.reread(tx, found.operation)
    if found.is_subjects:
        erased = _erase(tx, subject, actor, current)
        order = undo_store.get(tx, erased.id)
        unfinished = erased.state in _UNFINISHED or (order is not None and order.status != undo_store.UndoStatus.DONE)
        return Erased(erased.id, not current.erased, unfinished or erased.in_doubt, found.named_by_caller)
    # A verdict on another's write must not rest on half of the evidence.
    needed = current.state in (*_UNFINISHED, State.ERRORED) or current.due_at is not None
    spare = [kind for kind in found.naming if kind in _STATES_SEEN and not needed]
    states = sum(tx.run(_DROP_PAYLOAD, id=current.id, kind=kind) for kind in spare)
    states += take_out_of_evidence(tx, subject, current)
    return Erased(current.id, still_named=found.named_by_caller or len(spare) < len(found.naming), states=states)


def _erase(tx: Transaction, subject: Subject, actor: str, locked: Operation) -> Operation:
    """Keeps the operation's state, identities and holds, which are what stop its retries."""
    operations.drop_payloads(tx, locked)
    approval_store.forget_evidence(tx, locked)
    for statement in _FORGET_NOTES:
        tx.run(statement, id=locked.id)
    # The tag lets a second erasure find the operation, and so remove notes that were written since.
    tags = locked.subjects or b""
    tags += b"" if subject.is_among(tags, locked.content) else tag(subject.name, locked.content)
    # A denial's detail quotes the note.
    detail = (locked.detail or "").partition(", with the note")[0] if locked.state is State.DENIED else locked.detail
    tx.run(_MARK, id=locked.id, subjects=tags, detail=detail)
    if locked.state is State.HELD:
        # There is nothing left to approve. Were it only dropped, its retry would ask again, and store it all again.
        approval_store.close(tx, locked, approval_store.ApprovalStatus.VOID)
        why = "denied, because its subject was erased"
        locked = operations.move(tx, locked, State.DENIED, "withdrawn", actor=actor, detail=why)
    if not locked.erased:
        operations.add_event(tx, locked, "erased", actor=actor)
    return locked


def take_out_of_evidence(tx: Transaction, subject: Subject, other: Operation, *, goal: bool = False) -> int:
    """For another's operation. `goal`: the plan's goal goes too, whatever it says. Gives how many requests changed."""
    changed = 0
    for request in approval_store.rounds(tx, other):
        tx.lock([other.content])
        evidence = approval_store.evidence_of(tx, request) or {}
        parts = [name for name in _BACKGROUND if subject.is_surely_named_in(evidence.get(name))]
        parts += ["goal"] if goal and evidence.get("goal") not in (None, ERASED) else []
        if parts:
            data = operations.pack_payload(jsonvalue.encode(evidence | dict.fromkeys(parts, ERASED)), other.id)
            sealed_by, stored = tx.keys.seal(data, f"{other.id}/evidence/{request.round}")
            changed += tx.run(_SET_EVIDENCE, id=other.id, round=request.round, sealed_by=sealed_by, evidence=stored)
    return changed

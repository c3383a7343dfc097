"""The requests for approval of a held operation, one round after another, and what people decided."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import StrEnum

import msgspec
from sqlalchemy import and_, bindparam, or_, select, text, update

from gateway.config.config import Topic
from gateway.core.operation import Operation, State
from gateway.db.sql import Row, Statement, Transaction, inserting
from gateway.db.tables.operations import operations as operations_table
from gateway.db.tables.reviews import approvals, showings
from gateway.features.approvals.rules import ApprovalNeed
from gateway.features.approvals.settings import AfterApproval
from gateway.ledger import operations, outbox, schedule, time_ranges
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.times import TimeRange, format_time


class ApprovalStatus(StrEnum):
    WAITING = "waiting"
    APPROVED = "approved"
    DENIED = "denied"
    USED = "used"
    VOID = "void"
    EXPIRED = "expired"


class Terms(msgspec.Struct, frozen=True):
    expires: int
    then: AfterApproval
    by: tuple[str, ...]
    min_review: int


@dataclass(frozen=True, slots=True)
class ApprovalRequest:
    operation: str
    round: int
    status: ApprovalStatus
    asked_at: int
    expires_at: int
    """Counted from the request, and again from an approval."""
    digest: str
    """The evidence's digest, salted so that it reveals no masked value."""
    binding: bytes
    terms: Terms
    decided_by: str | None = None
    decided_at: int | None = None
    shown_at: int | None = None
    """When the person who decided first saw the evidence."""
    note: str | None = None
    formality: bool | None = None
    """The decision had no note, or came before the evidence had been shown for `min_review`."""

    def stands_for(self, need: ApprovalNeed, now: int) -> bool:
        return (
            self.status in (ApprovalStatus.WAITING, ApprovalStatus.APPROVED)
            and now < self.expires_at
            and self.binding == need.binding
        )


_NAMES = [field.name for field in fields(ApprovalRequest)]
_CHANGING = ("status", "expires_at", *_NAMES[-5:])
_OF = approvals.c.operation == bindparam("operation")
_ONE = (_OF, approvals.c.round == bindparam("round"))
COLUMNS = [approvals.c[name] for name in _NAMES]
_ROUNDS = select(*COLUMNS).where(_OF)
_LATEST = Statement(_ROUNDS.order_by(approvals.c.round.desc()).limit(1))
_ALL = Statement(_ROUNDS.order_by(approvals.c.round))
_EVIDENCE = Statement(select(approvals.c.sealed_by, approvals.c.evidence).where(*_ONE))
_ADD = inserting(approvals)
_SAVE = Statement(update(approvals).where(*_ONE).values({name: bindparam(name) for name in _CHANGING}))
_FORGET = Statement(update(approvals).where(_OF).values(sealed_by=None, evidence=None))
_WAITING = (
    select(*operations.COLUMNS)
    .select_from(approvals.join(operations_table))
    .where(text("status = 'waiting'"), approvals.c.expires_at > bindparam("now"))
    .where(approvals.c.operation > bindparam("after"))
    .order_by(approvals.c.operation)
    .limit(bindparam("limit"))
)
_SHOWN = Statement(
    select(showings.c.at).where(*(showings.c[name] == bindparam(name) for name in ("operation", "round", "reader")))
)
_SHOW = inserting(showings)


def from_row(row: Row) -> ApprovalRequest:
    values = dict(zip(_NAMES, row, strict=True))
    return msgspec.convert(values | {"terms": msgspec.json.decode(values["terms"])}, ApprovalRequest, strict=False)


def latest(tx: Transaction, operation: Operation) -> ApprovalRequest | None:
    row = tx.row(_LATEST, operation=operation.id)
    return from_row(row) if row else None


def rounds(tx: Transaction, operation: Operation) -> list[ApprovalRequest]:
    return [from_row(row) for row in tx.rows(_ALL, operation=operation.id)]


def approved_among(tx: Transaction, among: Sequence[Operation]) -> set[str]:
    """The ids of the operations that were sent on a person's approval, or have one that has not expired."""
    if not among:
        return set()
    status = approvals.c.status
    stands = and_(status == ApprovalStatus.APPROVED.value, approvals.c.expires_at > tx.now)
    query = select(approvals.c.operation).where(
        approvals.c.operation.in_([bindparam(None, operation.id) for operation in among]),
        or_(status == ApprovalStatus.USED.value, stands),
    )
    return {operation for (operation,) in tx.rows(Statement(query))}


def waiting(tx: Transaction, after: str | None, limit: int, asked: TimeRange) -> list[Operation]:
    """Oldest first."""
    query = Statement(_WAITING.where(*time_ranges.conditions_on(approvals.c.asked_at, asked)))
    return [operations.from_row(row) for row in tx.rows(query, now=tx.now, after=after or "", limit=limit)]


def evidence_of(tx: Transaction, request: ApprovalRequest) -> JsonObject | None:
    """Returns None once the evidence has been pruned."""
    sealed_by, stored = tx.rows(_EVIDENCE, operation=request.operation, round=request.round)[0]
    data = stored and tx.keys.open(sealed_by, stored, f"{request.operation}/evidence/{request.round}")
    return operations.unpack_payload(data, request.operation, tx) if data else None


def _save(tx: Transaction, request: ApprovalRequest) -> ApprovalRequest:
    tx.run(
        _SAVE, operation=request.operation, round=request.round, **{name: getattr(request, name) for name in _CHANGING}
    )
    return request


def ask(tx: Transaction, held: Operation, need: ApprovalNeed, evidence: JsonObject) -> str:
    """Requests approval, unless the same request is still valid. Returns why an earlier request is void, if one is."""
    earlier, void_reason = latest(tx, held), ""
    if earlier and earlier.stands_for(need, tx.now):
        return void_reason
    if earlier:
        expired = tx.now >= earlier.expires_at
        _save(tx, replace(earlier, status=ApprovalStatus.EXPIRED if expired else ApprovalStatus.VOID))
        void_reason = "The earlier request expired." if expired else need.change_since(evidence_of(tx, earlier) or {})
        operations.add_event(tx, held, "asked_again", note=void_reason)
    terms = Terms(**{name: getattr(need.terms, name) for name in Terms.__struct_fields__})
    number, data = earlier.round + 1 if earlier else 1, jsonvalue.encode(evidence)
    digest = hashlib.sha256(secrets.token_bytes(16) + data).hexdigest()
    request = ApprovalRequest(
        held.id, number, ApprovalStatus.WAITING, tx.now, tx.now + terms.expires, digest, need.binding, terms
    )
    sealed_by, stored = tx.keys.seal(operations.pack_payload(data, held.id), f"{held.id}/evidence/{number}")
    values = {name: getattr(request, name) for name in _NAMES} | {"terms": msgspec.json.encode(terms).decode()}
    tx.run(_ADD, **values, sealed_by=sealed_by, evidence=stored)
    operations.amend(tx, held, due_at=request.expires_at, looks=0)
    expires = format_time(request.expires_at)
    outbox.about_operation(tx, Topic.APPROVAL_WAITING, held, expires=expires, approvers=terms.by or None)
    return void_reason


def show(tx: Transaction, held: Operation, request: ApprovalRequest, reader: str) -> None:
    tx.lock([held.content])
    where = {"operation": held.id, "round": request.round, "reader": reader}
    if not tx.row(_SHOWN, **where):
        tx.run(_SHOW, **where, at=tx.now)
        operations.add_event(tx, held, "shown", actor=reader, note=f"digest {request.digest}")


def record_decision(
    tx: Transaction, held: Operation, request: ApprovalRequest, actor: str, note: str | None, *, approve: bool
) -> None:
    shown = tx.row(_SHOWN, operation=held.id, round=request.round, reader=actor)
    formality = not (note and note.strip()) or shown is None or tx.now - shown[0] < request.terms.min_review
    decided = replace(
        request,
        decided_by=actor,
        decided_at=tx.now,
        shown_at=shown[0] if shown else None,
        note=note,
        formality=formality,
    )
    if approve:
        decided = _save(tx, replace(decided, status=ApprovalStatus.APPROVED, expires_at=tx.now + request.terms.expires))
        operations.add_event(tx, held, "approved", actor=actor, note=note)
        sends = request.terms.then is AfterApproval.SEND and not held.undoes
        held = operations.amend(tx, held, due_at=tx.now if sends else decided.expires_at, looks=0)
        if held.undoes:
            schedule.wake_undo(tx, held.undoes)
    else:
        _save(tx, replace(decided, status=ApprovalStatus.DENIED))
        detail = f'denied by {actor}, with the note "{note}"' if note else f"denied by {actor}"
        held = operations.move(tx, held, State.DENIED, "denied", actor=actor, note=note, detail=detail)
    decision = "approve" if approve else "deny"
    outbox.about_operation(
        tx, Topic.APPROVAL_DECIDED, held, decision=decision, by=actor, note=note, formality=formality
    )


def close(tx: Transaction, held: Operation, status: ApprovalStatus) -> None:
    """Ends the request of an operation that is leaving `held`. Only an approved request can end as USED."""
    if request := latest(tx, held):
        unused = status is ApprovalStatus.USED and request.status is not ApprovalStatus.APPROVED
        _save(tx, replace(request, status=ApprovalStatus.VOID if unused else status))


def drop(tx: Transaction, held: Operation, status: ApprovalStatus, why: str) -> Operation:
    close(tx, held, status)
    return operations.move(tx, held, State.NOT_APPLIED, status, detail=why)


def reschedule(tx: Transaction, operation: Operation, delay: int | None) -> None:
    """Schedules the reconciler for after `delay`, or for when the request expires. Drops an expired request."""
    held = operations.reread(tx, operation)
    if held.state is not State.HELD or (request := latest(tx, held)) is None:
        return
    if tx.now >= request.expires_at:
        drop(tx, held, ApprovalStatus.EXPIRED, "its approval expired")
    elif held.due_at is None or held.due_at > tx.now:
        sooner = delay is not None and request.status is ApprovalStatus.APPROVED
        operations.amend(
            tx, held, due_at=min(tx.now + (delay or 0), request.expires_at) if sooner else request.expires_at
        )


def forget_evidence(tx: Transaction, operation: Operation) -> None:
    tx.run(_FORGET, operation=operation.id)

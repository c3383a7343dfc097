"""Reads all that a run's account rests on, in a fixed number of questions however long the run is."""

from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Select, Table, bindparam, func, select

from gateway.config.rules import ArgumentPath
from gateway.core.operation import Operation
from gateway.db.sql import Keyring, Statement, Transaction
from gateway.db.tables import operations, reviews
from gateway.db.tables.operations import events, memberships
from gateway.db.tables.runs import runs
from gateway.features.approvals import store as approval_store
from gateway.features.approvals.store import ApprovalRequest
from gateway.features.plans import store as plan_store
from gateway.features.plans.settings import Plan
from gateway.features.probes import store as probe_store
from gateway.features.probes.rules import ProbeAnswer
from gateway.features.probes.store import ProbeRecord
from gateway.features.undo import store as undo_store
from gateway.ledger import operations as ledger_operations
from gateway.ledger import payloads, stops, timelines
from gateway.ledger.payloads import Payload
from gateway.ledger.runs import Run
from gateway.ledger.stops import Stop
from gateway.ledger.timelines import OperationEvent, RunEvent
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.telemetry.masking import Mask

LARGEST_PAYLOAD = 64 << 10
"""A larger one is left out of an account."""


@dataclass(slots=True)
class Member:
    operation: Operation
    step: str | None
    keys: Keyring
    stored: dict[str, tuple[str | None, bytes]] = field(default_factory=dict)
    looks: list[ProbeRecord] = field(default_factory=list)
    events: list[OperationEvent] = field(default_factory=list)
    approvals: list[ApprovalRequest] = field(default_factory=list)
    other_runs: list[str] = field(default_factory=list)
    order: undo_store.Order | None = None

    @property
    def verified(self) -> ProbeAnswer | None:
        """What its `verify` probe last said."""
        return next((ProbeAnswer(it.answer) for it in reversed(self.looks) if it.probe == "verify"), None)

    def payload(self, kind: Payload) -> JsonObject | None:
        if kind not in self.stored or (kind is Payload.RESULT and not self.operation.has_result):
            return None
        return payloads.opened(self.keys, self.operation, kind, *self.stored[kind])

    def mask(self, sensitive: tuple[ArgumentPath, ...], *more: Json) -> Mask:
        """Without the arguments there is no telling which values a server has echoed, so all is masked."""
        arguments = self.payload(Payload.ARGUMENTS)
        return Mask(
            sensitive,
            arguments,
            self.payload(Payload.RESULT),
            self.payload(Payload.BEFORE),
            *more,
            blind=arguments is None,
        )


@dataclass(frozen=True, slots=True)
class Account:
    run: Run
    read_at: int
    plan: Plan | None
    members: list[Member]
    """In the order of sending."""
    end: list[JsonObject] | None
    events: list[RunEvent]
    stops: list[Stop]


def _of_members(table: Table, *columns: Any) -> Select[*tuple[Any, ...]]:
    joined = memberships.join(table, table.c.operation == memberships.c.operation)
    return select(memberships.c.operation, *columns).select_from(joined).where(memberships.c.run == bindparam("run"))


_STORED, _OTHERS = operations.payloads, memberships.alias("others")
_PAYLOADS = Statement(
    _of_members(_STORED, _STORED.c.kind, _STORED.c.sealed_by, _STORED.c.data).where(
        func.length(_STORED.c.data) <= LARGEST_PAYLOAD
    )
)
_LOOKS = Statement(_of_members(reviews.looks, *probe_store.COLUMNS).order_by(reviews.looks.c.id))
_EVENTS = Statement(
    _of_members(events, *timelines.COLUMNS).outerjoin(runs, events.c.run == runs.c.id).order_by(events.c.id)
)
_APPROVALS = Statement(_of_members(reviews.approvals, *approval_store.COLUMNS).order_by(reviews.approvals.c.round))
_ORDERS = Statement(_of_members(reviews.undos, *reviews.undos.c))
_SHARED = Statement(
    _of_members(_OTHERS, runs.c.name).join(runs, _OTHERS.c.run == runs.c.id).where(_OTHERS.c.run != memberships.c.run)  # type: ignore[arg-type]
)


def of_run(tx: Transaction, run: Run) -> Account:
    found = {operation.id: Member(operation, step, tx.keys) for operation, step in ledger_operations.of_run(tx, run.id)}
    for operation, kind, sealed_by, data in tx.rows(_PAYLOADS, run=run.id):
        found[operation].stored[kind] = sealed_by, data
    for row in tx.rows(_LOOKS, run=run.id):
        found[row[0]].looks.append(ProbeRecord(*row[1:]))
    for row in tx.rows(_EVENTS, run=run.id):
        found[row[0]].events.append(OperationEvent(*row[1:]))
    for row in tx.rows(_APPROVALS, run=run.id):
        found[row[0]].approvals.append(approval_store.from_row(row[1:]))
    for row in tx.rows(_ORDERS, run=run.id):
        found[row[0]].order = undo_store.from_row(row[1:])
    for operation, name in tx.rows(_SHARED, run=run.id):
        found[operation].other_runs.append(name)
    facts = (plan_store.end_of(tx, run), timelines.of_run(tx, run.id), stops.of_run(tx, run))
    return Account(run, tx.now, plan_store.of_run(tx, run), list(found.values()), *facts)

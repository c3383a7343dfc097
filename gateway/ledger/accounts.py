"""Reads all that a run's account rests on, in a fixed number of questions however long the run is."""

from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Select, Table, bindparam, func, select

from gateway.ledger import approvals, checks, members, payloads, plans, stops, timelines, undos
from gateway.ledger.approvals import Request
from gateway.ledger.checks import Looked
from gateway.ledger.encryption import Keyring
from gateway.ledger.payloads import Payload
from gateway.ledger.runs import Run
from gateway.ledger.sql import Statement, Transaction
from gateway.ledger.stops import Stop
from gateway.ledger.tables import of_operations, of_reviews
from gateway.ledger.tables.of_operations import events, memberships
from gateway.ledger.tables.of_runs import runs
from gateway.ledger.timelines import Event, RunEvent
from gateway.operations.findings import Answer
from gateway.operations.states import Operation
from gateway.policy.plans import Plan
from gateway.policy.rules import ArgumentPath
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
    looks: list[Looked] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    approvals: list[Request] = field(default_factory=list)
    other_runs: list[str] = field(default_factory=list)
    order: undos.Order | None = None

    @property
    def verified(self) -> Answer | None:
        """What its `verify` probe last said."""
        return next((Answer(it.answer) for it in reversed(self.looks) if it.probe == "verify"), None)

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


_STORED, _OTHERS = of_operations.payloads, memberships.alias("others")
_PAYLOADS = Statement(
    _of_members(_STORED, _STORED.c.kind, _STORED.c.sealed_by, _STORED.c.data).where(
        func.length(_STORED.c.data) <= LARGEST_PAYLOAD
    )
)
_LOOKS = Statement(_of_members(of_reviews.looks, *checks.COLUMNS).order_by(of_reviews.looks.c.id))
_EVENTS = Statement(
    _of_members(events, *timelines.COLUMNS).outerjoin(runs, events.c.run == runs.c.id).order_by(events.c.id)
)
_APPROVALS = Statement(_of_members(of_reviews.approvals, *approvals.COLUMNS).order_by(of_reviews.approvals.c.round))
_ORDERS = Statement(_of_members(of_reviews.undos, *of_reviews.undos.c))
_SHARED = Statement(
    _of_members(_OTHERS, runs.c.name).join(runs, _OTHERS.c.run == runs.c.id).where(_OTHERS.c.run != memberships.c.run)  # type: ignore[arg-type]
)


def of_run(tx: Transaction, run: Run) -> Account:
    found = {operation.id: Member(operation, step, tx.keys) for operation, step in members.of_run(tx, run.id)}
    for operation, kind, sealed_by, data in tx.rows(_PAYLOADS, run=run.id):
        found[operation].stored[kind] = sealed_by, data
    for row in tx.rows(_LOOKS, run=run.id):
        found[row[0]].looks.append(Looked(*row[1:]))
    for row in tx.rows(_EVENTS, run=run.id):
        found[row[0]].events.append(Event(*row[1:]))
    for row in tx.rows(_APPROVALS, run=run.id):
        found[row[0]].approvals.append(approvals.from_row(row[1:]))
    for row in tx.rows(_ORDERS, run=run.id):
        found[row[0]].order = undos.from_row(row[1:])
    for operation, name in tx.rows(_SHARED, run=run.id):
        found[operation].other_runs.append(name)
    facts = (plans.end_of(tx, run), timelines.of_run(tx, run.id), stops.of_run(tx, run))
    return Account(run, tx.now, plans.of_run(tx, run), list(found.values()), *facts)

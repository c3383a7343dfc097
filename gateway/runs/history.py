"""Everything that the ledger holds of a run, read with a fixed number of queries however long the run is."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from sqlalchemy import FromClause, Select, bindparam, func, select

from gateway.config.config import ANONYMOUS, Principal
from gateway.config.fields import ArgumentPath
from gateway.core.operation import Operation
from gateway.db.keyring import Keyring
from gateway.db.sql import Statement, Transaction
from gateway.db.tables import reviews
from gateway.db.tables.operations import events, memberships, payloads
from gateway.db.tables.runs import runs
from gateway.features.approvals import store as approval_store
from gateway.features.approvals.store import ApprovalRequest
from gateway.features.plans import store as plan_store
from gateway.features.plans.settings import Plan
from gateway.features.probes import store as probe_store
from gateway.features.probes.rules import ProbeAnswer
from gateway.features.probes.store import ProbeRecord
from gateway.features.undo import store as undo_store
from gateway.ledger import operations, timelines
from gateway.ledger import runs as ledger_runs
from gateway.ledger.operations import Payload
from gateway.ledger.runs import Run, Stop
from gateway.ledger.timelines import OperationEvent, RunEvent
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.telemetry.masking import Mask
from gateway.times import format_time

LARGEST_PAYLOAD = 64 << 10
"""A larger payload is left out of a run's history."""

NEEDS_A_TOKEN = "arguments, results, what probes saw and a plan's values are shown only to a caller with a token"
WITHHELD = {"withheld": NEEDS_A_TOKEN}


def sees_contents(reader: Principal) -> bool:
    """Callers with no token are all one principal, so any local program could otherwise read every agent's calls."""
    return reader.name != ANONYMOUS


@dataclass(slots=True)
class OperationHistory:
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
        """What the operation's `verify` probe last said."""
        return next((ProbeAnswer(probe.answer) for probe in reversed(self.looks) if probe.probe == "verify"), None)

    def payload(self, kind: Payload) -> JsonObject | None:
        if kind not in self.stored or (kind is Payload.RESULT and not self.operation.has_result):
            return None
        return operations.decode_payload(self.keys, self.operation, kind, *self.stored[kind])

    def mask(self, sensitive: tuple[ArgumentPath, ...], *more: Json) -> Mask:
        """Masks sensitive values. With no arguments, nobody can tell what a server echoed, so everything is masked."""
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
class RunHistory:
    run: Run
    read_at: int
    plan: Plan | None
    writes: list[OperationHistory]
    """The run's operations, undos included, in the order of sending."""
    end: list[JsonObject] | None
    events: list[RunEvent]
    stops: list[Stop]

    def without_contents(self) -> "RunHistory":
        """A copy with none of the plan's values, and no payload but the undos that the policy names."""
        writes = [
            replace(write, stored={kind: data for kind, data in write.stored.items() if kind == Payload.UNDO_ACTION})
            for write in self.writes
        ]
        if self.plan is None:
            return replace(self, writes=writes)
        steps = tuple(step.model_copy(update={"args": {}}) for step in self.plan.steps)
        end = tuple(condition.model_copy(update={"args": {}}) for condition in self.plan.end)
        plan = Plan.model_construct(steps=steps, end=end, strict=self.plan.strict, owners=self.plan.owners)
        return replace(self, writes=writes, plan=plan)


def _select_for_run(table: FromClause, *columns: Any) -> Select[*tuple[Any, ...]]:
    joined = memberships.join(table, table.c.operation == memberships.c.operation)
    return select(memberships.c.operation, *columns).select_from(joined).where(memberships.c.run == bindparam("run"))


_STORED, _OTHERS = payloads, memberships.alias("others")
_PAYLOADS = Statement(
    _select_for_run(_STORED, _STORED.c.kind, _STORED.c.sealed_by, _STORED.c.data).where(
        func.length(_STORED.c.data) <= LARGEST_PAYLOAD
    )
)
_LOOKS = Statement(_select_for_run(reviews.looks, *probe_store.COLUMNS).order_by(reviews.looks.c.id))
_EVENTS = Statement(
    _select_for_run(events, *timelines.COLUMNS).outerjoin(runs, events.c.run == runs.c.id).order_by(events.c.id)
)
_APPROVALS = Statement(_select_for_run(reviews.approvals, *approval_store.COLUMNS).order_by(reviews.approvals.c.round))
_ORDERS = Statement(_select_for_run(reviews.undos, *reviews.undos.c))
_SHARED = Statement(
    _select_for_run(_OTHERS, runs.c.name)
    .join(runs, _OTHERS.c.run == runs.c.id)
    .where(_OTHERS.c.run != memberships.c.run)
)


def read_history(tx: Transaction, run: Run) -> RunHistory:
    found = {
        operation.id: OperationHistory(operation, step, tx.keys) for operation, step in operations.of_run(tx, run.id)
    }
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
    facts = (plan_store.end_of(tx, run), timelines.of_run(tx, run.id), ledger_runs.stops_of(tx, run))
    return RunHistory(run, tx.now, plan_store.of_run(tx, run), list(found.values()), *facts)


def events_of(history: RunHistory) -> list[JsonObject]:
    """The events of the run and its operations, as its record lists them and its certificate digests them."""
    own = (asdict(event) | {"operation": write.operation.id} for write in history.writes for event in write.events)
    ordered = sorted([*own, *map(asdict, history.events)], key=lambda event: event["at"])
    return [{"type": "event", **event, "at": format_time(event["at"])} for event in ordered]

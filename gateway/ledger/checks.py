"""Records what probes saw of an operation, and settles, confirms or contradicts it."""

from dataclasses import dataclass, fields

from sqlalchemy import bindparam, select, update

from gateway.ledger import members, notices, payloads, records, runs, stops
from gateway.ledger.payloads import Payload
from gateway.ledger.sql import Statement, Transaction, inserting
from gateway.ledger.tables.of_reviews import looks
from gateway.operations.findings import Answer, Conclusion, Finding, Look, conclude
from gateway.operations.refusals import owners_in_words
from gateway.operations.states import PROBED, Check, Operation, State
from gateway.policy.webhooks import Topic

PROBE = "probe"
"""The actor of what a probe decides."""

_DRIFTED = (Answer.ABSENT, Answer.NEITHER, Answer.UNCHANGED, Answer.NOT_AS_PLANNED)


@dataclass(frozen=True, slots=True)
class Looked:
    """One answer of a probe, and the times in a row that it came."""

    probe: str
    answer: str
    detail: str | None
    rule: str
    at: int
    last_at: int
    times: int

    @property
    def differs(self) -> bool:
        return self.answer in _DRIFTED


COLUMNS = [looks.c[field.name] for field in fields(Looked)]
_OF = looks.c.operation == bindparam("operation")
_ALL = Statement(select(*COLUMNS).where(_OF).order_by(looks.c.id))
_LAST = Statement(
    select(looks.c.id, looks.c.answer, looks.c.detail, looks.c.rule)
    .where(_OF, looks.c.probe == bindparam("probe"))
    .order_by(looks.c.id.desc())
    .limit(1)
)
_ADD = inserting(looks, without="id")
_AGAIN = Statement(
    update(looks).where(looks.c.id == bindparam("id")).values(last_at=bindparam("at"), times=looks.c.times + 1)
)


def looks_at(tx: Transaction, operation: Operation) -> list[Looked]:
    return [Looked(*row) for row in tx.rows(_ALL, operation=operation.id)]


def latest_verify(tx: Transaction, operation: Operation) -> Looked | None:
    return next((it for it in reversed(looks_at(tx, operation)) if it.probe == "verify"), None)


def has_drifted(operation: Operation, looked: list[Looked]) -> bool:
    latest = {it.probe: it for it in looked}
    confirmed = operation.checked is Check.CONFIRMED and operation.state is State.SUCCEEDED
    return confirmed and any(it.differs for it in latest.values())


def add_look(tx: Transaction, operation: Operation, probe: str, look: Look, rule: str) -> None:
    last = tx.row(_LAST, operation=operation.id, probe=probe)
    if last and last[1:] == (look.answer, look.detail, rule):
        tx.run(_AGAIN, id=last[0], at=tx.now)
    else:
        said = {"probe": probe, "answer": look.answer, "detail": look.detail, "rule": rule}
        tx.run(_ADD, **said, operation=operation.id, at=tx.now, last_at=tx.now, times=1)


def record(tx: Transaction, probed: Operation, finding: Finding) -> Operation:
    """`probed` is the operation as it stood before the probes were sent. If it has moved since, they say nothing."""
    current = records.reread(tx, probed)
    if current.revision != probed.revision:
        return current
    for probe, look in (("verify", finding.verify), ("expect", finding.expect)):
        if look:
            add_look(tx, current, probe, look, finding.rule)
    if finding.seen and not current.pruned:
        payloads.put_json(tx, current, Payload.SEEN, finding.seen)
    if current.checked is not Check.UNCHECKED or current.accepted_by or current.state not in PROBED:
        return records.amend(tx, current, due_at=None) if current.due_at else current
    return _apply(tx, current, conclude(current, finding, tx.now))


def _apply(tx: Transaction, current: Operation, it: Conclusion) -> Operation:
    changes = {"checked": it.check, "gate": it.gate, "due_at": it.due_at, "looks": it.looks}
    if it.state is current.state:
        new = records.amend(tx, current, **changes)
    else:
        # Whatever answer is stored is an error, and is not the result of the effect.
        changes |= {"owner": None, "has_result": False, "detail": it.why if it.state is State.NOT_APPLIED else None}
        new = records.move(tx, current, it.state, "settled", actor=PROBE, note=None, **changes)
    if it.check is Check.CONFIRMED:
        records.add_event(tx, new, "confirmed", actor=PROBE)
    elif it.check is Check.CONTRADICTED:
        contradict(tx, new, it.why or "")
    return new


def contradict(tx: Transaction, operation: Operation, why: str) -> None:
    """Stops the writes of every run that relies on the operation."""
    records.add_event(tx, operation, "contradicted", actor=PROBE, note=why)
    notices.about_operation(tx, Topic.CONTRADICTED, operation, cause=why)
    for run in members.runs_of(tx, operation):
        halt_for(tx, operation, run, why)


def halt_for(tx: Transaction, operation: Operation, run: str, why: str) -> None:
    advice = f"An operator must look, and run `onceward ops accept {operation.id}` or resume the run."
    note = f"For {operation.tool} ({operation.id}), {why}. {advice} {owners_in_words(operation.owners_by_role)}"
    stops.halt(tx, run, stops.CONTRADICTION + operation.id, None, note.strip())
    runs.add_event(tx, run, "contradicted", subject=operation.id, note=why)


def lift_halts(tx: Transaction, operation: Operation) -> None:
    for run in members.runs_of(tx, operation) if operation.checked is Check.CONTRADICTED else ():
        stops.lift(tx, run, stops.CONTRADICTION + operation.id)

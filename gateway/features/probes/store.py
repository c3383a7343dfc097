"""Records what probes saw of an operation, and settles, confirms or contradicts it."""

from dataclasses import dataclass, fields

from msgspec.structs import replace
from sqlalchemy import bindparam, select, update

from gateway.core.decide import Action, Decision
from gateway.core.identity import Call
from gateway.core.operation import PROBED, Operation, State, Verification
from gateway.core.refusals import Cause, Refusal
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.operations import events
from gateway.db.tables.reviews import looks
from gateway.features.probes import observation_store
from gateway.features.probes.rules import DOUBTS, Conclusion, Finding, Preflight, ProbeAnswer, ProbeResult, conclude
from gateway.ledger import duplicates, operations, runs
from gateway.ledger.operations import Payload
from gateway.ledger.outcomes import PROBE, contradict, note_missed
from gateway.ledger.runs import Run
from gateway.times import SECOND

_DRIFTED = (ProbeAnswer.ABSENT, ProbeAnswer.NEITHER, ProbeAnswer.UNCHANGED, ProbeAnswer.NOT_AS_PLANNED)


@dataclass(frozen=True, slots=True)
class ProbeRecord:
    """One answer of a probe, and how many times in a row it came."""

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


COLUMNS = [looks.c[field.name] for field in fields(ProbeRecord)]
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


def history_of(tx: Transaction, operation: Operation) -> list[ProbeRecord]:
    return [ProbeRecord(*row) for row in tx.rows(_ALL, operation=operation.id)]


def latest_verify(tx: Transaction, operation: Operation) -> ProbeRecord | None:
    return next((it for it in reversed(history_of(tx, operation)) if it.probe == "verify"), None)


def has_drifted(operation: Operation, looked: list[ProbeRecord]) -> bool:
    latest = {it.probe: it for it in looked}
    confirmed = operation.checked is Verification.CONFIRMED and operation.state is State.SUCCEEDED
    return confirmed and any(it.differs for it in latest.values())


def add_result(tx: Transaction, operation: Operation, probe: str, look: ProbeResult, rule: str) -> None:
    if look.detail and runs.is_erased(tx, operation.id):
        # It may name fields of the state, and a field's name can be a value.
        look = ProbeResult(look.answer)
    last = tx.row(_LAST, operation=operation.id, probe=probe)
    if last and last[1:] == (look.answer, look.detail, rule):
        tx.run(_AGAIN, id=last[0], at=tx.now)
    else:
        said = {"probe": probe, "answer": look.answer, "detail": look.detail, "rule": rule}
        tx.run(_ADD, **said, operation=operation.id, at=tx.now, last_at=tx.now, times=1)


def record(tx: Transaction, probed: Operation, finding: Finding) -> Operation:
    """Applies a finding, unless the operation has moved since `probed`, which is how it stood before the probes."""
    current = operations.reread(tx, probed)
    if current.revision != probed.revision:
        return current
    for probe, look in (("verify", finding.verify), ("expect", finding.expect)):
        if look:
            add_result(tx, current, probe, look, finding.rule)
    if finding.seen and not current.pruned:
        operations.put_json_payload(tx, current, Payload.SEEN, finding.seen)
    if current.checked is not Verification.UNCHECKED or current.accepted_by or current.state not in PROBED:
        return operations.amend(tx, current, due_at=None) if current.due_at else current
    conclusion = conclude(current, finding, tx.now)
    if current.was_turned_away and conclusion.state is State.SUCCEEDED and duplicates.passed_on_its_key(tx, current):
        # The server makes one effect of the two, and the repeat stands for it.
        return operations.amend(tx, current, due_at=None)
    return _apply(tx, current, conclusion)


def _apply(tx: Transaction, current: Operation, it: Conclusion) -> Operation:
    changes = {"checked": it.check, "gate": it.gate, "due_at": it.due_at, "looks": it.looks}
    if it.state is current.state:
        new = operations.amend(tx, current, **changes)
    else:
        # Whatever answer is stored is an error, and is not the result of the effect.
        changes |= {"owner": None, "has_result": False, "detail": it.why if it.state is State.NOT_APPLIED else None}
        new = operations.move(tx, current, it.state, "settled", actor=PROBE, note=None, **changes)
    if current.state is State.ERRORED and new.state is State.SUCCEEDED:
        # A caller that has had the error may try again in other words.
        note_missed(tx, new.id)
    if it.check is Verification.CONFIRMED:
        operations.add_event(tx, new, "confirmed", actor=PROBE)
    elif it.check is Verification.CONTRADICTED:
        contradict(tx, new, it.why or "")
    return new


_WORTH_WAITING = 5 * SECOND


def keep_preflight(tx: Transaction, run: Run, operation: Operation, preflight: Preflight) -> None:
    if preflight.before:
        operations.put_json_payload(tx, operation, Payload.BEFORE, preflight.before)
        add_result(tx, operation, "before", ProbeResult(ProbeAnswer.READ), operation.rule)
    if preflight.baselines:
        observation_store.put_baselines(tx, operation, preflight.baselines)
    if preflight.planned:
        operations.put_json_payload(tx, operation, Payload.PLANNED, preflight.planned)
    if operation.gate and not run.gated:
        runs.save_flags(tx, replace(run, gated=True))


_HELD_BACK = "held_back"
_ANY_HELD_BACK = Statement(
    select(events.c.id).where(events.c.operation == bindparam("operation"), events.c.kind == _HELD_BACK).limit(1)
)


def note_held_back(tx: Transaction, doubt: Operation) -> None:
    if not has_held_back(tx, doubt):
        operations.add_event(
            tx, operations.reread(tx, doubt), _HELD_BACK, note="a different call waits for the probe's verdict"
        )


def has_held_back(tx: Transaction, doubt: Operation) -> bool:
    """Whether a different call, which may be its caller's reworded retry, has waited for the verdict on it."""
    return tx.row(_ANY_HELD_BACK, operation=doubt.id) is not None


def worth_probing(call: Call, decision: Decision) -> Operation | None:
    """The operation in the call's way whose probe could change the decision."""
    doubt = decision.subject if decision.action in (Action.REFUSE, Action.REPLAY) else None
    # Its rule may have gained a probe since it was sent.
    if doubt and doubt.state in DOUBTS and (doubt.probed or (call.rule.verify and doubt.tool == call.intent.tool)):
        return doubt
    return _repeated(call, decision)


def _repeated(call: Call, decision: Decision) -> Operation | None:
    """The successful write whose stored answer may be out of date, if a probe can say whether it still stands.

    The answer that a retry by key or step has missed is owed to that retry as it was.
    """
    earlier, verify = decision.operation, call.rule.verify
    if not (
        verify and verify.applied and earlier and earlier.state is State.SUCCEEDED and earlier.tool == call.intent.tool
    ):
        return None
    if earlier.heard:
        return earlier if decision.repeat and earlier.checked is not Verification.CONTRADICTED else None
    missed = call.inferred and earlier.missed and earlier.checked is Verification.CONFIRMED
    return earlier if missed else None


def apply_probe_answer(tx: Transaction, call: Call, decision: Decision, since: int) -> Decision | None:
    """What the call gets, given the probe's answer from `since` or later. None: it is a new write."""
    earlier, verify = _repeated(call, decision), call.rule.verify
    look = latest_verify(tx, earlier) if earlier else None
    if not (earlier and verify and look) or look.last_at < since:
        return decision
    seen_before = earlier.checked is Verification.CONFIRMED
    # A key or step names one action for good, even if the state has since moved on.
    named = not call.inferred or call.business is not None or earlier.key is not None or earlier.step is not None
    # Until `absent_after` has passed, the probe may only have reached a copy that lags.
    remaining = earlier.changed_at + (verify.absent_after or 0) - since
    if not seen_before and remaining > 0:
        return decision
    if look.answer == ProbeAnswer.ABSENT and seen_before and not named:
        if remaining <= 0:
            operations.move(tx, earlier, State.RELEASED, "released", actor=PROBE, detail="its effect has gone")
            return None
        if remaining <= _WORTH_WAITING:
            return Decision(Action.PROBE_LATER, earlier, Refusal(Cause.EFFECT_NOT_SEEN, earlier))
    if look.answer == ProbeAnswer.ABSENT:
        return Decision(Action.REFUSE, earlier, Refusal(Cause.EFFECT_GONE if named else Cause.EFFECT_NOT_SEEN, earlier))
    if look.answer == ProbeAnswer.NEITHER and seen_before and call.inferred:
        return Decision(Action.REFUSE, earlier, Refusal(Cause.EFFECT_GONE, earlier))
    return decision

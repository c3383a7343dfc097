"""Stores each run's plan, and finds which step of it a write is."""

import hashlib

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import bindparam, delete, select, update

from gateway.core.operation import State
from gateway.core.refusals import Cause, Refusal
from gateway.db.database import WrongState
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.runs import plans
from gateway.features.plans.settings import REMOVED_CONDITION, Plan, Step
from gateway.ledger import operations, runs
from gateway.ledger.check_context import CheckContext
from gateway.ledger.operations import Payload
from gateway.ledger.runs import Run
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject

BARRED = Refusal(Cause.OFF_PLAN)

_ONE = plans.c.run == bindparam("run")
_GET = Statement(select(plans.c.sealed_by, plans.c.data).where(_ONE))
_FACTS = Statement(select(plans.c.by_operator, plans.c.ended).where(_ONE))
_DROP = Statement(delete(plans).where(_ONE))
_ADD = inserting(plans)
_REWRITE = Statement(update(plans).where(_ONE).values(sealed_by=bindparam("sealed_by"), data=bindparam("data")))
_END = Statement(update(plans).where(_ONE).values(ended=bindparam("ended")))

_CACHE_SIZE = 128
_BY_DIGEST: dict[str, Plan] = {}
_WITH_EFFECT = {State.SENT, State.AWAITING_INPUT, State.UNKNOWN, State.SUCCEEDED, State.ERRORED}
# If a plan's key has been retired, nobody can tell what the plan allowed, so it allows nothing.
_UNREADABLE = Plan(goal="This plan cannot be read without the key that encrypted it.", allowed=(), strict=True)


class Placement(Struct, frozen=True, gc=False):
    step: str | None
    refusal: Refusal | None = None


def of_run(tx: Transaction, run: Run) -> Plan | None:
    if run.plan is None:
        return None
    if (plan := _BY_DIGEST.get(run.plan)) is None:
        sealed_by, stored = tx.rows(_GET, run=run.id)[0]
        if (data := tx.keys.open(sealed_by, stored, f"{run.id}/plan")) is None:
            return _UNREADABLE
        if len(_BY_DIGEST) >= _CACHE_SIZE:
            _BY_DIGEST.clear()
        plan = Plan.model_validate(jsonvalue.decode(bytes(data)))
        _BY_DIGEST[_digest_of(plan)] = plan
    return plan


def _digest_of(plan: Plan) -> str:
    return hashlib.sha256(jsonvalue.canonical(plan.as_json)).hexdigest()


def declare(tx: Transaction, run: Run, plan: Plan, actor: str, *, by_operator: bool) -> Run:
    """Sets the plan of a locked run. Declaring the same plan again changes nothing. Raises WrongState."""
    digest = _digest_of(plan)
    if digest == run.plan:
        return run
    if not by_operator:
        if operations.any_in_run(tx, run.id):
            raise WrongState("this run has begun to write, so only an operator can change its plan")
        if any(row[0] for row in tx.rows(_FACTS, run=run.id)):
            raise WrongState("an operator declared this run's plan, so only an operator can change it")
        if run.shadow and plan.mode is None:
            raise WrongState("this run is in shadow, and only an operator can take it out")
    sealed_by, data = tx.keys.seal(jsonvalue.encode(plan.as_json), f"{run.id}/plan")
    tx.run(_DROP, run=run.id)
    tx.run(
        _ADD,
        run=run.id,
        by_operator=by_operator,
        sealed_by=sealed_by,
        data=data,
        ended=None,
        declared_at=tx.now,
        pruned=None,
    )
    runs.add_event(tx, run.id, "planned", actor=actor, subject=digest[:16])
    _place_earlier_writes(tx, run, plan)
    return runs.save_flags(tx, replace(run, plan=digest, shadow=plan.mode is not None))


def rewrite(tx: Transaction, run: Run, plan: Plan) -> bool:
    """Stores a locked run's plan with values taken out. False if the stored one cannot be read, and so stays.

    The plan gets a new digest, so no replica goes on with the copy that it has cached.
    """
    if of_run(tx, run) is _UNREADABLE:
        return False
    sealed_by, data = tx.keys.seal(jsonvalue.encode(plan.as_json), f"{run.id}/plan")
    tx.run(_REWRITE, run=run.id, sealed_by=sealed_by, data=data)
    _BY_DIGEST.pop(run.plan or "", None)
    runs.save_flags(tx, replace(run, plan=_digest_of(plan)))
    if readings := end_of(tx, run):
        removed = {"require": REMOVED_CONDITION, "detail": "as it was read before its values were removed"}
        kept = [it | removed if condition.is_removed else it for condition, it in zip(plan.end, readings, strict=True)]
        tx.run(_END, run=run.id, ended=jsonvalue.encode(kept).decode())
    return True


def _place_earlier_writes(tx: Transaction, run: Run, plan: Plan) -> None:
    taken: set[str] = set()
    for operation, named in operations.of_run(tx, run.id):
        arguments = operations.get_payload(tx, operation, Payload.ARGUMENTS)
        if arguments is None or operation.undoes:
            continue
        own = plan.by_id.get(named or operation.step or "")
        call = (operation.upstream, operation.tool, arguments)
        fitting = (fit.id for fit in plan.matching_steps(*call) if fit is own or (own is None and fit.id not in taken))
        operations.set_step(tx, operation, run.id, step := next(fitting, None))
        if step and operation.state in _WITH_EFFECT:
            taken.add(step)


def placement(tx: Transaction, run: Run, plan: Plan | None, call: CheckContext) -> Placement:
    intent = call.intent
    if plan is None or intent.undoes:
        return Placement(intent.step)
    if plan.forbids(intent.upstream, intent.tool):
        return Placement(None, BARRED)
    named = plan.by_id.get(intent.step or "")
    if named and (difference := named.difference(intent.upstream, intent.tool, intent.arguments)):
        return Placement(None, Refusal(Cause.OFF_PLAN, detail=f" as the step {named.id}, which {difference}"))
    step = _free_step(
        tx, run, call, [named] if named else plan.matching_steps(intent.upstream, intent.tool, intent.arguments)
    )
    if step is None and named and not call.rule.alone_in_step:
        step = named
    if step is None:
        outside = Refusal(Cause.OFF_PLAN, detail=" with these arguments: it is strict, and has no open step for them")
        return Placement(None, outside if plan.strict else None)
    done = {State.SUCCEEDED, State.SHADOWED} if intent.shadow else {State.SUCCEEDED}
    for earlier in (name for name in step.after if done.isdisjoint(operations.states_at(tx, run.id, name))):
        return Placement(
            step.id, Refusal(Cause.OUT_OF_TURN, detail=f"the step {earlier} must succeed before {step.id}")
        )
    return Placement(step.id)


def _free_step(tx: Transaction, run: Run, call: CheckContext, fitting: list[Step]) -> Step | None:
    taking = {State.SHADOWED} if call.intent.shadow else _WITH_EFFECT
    if len(fitting) == 1:
        return fitting[0] if taking.isdisjoint(operations.states_at(tx, run.id, fitting[0].id)) else None
    taken = {step for step, state in operations.step_states(tx, run.id) if state in taking} if fitting else set()
    return next((step for step in fitting if step.id not in taken), None)


def save_end(tx: Transaction, run: Run, found: list[JsonObject]) -> None:
    """Stores what the probes of the plan's end conditions found, unless the plan has changed since."""
    if runs.reread(tx, run).plan == run.plan:
        # A condition that has lost its values cannot be read again, so its last reading stands.
        pairs = zip(end_of(tx, run) or found, found, strict=True)
        kept = [earlier if new["require"] == REMOVED_CONDITION else new for earlier, new in pairs]
        tx.run(_END, run=run.id, ended=jsonvalue.encode(kept).decode())


def end_of(tx: Transaction, run: Run) -> list[JsonObject] | None:
    row = tx.row(_FACTS, run=run.id) if run.plan else None
    return jsonvalue.decode(row[1].encode()) if row and row[1] else None

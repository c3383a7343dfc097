"""An operator's order to compensate a run: chooses the undo for each write, and reports their progress."""

import asyncio
from dataclasses import dataclass
from functools import partial

from gateway.config.config import Config
from gateway.core.operation import Operation, State, Verification
from gateway.db.database import WrongState
from gateway.db.sql import Transaction
from gateway.features.probes.rules import ProbeAnswer
from gateway.features.undo import actions as undo_actions
from gateway.features.undo import store as undo_store
from gateway.features.undo.rules import UndoAction, by_hand
from gateway.features.undo.store import CompensationScope
from gateway.ledger import details
from gateway.ledger.operations import Payload
from gateway.ledger.runs import Run
from gateway.pipeline.gateway import Gateway
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import settlement, steps
from gateway.runs.history import OperationHistory, RunHistory
from gateway.runs.steps import StepStatus
from gateway.times import format_duration

_AT_ONCE = 500
_OPERATOR_WAITS_SECONDS = 20


@dataclass(frozen=True, slots=True)
class _PlannedUndo:
    write: OperationHistory
    undo_action: UndoAction | None = None
    skipped: str | None = None


async def compensate(
    gateway: Gateway, run: Run, scope: CompensationScope, actor: str, note: str | None, *, dry_run: bool
) -> JsonObject:
    """Orders the undos and waits a while for them. Any replica goes on with the rest. Raises WrongState."""
    chosen = await _choose(gateway, run, scope, afresh=True)
    if not dry_run:
        undos = _to_order(chosen)

        def begin(tx: Transaction) -> None:
            undo_store.begin(tx, run, scope, actor, note)
            undo_store.order(tx, run, scope, undos[:_AT_ONCE], actor)

        await gateway.ledger.write(begin, _locks(run, undos[:_AT_ONCE]))
        # A write may have got in before the run was stopped, so choose again. The latest writes are ordered first.
        chosen = await _choose(gateway, run, scope, afresh=False)
        rest = _to_order(chosen)
        for batch in (rest[start : start + _AT_ONCE] for start in range(0, len(rest), _AT_ONCE)):
            await gateway.ledger.write(
                partial(undo_store.order, run=run, scope=scope, undos_to_order=batch, actor=actor), _locks(run, batch)
            )
        await asyncio.wait(
            [gateway.spawn_once(run.id, partial(undo_actions.advance, gateway, run.id))],
            timeout=_OPERATOR_WAITS_SECONDS,
        )
    history = await settlement.history_of(gateway, run, afresh=False)
    return await asyncio.to_thread(_report, history, chosen, gateway.config, dry_run=dry_run)


def _to_order(chosen: list[_PlannedUndo]) -> list[tuple[Operation, UndoAction]]:
    return [
        (planned.write.operation, planned.undo_action)
        for planned in chosen
        if planned.undo_action and not planned.write.order
    ]


def _locks(run: Run, undos: list[tuple[Operation, UndoAction]]) -> list[bytes]:
    return [run.lock, *(operation.content for operation, _ in undos)]


async def _choose(gateway: Gateway, run: Run, scope: CompensationScope, *, afresh: bool) -> list[_PlannedUndo]:
    history = await settlement.history_of(gateway, run, afresh=afresh)
    writes = steps.writes_after(history, scope.back_to)
    if writes is None:
        raise WrongState(f"the run has no step {scope.back_to} that has been sent")
    chosen = []
    for write in reversed(writes):
        if write.order or steps.status_of(write) in (StepStatus.EXECUTED, StepStatus.UNKNOWN):
            why = None if write.order else _why_skipped(write, scope)
            chosen.append(_PlannedUndo(write, None if why else await _undo_action_for(gateway, write), why))
    return chosen


def _why_skipped(write: OperationHistory, scope: CompensationScope) -> str | None:
    operation = write.operation
    if scope.only is not None and operation.id not in scope.only:
        return "it was not among those shown (compensate again to undo it too)"
    if operation.state is not State.SUCCEEDED:
        return f"it is {operation.state}, so there may be nothing to undo (settle it, and compensate again)"
    if operation.checked is Verification.CONTRADICTED and not operation.accepted_by:
        return "a probe has contradicted it (accept it if the effect is there, and compensate again)"
    if write.verified is ProbeAnswer.ABSENT:
        return "its probe does not find the effect (release it if it is gone, or compensate again once it shows)"
    if write.verified is ProbeAnswer.ALREADY_THERE and not operation.accepted_by:
        return "its effect was there before it was sent (accept it if it did have one, and compensate again)"
    if write.other_runs and not scope.include_shared:
        return f"the run {write.other_runs[0]} relies on it too (say include_shared to undo it all the same)"
    return None


async def _undo_action_for(gateway: Gateway, write: OperationHistory) -> UndoAction:
    if stored := write.payload(Payload.UNDO_ACTION):
        return UndoAction.from_json(stored)
    operation, config = write.operation, gateway.config
    full, kept = await gateway.ledger.read(
        lambda tx: (details.details_of(tx, operation.id), undo_store.stored_action(tx, operation))
    )
    return kept or full.undo_action_in(config) or by_hand(full.rule_in(config).undo, operation.tool)


def _report(history: RunHistory, chosen: list[_PlannedUndo], config: Config, *, dry_run: bool) -> JsonObject:
    by_id, undos = {write.operation.id: write for write in history.writes}, steps.steps_of(history).undos

    def row(choice: _PlannedUndo) -> JsonObject:
        write, undo_action = by_id[choice.write.operation.id], choice.undo_action
        operation = write.operation
        sensitive = config.sensitive_in(operation.upstream, operation.tool)
        sensitive += config.sensitive_in(undo_action.upstream or "", undo_action.tool or "") if undo_action else ()
        mask = write.mask(sensitive)
        shown = undo_action and undo_action.as_json | {
            "arguments": mask(undo_action.arguments),
            "within": format_duration(undo_action.within),
        }
        return {
            "operation": operation.id,
            "step": write.step or operation.step,
            "tool": operation.tool,
            "status": steps.status_of(write),
            "undo": shown,
            "skipped": choice.skipped,
            "compensation": settlement.compensation_of(write, undos.get(operation.id), history.read_at),
        }

    rows = [row(choice) for choice in chosen]
    done = all(item["status"] is StepStatus.COMPENSATED for item in rows)
    return {"run": history.run.name, "dry_run": dry_run, "done": done and not dry_run, "items": rows}

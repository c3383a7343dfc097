"""An operator's order to undo a run: chooses the act for each of its writes, and says how far they have got."""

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
from gateway.ledger.payloads import Payload
from gateway.ledger.runs import Run
from gateway.pipeline.gateway import Gateway
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import settling, sheet, steps
from gateway.runs.account import Account, Member
from gateway.runs.steps import Status
from gateway.times import format_duration

_AT_ONCE = 500
_OPERATOR_WAITS_SECONDS = 20


@dataclass(frozen=True, slots=True)
class _Choice:
    member: Member
    remedy: UndoAction | None = None
    skipped: str | None = None


async def compensate(
    gateway: Gateway, run: Run, scope: CompensationScope, actor: str, note: str | None, *, dry_run: bool
) -> JsonObject:
    """Waits a while for the undos. They go on without the operator, on any replica. Raises WrongState."""
    chosen = await _choose(gateway, run, scope, afresh=True)
    if not dry_run:
        acts = _acts(chosen)

        def begin(tx: Transaction) -> None:
            undo_store.begin(tx, run, scope, actor, note)
            undo_store.order(tx, run, scope, acts[:_AT_ONCE], actor)

        await gateway.ledger.write(begin, _locks(run, acts[:_AT_ONCE]))
        # A write may have got in before the run was stopped. The latest are ordered first, and so keep their turn.
        chosen = await _choose(gateway, run, scope, afresh=False)
        rest = _acts(chosen)
        for batch in (rest[start : start + _AT_ONCE] for start in range(0, len(rest), _AT_ONCE)):
            await gateway.ledger.write(
                partial(undo_store.order, run=run, scope=scope, acts=batch, actor=actor), _locks(run, batch)
            )
        await asyncio.wait(
            [gateway.once(run.id, partial(undo_actions.advance, gateway, run.id))], timeout=_OPERATOR_WAITS_SECONDS
        )
    account = await settling.account_of(gateway, run, afresh=False)
    return await asyncio.to_thread(_report, account, chosen, gateway.config, dry_run=dry_run)


def _acts(chosen: list[_Choice]) -> list[tuple[Operation, UndoAction]]:
    return [(it.member.operation, it.remedy) for it in chosen if it.remedy and not it.member.order]


def _locks(run: Run, acts: list[tuple[Operation, UndoAction]]) -> list[bytes]:
    return [run.lock, *(operation.content for operation, _ in acts)]


async def _choose(gateway: Gateway, run: Run, scope: CompensationScope, *, afresh: bool) -> list[_Choice]:
    account = await settling.account_of(gateway, run, afresh=afresh)
    writes = steps.writes_after(account, scope.back_to)
    if writes is None:
        raise WrongState(f"the run has no step {scope.back_to} that has been sent")
    chosen = []
    for member in reversed(writes):
        if member.order or steps.status_of(member) in (Status.EXECUTED, Status.UNKNOWN):
            why = None if member.order else _why_not(member, scope)
            chosen.append(_Choice(member, None if why else await _remedy(gateway, member), why))
    return chosen


def _why_not(member: Member, scope: CompensationScope) -> str | None:
    operation = member.operation
    if scope.only is not None and operation.id not in scope.only:
        return "it was not among those shown (compensate again to undo it too)"
    if operation.state is not State.SUCCEEDED:
        return f"it is {operation.state}, so there may be nothing to undo (settle it, and compensate again)"
    if operation.checked is Verification.CONTRADICTED and not operation.accepted_by:
        return "a probe has contradicted it (accept it if the effect is there, and compensate again)"
    if member.verified is ProbeAnswer.ABSENT:
        return "its probe does not find the effect (release it if it is gone, or compensate again once it shows)"
    if member.verified is ProbeAnswer.ALREADY_THERE and not operation.accepted_by:
        return "its effect was there before it was sent (accept it if it did have one, and compensate again)"
    if member.other_runs and not scope.include_shared:
        return f"the run {member.other_runs[0]} relies on it too (say include_shared to undo it all the same)"
    return None


async def _remedy(gateway: Gateway, member: Member) -> UndoAction:
    if stored := member.payload(Payload.REMEDY):
        return UndoAction.from_json(stored)
    operation, config = member.operation, gateway.config
    full, kept = await gateway.ledger.read(
        lambda tx: (details.details_of(tx, operation.id), undo_store.remedy_for(tx, operation))
    )
    return kept or full.remedy_in(config) or by_hand(full.rule_in(config).undo, operation.tool)


def _report(account: Account, chosen: list[_Choice], config: Config, *, dry_run: bool) -> JsonObject:
    members, acts = {it.operation.id: it for it in account.members}, steps.lines_of(account).acts

    def row(choice: _Choice) -> JsonObject:
        member, remedy = members[choice.member.operation.id], choice.remedy
        operation = member.operation
        sensitive = config.sensitive_in(operation.upstream, operation.tool)
        sensitive += config.sensitive_in(remedy.upstream or "", remedy.tool or "") if remedy else ()
        mask = member.mask(sensitive)
        act = remedy and remedy.as_json | {
            "arguments": mask(remedy.arguments),
            "within": format_duration(remedy.within),
        }
        return {
            "operation": operation.id,
            "step": member.step or operation.step,
            "tool": operation.tool,
            "status": steps.status_of(member),
            "undo": act,
            "skipped": choice.skipped,
            "compensation": sheet.compensation(member, acts.get(operation.id), account.read_at),
        }

    rows = [row(choice) for choice in chosen]
    done = all(it["status"] is Status.COMPENSATED for it in rows)
    return {"run": account.run.name, "dry_run": dry_run, "done": done and not dry_run, "items": rows}

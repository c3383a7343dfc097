"""Settles a doubt while its caller waits: by a second send under the forwarded key, or by a probe's verdict."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gateway.core.decide import may_resend, outcome_for
from gateway.core.operation import ErrorKind, Operation, State
from gateway.core.refusals import Cause, Refusal
from gateway.db.database import LedgerUnavailable
from gateway.features.probes import verdict_actions
from gateway.features.probes.rules import DOUBTS
from gateway.ledger import queries
from gateway.pipeline import answers
from gateway.pipeline.answers import Answer
from gateway.pipeline.claim import Claim
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Request
from gateway.pipeline.send import AttemptResult

if TYPE_CHECKING:
    from gateway.pipeline.delivery import Delivery

_FIRST_RESEND_SECONDS = 0.1
_LONGEST_RESEND_SECONDS = 5
_RESENDS_AFTER_A_PROBE = 1


async def settle(
    gateway: Gateway,
    delivery: "Delivery",
    claim: Claim,
    deadline: float | None,
    doubt: Operation,
    attempt: AttemptResult,
) -> Operation | None:
    """The operation as the caller is to be told of it, or None if the call is to be sent again. Raises HungUp."""
    if doubt.forwarded and await _pause_before_resend(gateway, delivery, claim, deadline, doubt, attempt):
        return None
    # The policy's `no_effect` leaves no doubt, and its operation keeps its owner.
    is_probed = doubt.probed and (doubt.state in DOUBTS or doubt.owner is None)
    # An error that turns the request away is for the model to act on now. Its retry waits for the verdict.
    if not is_probed or doubt.was_turned_away or claim.request.run_context.observing:
        return doubt
    operation = await delivery.wait_for_verdict(doubt, deadline)
    if operation.state in DOUBTS:
        return operation
    if await verdict_actions.may_be_reworded(gateway, operation):
        # The other call takes this one's place: it is sent, or is told that this one happened.
        delivery.registration.leave()
        return operation
    again = operation.state is State.NOT_APPLIED and delivery.resends < _RESENDS_AFTER_A_PROBE and not claim.call.leg
    return None if again and await delivery.registration.is_still_wanted() else operation


async def _pause_before_resend(
    gateway: Gateway,
    delivery: "Delivery",
    claim: Claim,
    deadline: float | None,
    operation: Operation,
    attempt: AttemptResult,
) -> bool:
    """Whether `forward_key.retries` has the call sent again now. Raises HungUp."""
    call, key = claim.call, claim.call.rule.forward_key
    doubt = operation.state is State.UNKNOWN or (
        operation.state is State.ERRORED and operation.error is ErrorKind.IN_DOUBT
    )
    if not (key and delivery.resends < key.retries and doubt) or call.leg:
        return False
    pause = attempt.retry_after or _FIRST_RESEND_SECONDS * 2**delivery.resends
    if pause > _LONGEST_RESEND_SECONDS or not may_resend(call, operation, gateway.clock()):
        return False
    with contextlib.suppress(TimeoutError):
        async with delivery.client.waiting(deadline):
            await asyncio.sleep(pause)
        return await delivery.registration.is_still_wanted()
    return False


async def answer_once_settled(gateway: Gateway, request: Request, claim: Claim, settled: Operation) -> Answer:
    """The reply was lost or was an error, and a probe, an operator or a late answer has since said what happened."""
    if settled.state is State.NOT_APPLIED:
        return Answer(refusal=Refusal(Cause.NOT_APPLIED, settled))
    stored = None
    with contextlib.suppress(LedgerUnavailable):
        stored = await gateway.ledger.read_inline(lambda tx: queries.by_id(tx, settled.id))
    if stored and stored.result:
        # The answer has come after all.
        receipt = answers.receipt("executed", settled, claim.run, settled.protected_until)
        response = answers.replayed(request.message, stored.result, receipt)
        return Answer(answers.with_contradiction(claim, response, settled), receipt, tells=settled)
    decision = outcome_for(claim.call, replace(settled, has_result=False), gateway.clock(), repeat=False)
    ended = replace(claim, decision=decision, awaited=settled, seen=stored.seen if stored else None)
    return await answers.answer_for(gateway, request, ended)

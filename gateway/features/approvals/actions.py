"""What the gateway does for a held call with no caller: sends it once it is approved, or drops it when that expires."""

from gateway.config.config import Principal
from gateway.core.identity import Intent
from gateway.core.refusals import Refusal
from gateway.features.approvals import store as approval_store
from gateway.features.approvals.settings import AfterApproval
from gateway.features.approvals.store import ApprovalRequest, ApprovalStatus
from gateway.features.probes.rules import backoff
from gateway.ledger import runs
from gateway.ledger.details import OperationDetails
from gateway.pipeline import background_calls
from gateway.pipeline.gateway import Gateway
from gateway.telemetry import logs


async def send_or_expire(gateway: Gateway, stored: OperationDetails) -> None:
    """The reconciler calls this for a held operation that is due. Raises LedgerUnavailable."""
    held, intent, delay = stored.operation, stored.intent_in(gateway.config), None
    request, run = await gateway.ledger.read_inline(
        lambda tx: (approval_store.latest(tx, held), runs.get(tx, held.run))
    )
    agent = gateway.config.agent_named(held.principal)
    if request and agent and intent and _is_to_be_sent(request, stored) and _is_still_granted(agent, intent):
        outcome, delay = await background_calls.send(gateway, agent, run, intent, only=held.id), backoff(held.looks)
        if isinstance(outcome, Refusal):
            logs.warning("approved_not_sent", operation=held.id, tool=held.tool, reason=outcome.cause.reason)
    await gateway.ledger.write(lambda tx: approval_store.reschedule(tx, held, delay), [held.content])


def _is_to_be_sent(request: ApprovalRequest, stored: OperationDetails) -> bool:
    """An approved undo is left to its compensation, which sends undos in order."""
    approved = request.status is ApprovalStatus.APPROVED and stored.read_at < request.expires_at
    return (
        approved and request.terms.then is AfterApproval.SEND and stored.has_arguments and not stored.operation.undoes
    )


def _is_still_granted(agent: Principal, intent: Intent) -> bool:
    return agent.grant.allows(intent.upstream, intent.tool)

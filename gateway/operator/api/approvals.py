"""The routes under /v1/approvals. Whoever is given the evidence is recorded as having seen it."""

from dataclasses import dataclass
from typing import Literal

from gateway.core.operation import Operation
from gateway.db.sql import Transaction
from gateway.features.approvals import store as approval_store
from gateway.features.approvals.store import ApprovalRequest, ApprovalStatus
from gateway.operator import actions, resolutions
from gateway.operator.actions import APPROVAL
from gateway.operator.api import operations
from gateway.operator.api.routing import PAGING, ApiError, ApiRequest, Noted, Route
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import record
from gateway.telemetry import logs
from gateway.telemetry.masking import Mask

_BRIEF = ("operation", "upstream", "tool", "principal", "run", "asked_at", "expires_at")
_MASKED = ("arguments", "state", "planned_change", "reason", "goal")


class DecisionBody(Noted, title="Decision"):
    decision: Literal["approve", "deny"]
    digest: str | None = None


@dataclass(frozen=True, slots=True)
class _Evidence:
    held: Operation
    approval: ApprovalRequest
    view: JsonObject


def latest_request(tx: Transaction, held: Operation) -> ApprovalRequest:
    if (approval := approval_store.latest(tx, held)) is None:
        raise ApiError(404, f"{held.id} never needed an approval")
    return approval


def _evidence(tx: Transaction, api_request: ApiRequest, held: Operation) -> _Evidence:
    approval = latest_request(tx, held)
    facts = approval_store.evidence_of(tx, approval) or {}
    mask = Mask(api_request.gateway.config.sensitive_in(held.upstream, held.tool), facts)
    view = facts | {name: mask(facts.get(name)) for name in _MASKED} | record.approval_json(approval)
    lapsed = approval.status in (ApprovalStatus.WAITING, ApprovalStatus.APPROVED) and tx.now >= approval.expires_at
    return _Evidence(held, approval, view | ({"status": ApprovalStatus.EXPIRED} if lapsed else {}))


async def _record_as_shown(api_request: ApiRequest, shown: list[_Evidence]) -> None:
    def write(tx: Transaction) -> None:
        for evidence in waiting:
            approval_store.show(tx, evidence.held, evidence.approval, api_request.principal.name)

    if waiting := [evidence for evidence in shown if evidence.view["status"] is ApprovalStatus.WAITING]:
        await api_request.gateway.ledger.write(write, [evidence.held.content for evidence in waiting])


async def list_approvals(api_request: ApiRequest) -> JsonObject:
    """The calls that wait for approval, oldest first, with their evidence and its digest, unless `brief=true`."""
    page, brief = api_request.page, api_request.query.get("brief") == "true"
    found = await api_request.gateway.ledger.read(
        lambda tx: [_evidence(tx, api_request, held) for held in approval_store.waiting(tx, page.after, page.limit)]
    )
    if not brief:
        await _record_as_shown(api_request, found[: page.limit - 1])
    return api_request.listed(
        found,
        lambda evidence: {name: evidence.view.get(name) for name in _BRIEF} if brief else evidence.view,
        lambda evidence: evidence.held.id,
    )


async def show_approval(api_request: ApiRequest) -> JsonObject:
    """The evidence for a held call, its digest, and what has been decided."""
    evidence = await api_request.gateway.ledger.read(
        lambda tx: _evidence(tx, api_request, operations.find(tx, api_request, api_request.path("operation")))
    )
    await _record_as_shown(api_request, [evidence])
    return evidence.view


async def decide(api_request: ApiRequest) -> JsonObject:
    """Approves the call whose evidence has this digest, or denies it."""
    body, actor = await api_request.body(DecisionBody), api_request.principal.name
    approve = body.decision == "approve"
    if approve and body.digest is None:
        raise ApiError(400, "digest: an approval needs the digest of the evidence that you looked at")
    held = await api_request.gateway.ledger.read(
        lambda tx: operations.find(tx, api_request, api_request.path("operation"))
    )
    await api_request.gateway.ledger.write(
        lambda tx: resolutions.decide_approval(tx, held, actor, body.digest, body.note, approve=approve), [held.content]
    )
    logs.info("approval_decided", operation=held.id, decision=body.decision, approver=actor)
    return await show_approval(api_request)


ROUTES = [
    Route("GET", "/v1/approvals", list_approvals, query=("brief", *PAGING)),
    Route("GET", APPROVAL, show_approval),
    Route.of(actions.APPROVE, decide, body=DecisionBody),
]

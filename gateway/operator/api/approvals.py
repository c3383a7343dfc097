"""The routes under /v1/approvals. Whoever is given the evidence is on record as having been shown it."""

from typing import Literal

from gateway.core.operation import Operation
from gateway.db.sql import Transaction
from gateway.features.approvals import store as approval_store
from gateway.features.approvals.store import ApprovalRequest, ApprovalStatus
from gateway.operator.api import operations
from gateway.operator.api.routing import PAGING, ApiRequest, Noted, Problem, Route
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import record
from gateway.telemetry import logs
from gateway.telemetry.masking import Mask

_BRIEF = ("operation", "upstream", "tool", "principal", "run", "asked_at", "expires_at")
_MASKED = ("arguments", "state", "planned_change", "reason", "goal")

_Shown = tuple[Operation, ApprovalRequest, JsonObject]


class Decision(Noted):
    decision: Literal["approve", "deny"]
    digest: str | None = None


def evidence(tx: Transaction, asked: ApiRequest, operation: Operation) -> _Shown:
    request = approval_store.latest(tx, operation)
    if request is None:
        raise Problem(404, f"{operation.id} never needed an approval")
    facts = approval_store.evidence_of(tx, request) or {}
    mask = Mask(asked.gateway.config.sensitive_in(operation.upstream, operation.tool), facts)
    view = facts | {name: mask(facts.get(name)) for name in _MASKED} | record.approval(request)
    lapsed = request.status in (ApprovalStatus.WAITING, ApprovalStatus.APPROVED) and tx.now >= request.expires_at
    return operation, request, view | ({"status": ApprovalStatus.EXPIRED} if lapsed else {})


async def _note_shown(asked: ApiRequest, shown: list[_Shown]) -> None:
    def note(tx: Transaction) -> None:
        for operation, request, _ in waiting:
            approval_store.show(tx, operation, request, asked.principal.name)

    if waiting := [it for it in shown if it[2]["status"] is ApprovalStatus.WAITING]:
        await asked.gateway.ledger.write(note, [operation.content for operation, _, _ in waiting])


async def list_approvals(asked: ApiRequest) -> JsonObject:
    """The calls that wait for approval, oldest first, with their evidence and its digest, unless `brief=true`."""
    page = asked.page
    found = await asked.gateway.ledger.read(
        lambda tx: [evidence(tx, asked, held) for held in approval_store.waiting(tx, page.after, page.limit)]
    )
    if asked.query.get("brief") == "true":
        return asked.listed(found, lambda it: {name: it[2].get(name) for name in _BRIEF}, lambda it: it[0].id)
    await _note_shown(asked, found[: page.limit - 1])
    return asked.listed(found, lambda it: it[2], lambda it: it[0].id)


async def show_approval(asked: ApiRequest) -> JsonObject:
    """The evidence for a held call, its digest, and what has been decided."""
    shown = await asked.gateway.ledger.read(
        lambda tx: evidence(tx, asked, operations.find(tx, asked, asked.path("operation")).operation)
    )
    await _note_shown(asked, [shown])
    return shown[2]


async def decide(asked: ApiRequest) -> JsonObject:
    """Approves the call whose evidence has this digest, or denies it."""
    body, actor = await asked.body(Decision), asked.principal.name
    approve = body.decision == "approve"
    if approve and body.digest is None:
        raise Problem(400, "digest: an approval needs the digest of the evidence that you looked at")
    held = (await asked.gateway.ledger.read(lambda tx: operations.find(tx, asked, asked.path("operation")))).operation
    await asked.gateway.ledger.write(
        lambda tx: approval_store.decide(tx, held, actor, body.digest, body.note, approve=approve), [held.content]
    )
    logs.info("approval_decided", operation=held.id, decision=body.decision, approver=actor)
    return await show_approval(asked)


ROUTES = [
    Route("GET", "/v1/approvals", list_approvals, query=("brief", *PAGING)),
    Route("GET", "/v1/approvals/{operation}", show_approval),
    Route("POST", "/v1/approvals/{operation}", decide, body=Decision, for_approvers=True),
]

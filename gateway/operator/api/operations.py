"""The routes of operations and their approvals. Whoever is given evidence is recorded as having seen it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pydantic import Field, StrictBool
from sqlalchemy import ColumnElement

from gateway.core.operation import Operation, State
from gateway.db.sql import Transaction
from gateway.db.tables.operations import operations as operations_table
from gateway.features.approvals import store as approval_store
from gateway.features.approvals.store import ApprovalRequest, ApprovalStatus
from gateway.features.probes import actions as probe_actions
from gateway.ledger import operations, queries, time_ranges
from gateway.ledger.queries import StoredOperation
from gateway.operator import actions, resolutions
from gateway.operator.actions import ALL_ROLES, APPROVAL, OPERATION
from gateway.operator.api import views, waiting
from gateway.operator.api.models.operations import ApprovalEvidence, ApprovalList, OperationInFull, OperationList
from gateway.operator.api.routing import PAGING, TIMES, ApiError, ApiRequest, NoteBody, Route
from gateway.operator.api.runs import find_run
from gateway.operator.evidence import masked_evidence
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs.history import sees_contents
from gateway.runs.search import operations_matching
from gateway.telemetry import logs

_FILTERS = ("state", "upstream", "tool", "key", "step")


class OperationBody(NoteBody, title="Ruling"):
    revision: str | None = Field(None, description="As the operation was shown. If it has changed, the answer is 409.")


class ResolveBody(OperationBody, title="Resolution"):
    outcome: Literal["applied", "not_applied"]


class AcceptBody(OperationBody, title="Acceptance"):
    by_hand: StrictBool = False


async def list_operations(request: ApiRequest) -> JsonObject:
    """Operations, newest first. `q` is a business key, key, step, tool or principal, in any letter case."""
    equal = {name: request.query[name] for name in _FILTERS if name in request.query} | request.whose
    if equal.get("state", State.SENT) not in list(State):
        raise ApiError(400, f"state must be one of {', '.join(State)}")
    page = request.page
    filters = queries.equal_filters(operations_table, equal) + time_ranges.of_operations(request.time_range)

    if "q" in request.query and not sees_contents(request.principal):
        raise ApiError(403, "q searches arguments, so it needs a token")

    def matching_text(tx: Transaction) -> list[ColumnElement[bool]]:
        if "q" not in request.query:
            return []
        found = operations_matching(tx, request.gateway.config, request.query["q"]).values()
        return [queries.among(operations_table, {operation for matches in found for operation in matches.ids})]

    def search(tx: Transaction) -> list[StoredOperation]:
        wanted = filters + matching_text(tx)
        if "run" not in request.query:
            return queries.operations_in(None).page(tx, wanted, page)
        run = find_run(tx, request, request.query["run"])
        return queries.operations_in(run.id).page(tx, wanted, page) if run else []

    def listed(tx: Transaction) -> JsonObject:
        found = search(tx)
        approved = approval_store.approved_among(tx, [stored.operation for stored in found])
        return request.listed(
            found,
            lambda stored: views.operation_in_brief(tx, stored, approved=stored.operation.id in approved),
            lambda stored: stored.operation.id,
        )

    return await request.gateway.ledger.read(listed)


def find(tx: Transaction, request: ApiRequest, operation_id: str) -> Operation:
    operation = operations.get(tx, operation_id)
    if operation is None or request.whose not in ({}, {"principal": operation.principal}):
        raise ApiError(404, f"there is no operation {operation_id}")
    return operation


async def _operation_in_path(request: ApiRequest) -> Operation:
    return await request.gateway.ledger.read(lambda tx: find(tx, request, request.path("id")))


async def show_operation(request: ApiRequest) -> JsonObject:
    """One operation, with its arguments, its result, what probes saw, its approvals and its events."""
    if seconds := waiting.seconds_in(request.query.get("wait", "0")):
        await waiting.while_pending(request, await _operation_in_path(request), seconds)
    config, reader = request.gateway.config, request.principal
    return await request.gateway.ledger.read(
        lambda tx: views.operation_in_full(
            tx, find(tx, request, request.path("id")), config, reader, request.most_events
        )
    )


async def _change_operation(
    request: ApiRequest, body: OperationBody, change: Callable[..., Operation], **more: bool
) -> Operation:
    operation, actor = await _operation_in_path(request), request.principal.name

    def decide(tx: Transaction) -> Operation:
        if body.revision is not None:
            resolutions.require_revision(tx, operation, body.revision)
        return change(tx, operation, actor=actor, note=body.note, **more)

    return await request.gateway.ledger.write(decide, [operation.content])


async def resolve(request: ApiRequest) -> JsonObject:
    """Says whether an unknown, errored, contradicted or abandoned operation took effect."""
    body = await request.body(ResolveBody)
    operation = await _change_operation(request, body, resolutions.resolve, applied=body.outcome == "applied")
    logs.info("resolved", operation=operation.id, outcome=body.outcome, operator=request.principal.name)
    return await show_operation(request)


async def release(request: ApiRequest) -> JsonObject:
    """Lets the same content be sent again, after an operation that succeeded or errored."""
    operation = await _change_operation(request, await request.body(OperationBody), resolutions.release)
    logs.info("released", operation=operation.id, operator=request.principal.name)
    return await show_operation(request)


async def accept(request: ApiRequest) -> JsonObject:
    """Accepts an unconfirmed or contradicted write, or the harm that its compensation leaves."""
    body = await request.body(AcceptBody)
    operation = await _change_operation(request, body, resolutions.accept, by_hand=body.by_hand)
    logs.info("accepted", operation=operation.id, operator=request.principal.name)
    return await show_operation(request)


async def check(request: ApiRequest) -> JsonObject:
    """Asks the operation's probes now."""
    await probe_actions.verify(request.gateway, (await _operation_in_path(request)).id)
    return await show_operation(request)


_BRIEF = ("operation", "upstream", "tool", "principal", "run", "asked_at", "expires_at")


class DecisionBody(NoteBody, title="Decision"):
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
    return _Evidence(held, approval, masked_evidence(tx, api_request.gateway.config, held, approval))


async def _record_as_shown(api_request: ApiRequest, shown: list[_Evidence]) -> None:
    def write(tx: Transaction) -> None:
        for evidence in undecided:
            approval_store.show(tx, evidence.held, evidence.approval, api_request.principal.name)

    if undecided := [evidence for evidence in shown if evidence.view["status"] is ApprovalStatus.WAITING]:
        await api_request.gateway.ledger.write(write, [evidence.held.content for evidence in undecided])


async def list_approvals(api_request: ApiRequest) -> JsonObject:
    """The calls that wait for approval, oldest first, with their evidence and its digest, unless `brief=true`."""
    page, asked, brief = api_request.page, api_request.time_range, api_request.query.get("brief") == "true"
    found = await api_request.gateway.ledger.read(
        lambda tx: [
            _evidence(tx, api_request, held) for held in approval_store.waiting(tx, page.after, page.limit, asked)
        ]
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
        lambda tx: _evidence(tx, api_request, find(tx, api_request, api_request.path("operation")))
    )
    await _record_as_shown(api_request, [evidence])
    return evidence.view


async def decide(api_request: ApiRequest) -> JsonObject:
    """Approves the call whose evidence has this digest, or denies it."""
    body, actor = await api_request.body(DecisionBody), api_request.principal.name
    approve = body.decision == "approve"
    if approve and body.digest is None:
        raise ApiError(400, "digest: an approval needs the digest of the evidence that you looked at")
    held = await api_request.gateway.ledger.read(lambda tx: find(tx, api_request, api_request.path("operation")))
    await api_request.gateway.ledger.write(
        lambda tx: resolutions.decide_approval(tx, held, actor, body.digest, body.note, approve=approve), [held.content]
    )
    logs.info("approval_decided", operation=held.id, decision=body.decision, approver=actor)
    return await show_approval(api_request)


ROUTES = [
    Route(
        "GET",
        "/v1/operations",
        list_operations,
        ALL_ROLES,
        query=(*_FILTERS, "q", "run", "principal", *TIMES, *PAGING),
        gives=OperationList,
    ),
    Route("GET", OPERATION, show_operation, ALL_ROLES, query=("wait",), gives=OperationInFull),
    Route.of(actions.RESOLVE_APPLIED, resolve, body=ResolveBody, gives=OperationInFull),
    Route.of(actions.RELEASE, release, body=OperationBody, gives=OperationInFull),
    Route.of(actions.ACCEPT, accept, body=AcceptBody, gives=OperationInFull),
    Route.of(actions.CHECK, check, gives=OperationInFull),
    Route("GET", "/v1/approvals", list_approvals, query=("brief", *TIMES, *PAGING), gives=ApprovalList),
    Route("GET", APPROVAL, show_approval, gives=ApprovalEvidence),
    Route.of(actions.APPROVE, decide, body=DecisionBody, gives=ApprovalEvidence),
]

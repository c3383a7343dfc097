"""The routes under /v1/operations."""

from collections.abc import Callable
from typing import Literal

from pydantic import Field, StrictBool

from gateway.core.operation import Operation, State
from gateway.db.sql import Transaction
from gateway.features.probes import actions as probe_actions
from gateway.ledger import operations, queries
from gateway.ledger.queries import StoredOperation
from gateway.operator import actions, resolutions
from gateway.operator.actions import ALL_ROLES, OPERATION
from gateway.operator.api import views
from gateway.operator.api.routing import PAGING, ApiError, ApiRequest, Noted, Route
from gateway.operator.api.runs import find_run
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry import logs

_FILTERS = ("state", "upstream", "tool", "key", "step")


class OperationBody(Noted, title="Ruling"):
    revision: str | None = Field(None, description="As the operation was shown. If it has changed, the answer is 409.")


class ResolveBody(OperationBody, title="Resolution"):
    outcome: Literal["applied", "not_applied"]


class AcceptBody(OperationBody, title="Acceptance"):
    by_hand: StrictBool = False


async def list_operations(request: ApiRequest) -> JsonObject:
    """Operations, newest first."""
    equal = {name: request.query[name] for name in _FILTERS if name in request.query} | request.whose
    if equal.get("state", State.SENT) not in list(State):
        raise ApiError(400, f"state must be one of {', '.join(State)}")
    page = request.page

    def search(tx: Transaction) -> list[StoredOperation]:
        if "run" not in request.query:
            return queries.list_operations(tx, equal, None, page)
        run = find_run(tx, request, request.query["run"])
        return queries.list_operations(tx, equal, run.id, page) if run else []

    return request.listed(
        await request.gateway.ledger.read(search), views.operation_in_brief, lambda stored: stored.operation.id
    )


def find(tx: Transaction, request: ApiRequest, operation_id: str) -> Operation:
    operation = operations.get(tx, operation_id)
    if operation is None or request.whose not in ({}, {"principal": operation.principal}):
        raise ApiError(404, f"there is no operation {operation_id}")
    return operation


async def _operation_in_path(request: ApiRequest) -> Operation:
    return await request.gateway.ledger.read(lambda tx: find(tx, request, request.path("id")))


async def show_operation(request: ApiRequest) -> JsonObject:
    """One operation, with its arguments, its result, what probes saw, its approvals and its events."""
    config, reader = request.gateway.config, request.principal
    return await request.gateway.ledger.read(
        lambda tx: views.operation_in_full(
            tx, find(tx, request, request.path("id")), config, reader, request.most_events
        )
    )


async def _decide(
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
    operation = await _decide(request, body, resolutions.resolve, applied=body.outcome == "applied")
    logs.info("resolved", operation=operation.id, outcome=body.outcome, operator=request.principal.name)
    return await show_operation(request)


async def release(request: ApiRequest) -> JsonObject:
    """Lets the same content be sent again, after an operation that succeeded or errored."""
    operation = await _decide(request, await request.body(OperationBody), resolutions.release)
    logs.info("released", operation=operation.id, operator=request.principal.name)
    return await show_operation(request)


async def accept(request: ApiRequest) -> JsonObject:
    """Accepts an unconfirmed or contradicted write, or the harm that its compensation leaves."""
    body = await request.body(AcceptBody)
    operation = await _decide(request, body, resolutions.accept, by_hand=body.by_hand)
    logs.info("accepted", operation=operation.id, operator=request.principal.name)
    return await show_operation(request)


async def check(request: ApiRequest) -> JsonObject:
    """Asks the operation's probes now."""
    await probe_actions.verify(request.gateway, (await _operation_in_path(request)).id)
    return await show_operation(request)


ROUTES = [
    Route("GET", "/v1/operations", list_operations, ALL_ROLES, query=(*_FILTERS, "run", "principal", *PAGING)),
    Route("GET", OPERATION, show_operation, ALL_ROLES),
    Route.of(actions.RESOLVE_APPLIED, resolve, body=ResolveBody),
    Route.of(actions.RELEASE, release, body=OperationBody),
    Route.of(actions.ACCEPT, accept, body=AcceptBody),
    Route.of(actions.CHECK, check),
]

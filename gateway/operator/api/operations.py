"""The routes under /v1/operations."""

from collections.abc import Callable
from typing import Literal

from pydantic import Field, StrictBool

from gateway.core.operation import Operation, State
from gateway.db.sql import Transaction
from gateway.features.probes import actions as probe_actions
from gateway.ledger import queries
from gateway.ledger.queries import StoredOperation
from gateway.operator import resolutions
from gateway.operator.api import views
from gateway.operator.api.routing import PAGING, ApiRequest, Noted, Problem, Route
from gateway.operator.api.runs import find_run
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry import logs

_FILTERS = ("state", "upstream", "tool", "key", "step")


class Ruling(Noted):
    revision: str | None = Field(None, description="As the operation was shown. If it has changed, the answer is 409.")


class Resolution(Ruling):
    outcome: Literal["applied", "not_applied"]


class Acceptance(Ruling):
    by_hand: StrictBool = False


async def list_operations(asked: ApiRequest) -> JsonObject:
    """Operations, newest first."""
    equal = {name: asked.query[name] for name in _FILTERS if name in asked.query} | asked.whose
    if equal.get("state", State.SENT) not in list(State):
        raise Problem(400, f"state must be one of {', '.join(State)}")
    page = asked.page

    def search(tx: Transaction) -> list[StoredOperation]:
        if "run" not in asked.query:
            return queries.list_operations(tx, equal, None, page)
        run = find_run(tx, asked, asked.query["run"])
        return queries.list_operations(tx, equal, run.id, page) if run else []

    return asked.listed(await asked.gateway.ledger.read(search), views.operation, lambda stored: stored.operation.id)


def find(tx: Transaction, asked: ApiRequest, operation_id: str) -> StoredOperation:
    stored = queries.by_id(tx, operation_id)
    if stored is None or asked.whose not in ({}, {"principal": stored.operation.principal}):
        raise Problem(404, f"there is no operation {operation_id}")
    return stored


async def _in_path(asked: ApiRequest) -> Operation:
    return (await asked.gateway.ledger.read(lambda tx: find(tx, asked, asked.path("id")))).operation


async def show_operation(asked: ApiRequest) -> JsonObject:
    """One operation, with its arguments, its result, what probes saw, its approvals and its events."""
    config = asked.gateway.config

    def show(tx: Transaction) -> JsonObject:
        stored = find(tx, asked, asked.path("id"))
        with_state = config.probes_are_open_to(asked.principal, stored.operation.upstream, stored.operation.tool)
        return views.operation_in_full(tx, stored, config, with_state=with_state, most_events=asked.most_events)

    return await asked.gateway.ledger.read(show)


async def _decide(asked: ApiRequest, body: Ruling, change: Callable[..., Operation], **more: bool) -> Operation:
    operation, actor = await _in_path(asked), asked.principal.name

    def decide(tx: Transaction) -> Operation:
        if body.revision is not None:
            resolutions.require_revision(tx, operation, body.revision)
        return change(tx, operation, actor=actor, note=body.note, **more)

    return await asked.gateway.ledger.write(decide, [operation.content])


async def resolve(asked: ApiRequest) -> JsonObject:
    """Says whether an unknown, errored, contradicted or abandoned operation took effect."""
    body = await asked.body(Resolution)
    operation = await _decide(asked, body, resolutions.resolve, applied=body.outcome == "applied")
    logs.info("resolved", operation=operation.id, outcome=body.outcome, operator=asked.principal.name)
    return await show_operation(asked)


async def release(asked: ApiRequest) -> JsonObject:
    """Lets the same content be sent again, after an operation that succeeded or errored."""
    operation = await _decide(asked, await asked.body(Ruling), resolutions.release)
    logs.info("released", operation=operation.id, operator=asked.principal.name)
    return await show_operation(asked)


async def accept(asked: ApiRequest) -> JsonObject:
    """Accepts an unconfirmed or contradicted write, or the harm that its compensation leaves."""
    body = await asked.body(Acceptance)
    operation = await _decide(asked, body, resolutions.accept, by_hand=body.by_hand)
    logs.info("accepted", operation=operation.id, operator=asked.principal.name)
    return await show_operation(asked)


async def check(asked: ApiRequest) -> JsonObject:
    """Asks the operation's probes now."""
    await probe_actions.verify(asked.gateway, (await _in_path(asked)).id)
    return await show_operation(asked)


ROUTES = [
    Route("GET", "/v1/operations", list_operations, for_agents=True, query=(*_FILTERS, "run", "principal", *PAGING)),
    Route("GET", "/v1/operations/{id}", show_operation, for_agents=True),
    Route("POST", "/v1/operations/{id}/resolve", resolve, body=Resolution),
    Route("POST", "/v1/operations/{id}/release", release, body=Ruling),
    Route("POST", "/v1/operations/{id}/accept", accept, body=Acceptance),
    Route("POST", "/v1/operations/{id}/check", check),
]

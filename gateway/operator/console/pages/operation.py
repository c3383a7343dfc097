"""An operation's page."""

from gateway.core.operation import PROBED, Verification
from gateway.db.sql import Transaction
from gateway.features.undo import store as undo_store
from gateway.ledger import details, timelines
from gateway.operator import actions, resolutions
from gateway.operator.api import operations
from gateway.operator.api.routing import require_name
from gateway.operator.console.page import ConsolePage, PageRequest, Redirect, Render, refusing_stale_forms
from gateway.operator.console.pages.approval import side_by_side
from gateway.protocol import messages

_NOTICES = {
    actions.RESOLVE_APPLIED: "resolved",
    actions.RESOLVE_NOT_APPLIED: "resolved",
    actions.RELEASE: "released",
    actions.ACCEPT: "accepted",
    actions.ACCEPT_BY_HAND: "accepted",
}
_DECISIONS = {action.name: action for action in _NOTICES}


async def show(request: PageRequest) -> Render:
    view = await operations.show_operation(request.for_api(**request.http.path_params))

    def query(tx: Transaction) -> dict[str, object]:
        stored = details.details_of(tx, view["id"])
        operation, rule = stored.operation, stored.rule_in(request.gateway.config)
        has_probe = bool(rule.verify or rule.expect)
        facts = resolutions.facts_of(
            tx, operation, can_be_probed=has_probe and operation.state in PROBED and not operation.pruned
        )
        contradicted = operation.checked is Verification.CONTRADICTED
        undo_action = undo_store.stored_action(tx, operation) if facts.open_order else None
        return {
            "operation": operation,
            "origin": rule.origin,
            "contradiction": timelines.contradiction_of(tx, operation.id) if contradicted else None,
            "order": facts.open_order,
            "task": undo_action and undo_action.task,
            "undo": facts.undo,
            "offers": request.offered(facts, actions.CHECK, *_NOTICES),
        }

    events, half = view["events"], len(view["events"]) // 2
    facts = {
        "view": view,
        "events": [*events[:half], None, *events[half:]] if view["events_left_out"] else events,
        "answer": messages.text_of({"result": view["result"]}) if isinstance(view["result"], dict) else None,
        "fields": list(side_by_side(view["before"], view["planned_change"])),
    }
    return Render("operation", facts | await request.gateway.ledger.read(query))


async def check(request: PageRequest) -> Redirect:
    await request.take(actions.CHECK, **request.http.path_params)
    return Redirect("checked")


async def decide(request: PageRequest) -> Redirect:
    action, body = (
        _DECISIONS[request.form["action"]],
        request.note_body | {"revision": request.form.get("revision", "")},
    )
    await request.take(action, body, **request.http.path_params)
    return Redirect(_NOTICES[action])


def _compensation_status(tx: Transaction, request: PageRequest) -> object:
    """Accepting or releasing also closes the compensation, whose status the operation's revision does not cover."""
    order = undo_store.get(tx, require_name(request.http.path_params["id"], "the id"))
    return order and order.status


_FORMS = {"check": check, **dict.fromkeys(_DECISIONS, decide)}
PAGES = [refusing_stale_forms(ConsolePage("/operations/{id}", show, _FORMS), _compensation_status, *_DECISIONS)]

"""An operation's page."""

from gateway.config.config import Config
from gateway.core.operation import PROBED, State
from gateway.db.sql import Transaction
from gateway.features.probes import finding_store
from gateway.features.undo import store as undo_store
from gateway.ledger import details, duplicates, operations
from gateway.ledger.details import OperationDetails
from gateway.ledger.operations import Payload
from gateway.operator import actions, resolutions
from gateway.operator.api import operations as api
from gateway.operator.api.routing import require_name
from gateway.operator.console import explanations, notices
from gateway.operator.console.page import ConsolePage, PageRequest, Redirect, Render, refusing_stale_forms
from gateway.operator.console.pages.approval import side_by_side
from gateway.protocol import messages
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import status
from gateway.telemetry.masking import Mask

_DECISIONS = {action.name: action for action in actions.DECISIONS}
_FREED = (State.NOT_APPLIED, State.RELEASED)


async def show(request: PageRequest) -> Render:
    view, config = await api.show_operation(request.for_api(**request.http.path_params)), request.gateway.config

    def query(tx: Transaction) -> dict[str, object]:
        stored = details.details_of(tx, view["id"])
        operation, finding = stored.operation, finding_store.of_operation(tx, stored.operation)
        facts = resolutions.facts_of(tx, operation, can_be_probed=_can_be_probed(tx, stored, config))
        check = explanations.check_of(operation.checked, operation.accepted_by, operation.state)
        undo_action = undo_store.stored_action(tx, operation) if facts.open_order else None
        offers, notice = request.offered(facts, actions.CHECK, *actions.DECISIONS), None
        if request.done == actions.CHECK.name:
            notice = notices.after_check(operation, finding)
        elif request.done:
            notice = notices.after_decision(facts, status.obstacles_to(tx, operation, config))
        return {
            "notice": notice,
            "operation": operation,
            "origin": stored.rule_in(config).origin,
            "check": check,
            "finding": finding,
            "contradiction": explanations.contradiction(tx, operation) if check == "contradicted" else None,
            "order": facts.open_order,
            "task": undo_action and undo_action.task,
            "undo": facts.undo,
            "later": duplicates.later_tries(tx, operation) if operation.state in _FREED else [],
            "offers": offers,
            "to_confirm": [name for name, action in _DECISIONS.items() if action.frees_a_write(facts)],
        } | _servers_answer(tx, stored, view, config)

    events, half = view["events"], len(view["events"]) // 2
    facts = {
        "view": view,
        "events": [*events[:half], None, *events[half:]] if view["events_left_out"] else events,
        "fields": list(side_by_side(view["before"], view["planned_change"])),
    }
    return Render("operation", facts | await request.gateway.ledger.read(query))


def _can_be_probed(tx: Transaction, stored: OperationDetails, config: Config) -> bool:
    """An undo with no probe of its own has that of the write."""
    operation, rule = stored.operation, stored.rule_in(config)
    undone = details.details_of(tx, operation.undoes).rule_in(config).verify if operation.undoes else None
    has_probe = rule.verify or rule.expect or (undone and undone.applied and undone.absent)
    return bool(has_probe) and operation.state in PROBED and not (operation.pruned or operation.erased)


def _servers_answer(tx: Transaction, stored: OperationDetails, view: JsonObject, config: Config) -> JsonObject:
    """Retries get no answer that a probe or a person has overruled, but whoever judges the write must see it."""
    operation, answer = stored.operation, {name: view[name] for name in ("result", "error")}
    is_overruled = answer == dict.fromkeys(answer)
    if is_overruled and (response := operations.get_payload(tx, operation, Payload.RESULT)):
        undone = details.details_of(tx, operation.undoes).variables if operation.undoes else None
        sensitive = config.sensitive_in(operation.upstream, operation.tool)
        mask = Mask(sensitive, stored.intent.arguments, response, stored.before, stored.seen, undone)
        answer = {name: mask(response.get(name)) for name in answer}
    text = messages.text_of({"result": answer["result"]}) if isinstance(answer["result"], dict) else None
    return {"answer": answer, "answer_text": text, "is_overruled": is_overruled}


async def check(request: PageRequest) -> Redirect:
    await request.take(actions.CHECK, **request.http.path_params)
    return Redirect(keeps_note=True)


async def decide(request: PageRequest) -> Redirect:
    action, names = _DECISIONS[request.form["action"]], request.http.path_params
    facts = await request.gateway.ledger.read(
        lambda tx: resolutions.facts_of(tx, api.find(tx, request.for_api(), require_name(names["id"], "the id")))
    )
    request.require_meant(action, facts)
    await request.take(action, request.note_body | {"revision": request.form.get("revision", "")}, **names)
    return Redirect()


def _compensation_status(tx: Transaction, request: PageRequest) -> object:
    """Accepting or releasing also closes the compensation, whose status the operation's revision does not cover."""
    order = undo_store.get(tx, require_name(request.http.path_params["id"], "the id"))
    return order and order.status


_FORMS = {"check": check, **dict.fromkeys(_DECISIONS, decide)}
PAGES = [refusing_stale_forms(ConsolePage("/operations/{id}", show, _FORMS), _compensation_status, *_DECISIONS)]

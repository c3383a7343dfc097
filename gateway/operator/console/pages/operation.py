"""An operation's page."""

from gateway.core.operation import MOVES, PROBED, Operation, State, Verification
from gateway.db.sql import Transaction
from gateway.features.undo import store as undo_store
from gateway.ledger import details, timelines
from gateway.operator.api import operations
from gateway.operator.api.routing import named
from gateway.operator.console.freshness import tied
from gateway.operator.console.pages.approval import side_by_side
from gateway.operator.console.viewers import Done, Page, Shown, Viewer
from gateway.protocol import answers
from gateway.protocol.jsonvalue import Json, JsonObject


async def show(viewer: Viewer) -> Shown:
    it, config = await viewer.call(operations.show_operation, **viewer.request.path_params), viewer.gateway.config

    def ask(tx: Transaction) -> dict[str, object]:
        stored, order = details.details_of(tx, it["id"]), undo_store.get(tx, it["id"])
        operation, rule = stored.operation, stored.rule_in(config)
        probed = operation.state in PROBED and not operation.pruned and bool(rule.verify or rule.expect)
        return {
            "operation": operation,
            "origin": rule.origin,
            "contradiction": timelines.contradiction_of(tx, it["id"])
            if it["check"] is Verification.CONTRADICTED
            else None,
            "order": order,
            "task": remedy.task if order and (remedy := undo_store.remedy_for(tx, operation)) else None,
            "act": undo_store.act_for(tx, operation.id),
            "offers": _offers(operation, order, probed=probed) if viewer.may(operations.resolve) else [],
        }

    events, half = it["events"], len(it["events"]) // 2
    facts = {
        "it": it,
        "events": [*events[:half], None, *events[half:]] if it["events_left_out"] else events,
        "answer": answers.text_of({"result": it["result"]}) if isinstance(it["result"], dict) else None,
        "fields": list(side_by_side(it["before"], it["planned_change"])),
    }
    return Shown("operation", facts | await viewer.gateway.ledger.read(ask))


def _offers(it: Operation, order: undo_store.Order | None, *, probed: bool) -> list[str]:
    """Which forms are worth showing. Whether one goes through is for the ledger to say."""
    undoing = order is not None and order.status is not undo_store.UndoStatus.DONE
    doubted = it.checked is Verification.CONTRADICTED and not it.accepted_by and it.state is State.SUCCEEDED
    in_doubt = it.state in (State.UNKNOWN, State.ERRORED, State.AWAITING_INPUT)
    unvouched = it.checked is not Verification.CONFIRMED and not it.accepted_by
    offered = {
        "check": probed,
        "applied": in_doubt,
        "accept": undoing or (unvouched and it.state in (State.SUCCEEDED, State.NOT_APPLIED, State.DENIED)),
        "not_applied": in_doubt or doubted,
        "release": State.RELEASED in MOVES[it.state],
    }
    return [name for name, worth in offered.items() if worth]


async def check(viewer: Viewer) -> Done:
    await viewer.call(operations.check, **viewer.request.path_params)
    return Done("checked")


def _ruling(viewer: Viewer, **more: Json) -> JsonObject:
    return viewer.noted | {"revision": viewer.form.get("revision", "")} | more


async def resolve(viewer: Viewer) -> Done:
    await viewer.call(operations.resolve, _ruling(viewer, outcome=viewer.form["action"]), **viewer.request.path_params)
    return Done("resolved")


async def release(viewer: Viewer) -> Done:
    await viewer.call(operations.release, _ruling(viewer), **viewer.request.path_params)
    return Done("released")


async def accept(viewer: Viewer) -> Done:
    body = _ruling(viewer, by_hand=viewer.form["action"] == "by_hand")
    await viewer.call(operations.accept, body, **viewer.request.path_params)
    return Done("accepted")


def _compensation(tx: Transaction, viewer: Viewer) -> object:
    """Accepting and releasing close it too, and the operation's revision does not cover it."""
    order = undo_store.get(tx, named(viewer.request.path_params["id"], "the id"))
    return order and order.status


_DECISIONS = {"applied": resolve, "not_applied": resolve, "release": release, "accept": accept, "by_hand": accept}
PAGES = [tied(Page("/operations/{id}", show, {"check": check, **_DECISIONS}), _compensation, *_DECISIONS)]

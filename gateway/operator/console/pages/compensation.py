"""The preview of a run's compensation, and the form that orders it."""

import hashlib
from collections.abc import Mapping

from starlette.responses import RedirectResponse, Response

from gateway.config.config import Config
from gateway.db.sql import Transaction
from gateway.ledger import operations
from gateway.operator import actions
from gateway.operator.api import runs
from gateway.operator.console import explanations
from gateway.operator.console.page import PageRequest, Redirect, Render
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject

MOST_PREVIEWED = 200


def _scope(fields: Mapping[str, str]) -> JsonObject:
    return {"back_to": fields.get("back_to"), "include_shared": "include_shared" in fields}


async def preview(request: PageRequest, names: dict[str, str]) -> Render:
    """It has an address of its own, so that the browser can go back to it."""
    scope, config = _scope(request.form or request.query), request.gateway.config
    items = (await request.take(actions.COMPENSATE, scope | {"dry_run": True}, **names))["items"]

    def rows(tx: Transaction) -> list[JsonObject]:
        return [
            item
            | {"summary": explanations.arguments_in_brief(tx, operations.require(tx, item["operation"]), config)}
            | {"approval": _approval_of(item["undo"], config)}
            for item in items[:MOST_PREVIEWED]
        ]

    facts = {
        "run": await runs.run_in_path(request.for_api(**names)),
        "items": await request.gateway.ledger.read(rows),
        "more": len(items[MOST_PREVIEWED:]),
        "digest": _digest(items),
        "changed": "previewed" in request.form,
    }
    return Render("compensation", scope | facts)


def _approval_of(undo: JsonObject | None, config: Config) -> str | None:
    """Whether the undo's own rule holds it for a person. A condition is evaluated only when the undo is sent."""
    upstream = config.upstreams.get(undo["upstream"]) if undo and undo["tool"] else None
    asked = [rule.approval for rule in upstream.policy.rule_for(undo["tool"]).variants] if upstream and undo else []
    if not any(asked):
        return None
    return "needs" if all(approval and approval.when is None for approval in asked) else "may need"


async def order(request: PageRequest, names: dict[str, str]) -> Redirect | Render | Response:
    """Compensates only if the preview in the form is still true. Otherwise shows a new preview."""
    scope = _scope(request.form)
    if "previewed" not in request.form:
        request.require_role(actions.COMPENSATE)
        run = await runs.run_in_path(request.for_api(**names))
        return RedirectResponse(request.links.run(run.name, run.principal, preview="compensation", **scope), 303)
    items = (await request.take(actions.COMPENSATE, scope | {"dry_run": True}, **names))["items"]
    if request.form["previewed"] != _digest(items):
        return await preview(request, names)
    shown = {"only": [item["operation"] for item in items if item["undo"]]}
    await request.take(actions.COMPENSATE, scope | shown | request.note_body, **names)
    return Redirect()


def _digest(items: list[JsonObject]) -> str:
    return hashlib.sha256(jsonvalue.encode([(item["operation"], item["undo"]) for item in items])).hexdigest()

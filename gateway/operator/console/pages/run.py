"""A run's page."""

import hashlib
from dataclasses import dataclass

from starlette.responses import RedirectResponse, Response

from gateway.db.sql import Transaction
from gateway.features.budgets import store as budget_store
from gateway.features.costs import store as cost_store
from gateway.ledger import call_log, queries, stops
from gateway.ledger.call_log import CallRecord
from gateway.ledger.runs import Run
from gateway.operator import search
from gateway.operator.api import accounts, runs, views
from gateway.operator.api.routing import named
from gateway.operator.console import rendering
from gateway.operator.console.freshness import tied
from gateway.operator.console.viewers import Done, Page, Shown, Viewer
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject

CALLS_PER_PAGE = 100
MOST_EVENTS = 30
MOST_PREVIEWED = 200

_LIMITS = ("turns", "calls", "writes", "tokens", "cost", "duration")


@dataclass(frozen=True, slots=True)
class _Call:
    number: int
    entry: CallRecord

    @property
    def look(self) -> str:
        """What the timeline makes of it."""
        entry = self.entry
        if entry.decision == "refused":
            return {"approval_required": "held", "outcome_unknown": "unknown"}.get(entry.reason or "", "refused")
        if entry.decision == "replayed":
            return "replayed"
        return "errored" if entry.failed else "read" if entry.effect == "read" else entry.decision


def _which(viewer: Viewer) -> dict[str, str]:
    return {"run": viewer.request.path_params["run"] or viewer.query.get("name", "")} | viewer.given("principal")


async def show(viewer: Viewer) -> Shown | Response:
    config, before, which = viewer.gateway.config, viewer.number("before"), _which(viewer)
    if not which["run"]:
        return RedirectResponse(viewer.links.to("runs", **viewer.given("principal")), 303)

    if "principal" not in which:
        namesakes = await viewer.gateway.ledger.read(
            lambda tx: queries.list_runs(tx, {"name": which["run"]}, queries.Page(2))
        )
        if len(namesakes) > 1:
            return RedirectResponse(viewer.links.to("runs", run=which["run"]), 303)

    def ask(tx: Transaction, run: Run) -> dict[str, object]:
        found = call_log.latest(tx, run, before, CALLS_PER_PAGE + 1)
        calls = [_Call(*it) for it in reversed(found[:CALLS_PER_PAGE])]
        return {
            "it": views.run_in_full(tx, run, config, MOST_EVENTS),
            "gauges": budget_store.gauges(tx, run, config.allowance_of(run.principal)),
            "models": cost_store.of_run(tx, run.id),
            "calls": calls,
            "earlier": calls[0].number if len(found) > CALLS_PER_PAGE else None,
            "long": search.has_long_account(tx, run),
        }

    facts = await runs.about_run(viewer.asked(None, **which), ask)
    sheet = None if facts["long"] else await viewer.call(accounts.show_settlement, **which)
    return Shown("run", facts | {"sheet": sheet, "limits": _LIMITS, "may_act": viewer.may(runs.stop_run)})


async def stop(viewer: Viewer) -> Done:
    await viewer.call(runs.stop_run, viewer.noted, **_which(viewer))
    return Done("stopped")


async def resume(viewer: Viewer) -> Done:
    limits = {name: text for name in _LIMITS if (text := viewer.form.get(name, "").strip())}
    await viewer.call(runs.resume_run, viewer.noted | {"budget": limits or None}, **_which(viewer))
    return Done("resumed")


async def settle(viewer: Viewer) -> Done:
    await viewer.call(accounts.settle, **_which(viewer))
    return Done("settled")


async def compensate(viewer: Viewer) -> Done | Shown:
    """It goes ahead only if the form's preview still holds. Otherwise the operator gets the present one."""
    form, which = viewer.form, _which(viewer)
    scope = {"back_to": form.get("back_to"), "include_shared": "include_shared" in form}
    preview = await viewer.call(accounts.compensate, scope | {"dry_run": True}, **which)
    digest = _digest(preview)
    if form.get("previewed") == digest:
        shown = {"only": [it["operation"] for it in preview["items"] if it["undo"]]}
        report = await viewer.call(accounts.compensate, scope | shown | viewer.noted, **which)
        return Done("compensated" if report["done"] else "compensating")
    run = await runs.about_run(viewer.asked(None, **which), lambda _, run: run)
    facts = {"run": run, "items": preview["items"], "most": MOST_PREVIEWED, "digest": digest}
    return Shown("compensation", scope | facts | {"changed": "previewed" in form})


def _digest(preview: JsonObject) -> str:
    acts = [(it["operation"], it["undo"]) for it in preview["items"]]
    return hashlib.sha256(jsonvalue.encode(acts)).hexdigest()


async def certify(viewer: Viewer) -> Response:
    which = _which(viewer)
    return rendering.download(await viewer.call(accounts.certify, **which), which["run"], "certificate")


async def download_sheet(viewer: Viewer) -> Response:
    which = _which(viewer)
    return rendering.download(await viewer.call(accounts.show_settlement, **which), which["run"], "settlement")


def _stops(tx: Transaction, viewer: Viewer) -> object:
    """Resuming lifts all of a run's own, and so does setting its limits."""
    which = _which(viewer)
    equal = {"name": which["run"] and named(which["run"], "the run")} | viewer.given("principal")
    found = queries.list_runs(tx, equal, queries.Page(1))
    return sorted((it.cause, it.at) for run in found for it in stops.of_run(tx, run) if it.scope == run.id)


_ACTIONS = {"stop": stop, "resume": resume, "settle": settle, "compensate": compensate}
PAGES = [
    tied(Page("/runs/{run:path}", show, {**_ACTIONS, "certify": certify, "sheet": download_sheet}), _stops, "resume")
]

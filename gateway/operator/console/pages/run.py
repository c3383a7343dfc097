"""A run's page."""

import hashlib
from dataclasses import dataclass

from starlette.responses import RedirectResponse, Response

from gateway.db.sql import Transaction
from gateway.features.budgets import store as budget_store
from gateway.features.costs import store as cost_store
from gateway.ledger import call_log, queries
from gateway.ledger import runs as ledger_runs
from gateway.ledger.runs import CallRecord, Run
from gateway.operator import actions, resolutions
from gateway.operator.api import runs, views
from gateway.operator.api.routing import require_name
from gateway.operator.console.page import ConsolePage, PageRequest, Redirect, Render, download, refusing_stale_forms
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject

CALLS_PER_PAGE = 100
MOST_EVENTS = 30
MOST_PREVIEWED = 200

_CONTROLS = (actions.RESUME_RUN, actions.STOP_RUN, actions.COMPENSATE, actions.SETTLE_RUN, actions.CERTIFY)
_LIMITS = ("turns", "calls", "writes", "tokens", "cost", "duration")


@dataclass(frozen=True, slots=True)
class _TimelineCall:
    number: int
    entry: CallRecord

    @property
    def kind(self) -> str:
        """The name under which the timeline shows the call."""
        entry = self.entry
        if entry.decision == "refused":
            return {"approval_required": "held", "outcome_unknown": "unknown"}.get(entry.reason or "", "refused")
        if entry.decision == "replayed":
            return "replayed"
        return "errored" if entry.failed else "read" if entry.effect == "read" else entry.decision


def _run_names(request: PageRequest) -> dict[str, str]:
    return {"run": request.http.path_params["run"] or request.query.get("name", "")} | request.given("principal")


async def show(request: PageRequest) -> Render | Response:
    config, before, names = request.gateway.config, request.number("before"), _run_names(request)
    if not names["run"]:
        return RedirectResponse(request.links.to("runs", **request.given("principal")), 303)

    if "principal" not in names:
        namesakes = await request.gateway.ledger.read(
            lambda tx: queries.list_runs(tx, {"name": names["run"]}, queries.Page(2))
        )
        if len(namesakes) > 1:
            return RedirectResponse(request.links.to("runs", run=names["run"]), 303)

    def query(tx: Transaction, run: Run) -> dict[str, object]:
        found = call_log.latest(tx, run, before, CALLS_PER_PAGE + 1)
        calls = [_TimelineCall(*numbered) for numbered in reversed(found[:CALLS_PER_PAGE])]
        return {
            "view": views.run_in_full(tx, run, config, request.principal, MOST_EVENTS),
            "gauges": budget_store.gauges(tx, run, config.allowance_of(run.principal)),
            "models": cost_store.of_run(tx, run.id),
            "calls": calls,
            "earlier": calls[0].number if len(found) > CALLS_PER_PAGE else None,
            "offers": request.offered(resolutions.facts_of_run(tx, run), *_CONTROLS),
            "long": queries.has_long_history(tx, run),
        }

    facts = await runs.read_run(request.for_api(**names), query)
    sheet = None if facts["long"] else await runs.show_settlement(request.for_api(**names))
    return Render("run", facts | {"sheet": sheet, "limits": _LIMITS})


async def stop(request: PageRequest) -> Redirect:
    await request.take(actions.STOP_RUN, request.note_body, **_run_names(request))
    return Redirect("stopped")


async def resume(request: PageRequest) -> Redirect:
    limits = {name: text for name in _LIMITS if (text := request.form.get(name, "").strip())}
    await request.take(actions.RESUME_RUN, request.note_body | {"budget": limits or None}, **_run_names(request))
    return Redirect("resumed")


async def settle(request: PageRequest) -> Redirect:
    await request.take(actions.SETTLE_RUN, **_run_names(request))
    return Redirect("settled")


async def compensate(request: PageRequest) -> Redirect | Render:
    """Compensates only if the preview in the form is still true. Otherwise shows a new preview."""
    form, names = request.form, _run_names(request)
    scope = {"back_to": form.get("back_to"), "include_shared": "include_shared" in form}
    preview = await request.take(actions.COMPENSATE, scope | {"dry_run": True}, **names)
    digest = _digest(preview)
    if form.get("previewed") == digest:
        shown = {"only": [item["operation"] for item in preview["items"] if item["undo"]]}
        report = await request.take(actions.COMPENSATE, scope | shown | request.note_body, **names)
        return Redirect("compensated" if report["done"] else "compensating")
    run = await runs.run_in_path(request.for_api(**names))
    facts = {"run": run, "items": preview["items"], "most": MOST_PREVIEWED, "digest": digest}
    return Render("compensation", scope | facts | {"changed": "previewed" in form})


def _digest(preview: JsonObject) -> str:
    acts = [(item["operation"], item["undo"]) for item in preview["items"]]
    return hashlib.sha256(jsonvalue.encode(acts)).hexdigest()


async def certify(request: PageRequest) -> Response:
    names = _run_names(request)
    return download(await request.take(actions.CERTIFY, **names), names["run"], "certificate")


async def download_sheet(request: PageRequest) -> Response:
    names = _run_names(request)
    return download(await runs.show_settlement(request.for_api(**names)), names["run"], "settlement")


def _stops(tx: Transaction, request: PageRequest) -> object:
    """The run's own stops. Resuming lifts them all, and so does setting the run's limits."""
    names = _run_names(request)
    equal = {"name": names["run"] and require_name(names["run"], "the run")} | request.given("principal")
    found = queries.list_runs(tx, equal, queries.Page(1))
    return sorted(
        (stop.cause, stop.at) for run in found for stop in ledger_runs.stops_of(tx, run) if stop.scope == run.id
    )


_ACTIONS = {"stop": stop, "resume": resume, "settle": settle, "compensate": compensate}
PAGES = [
    refusing_stale_forms(
        ConsolePage("/runs/{run:path}", show, {**_ACTIONS, "certify": certify, "sheet": download_sheet}),
        _stops,
        "resume",
    )
]

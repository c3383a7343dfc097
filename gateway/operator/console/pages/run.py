"""A run's page."""

import heapq
from dataclasses import dataclass

from starlette.responses import RedirectResponse, Response

from gateway.core.operation import Operation
from gateway.db.sql import Transaction
from gateway.features.budgets import store as budget_store
from gateway.features.costs import store as cost_store
from gateway.features.loops.rules import CallSummary
from gateway.ledger import call_log, operations, queries
from gateway.ledger import runs as ledger_runs
from gateway.ledger.runs import CallRecord, Run, Stop
from gateway.operator import actions, resolutions
from gateway.operator.api import runs, views
from gateway.operator.api.routing import ApiError, require_name
from gateway.operator.console import explanations, notices
from gateway.operator.console.page import ConsolePage, PageRequest, Redirect, Render, download, refusing_stale_forms
from gateway.operator.console.pages import compensation
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import status

CALLS_PER_PAGE = 100
MOST_EVENTS = 30

_NEVER = 2**62
_CONTROLS = (
    actions.RESUME_RUN,
    actions.SET_LIMITS,
    actions.STOP_RUN,
    actions.COMPENSATE,
    actions.SETTLE_RUN,
    actions.CERTIFY,
)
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

    if "preview" in request.query:
        return await compensation.preview(request, names)

    def query(tx: Transaction, run: Run) -> dict[str, object]:
        found = call_log.latest(tx, run, before, CALLS_PER_PAGE + 1)
        calls = [_TimelineCall(*numbered) for numbered in reversed(found[:CALLS_PER_PAGE])]
        earlier = calls[0].number if len(found) > CALLS_PER_PAGE else None
        later = call_log.entries(tx, run, before - 1, 1) if before else []
        since, until = calls[0].entry.seen.at if earlier else 0, later[0][1].seen.at if later else _NEVER
        view, is_long = (
            views.run_in_full(tx, run, config, request.principal, MOST_EVENTS),
            queries.has_long_history(tx, run),
        )
        writes = [] if is_long else [write for write, _ in operations.of_run(tx, run.id)]
        return {
            "notice": _notice(tx, run, request, view),
            "view": view,
            "obstacles": [(it, _contradicted(tx, it.stop)) for it in status.obstacles(tx, run, config)],
            "gauges": budget_store.gauges(tx, run, config.allowance_of(run.principal)),
            "models": cost_store.of_run(tx, run.id),
            "calls": _with_undos(tx, run, calls, since, until),
            "earlier": earlier,
            "summaries": {write.id: explanations.arguments_in_brief(tx, write, config) for write in writes},
            "offers": request.offered(resolutions.facts_of_run(tx, run), *_CONTROLS),
            "long": is_long,
        }

    facts = await runs.read_run(request.for_api(**names), query)
    sheet = None if facts["long"] else await runs.show_settlement(request.for_api(**names))
    if request.done == actions.SETTLE_RUN.name:
        facts["notice"] = notices.after_settling(sheet)
    return Render("run", facts | {"sheet": sheet, "limits": _LIMITS})


def _notice(tx: Transaction, run: Run, request: PageRequest, view: JsonObject) -> notices.PageNotice | None:
    if request.done == actions.STOP_RUN.name:
        return notices.after_stop(resolutions.facts_of_run(tx, run))
    if request.done in (actions.RESUME_RUN.name, actions.SET_LIMITS.name):
        obstacles = status.obstacles(tx, run, request.gateway.config)
        return notices.after_resume(view, obstacles, with_limits=request.done == actions.SET_LIMITS.name)
    return notices.after_compensation(tx, run) if request.done == actions.COMPENSATE.name else None


def _with_undos(tx: Transaction, run: Run, calls: list[_TimelineCall], since: int, until: int) -> list[_TimelineCall]:
    """No client calls an undo, so the log of calls has none."""
    undos = [
        CallRecord(
            CallSummary(undo.created_at, undo.upstream, undo.tool, b"", None, None),
            "undo",
            undo.state,
            operation=undo.id,
        )
        for undo in reversed(queries.undos_in(tx, run))
        if since <= undo.created_at < until
    ]
    rows = [_TimelineCall(0, undo) for undo in undos[-CALLS_PER_PAGE:]]
    return list(heapq.merge(calls, rows, key=lambda call: call.entry.seen.at))


def _contradicted(tx: Transaction, stop: Stop | None) -> tuple[Operation, str] | None:
    """The write that a stop is for, with its latest finding. The stop's own note has the first."""
    if stop is None or not stop.cause.startswith(ledger_runs.CONTRADICTION):
        return None
    operation = operations.require(tx, stop.cause.removeprefix(ledger_runs.CONTRADICTION))
    return operation, explanations.contradiction(tx, operation)


async def stop(request: PageRequest) -> Redirect:
    await request.take(actions.STOP_RUN, request.note_body, **_run_names(request))
    return Redirect()


async def resume(request: PageRequest) -> Redirect:
    typed = {name: text for name in _LIMITS if (text := request.form.get(name, "").strip())}
    removed = [name for name, text in typed.items() if text.lower() == "none"]
    limits = {name: text for name, text in typed.items() if name not in removed}
    action = actions.SET_LIMITS if request.form["action"] == actions.SET_LIMITS.name else actions.RESUME_RUN
    if action is actions.SET_LIMITS and not typed and request.principal.role in action.roles:
        raise ApiError(400, "type at least one limit, or none to remove one")
    body = request.note_body | {"budget": limits or None, "remove_limits": removed}
    await request.take(action, body, **_run_names(request))
    return Redirect()


async def settle(request: PageRequest) -> Redirect:
    await request.take(actions.SETTLE_RUN, **_run_names(request))
    return Redirect()


async def compensate(request: PageRequest) -> Redirect | Render | Response:
    return await compensation.order(request, _run_names(request))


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


_ACTIONS = {"stop": stop, "resume": resume, "limits": resume, "settle": settle, "compensate": compensate}
PAGES = [
    refusing_stale_forms(
        ConsolePage("/runs/{run:path}", show, {**_ACTIONS, "certify": certify, "sheet": download_sheet}),
        _stops,
        "resume",
        "limits",
    )
]

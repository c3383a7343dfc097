"""The lists of operations and of runs."""

from collections.abc import Sequence

from gateway.config.config import Config
from gateway.core.operation import State
from gateway.db.sql import Transaction
from gateway.db.tables.operations import operations as operations_table
from gateway.ledger import queries, runs, stops
from gateway.ledger.queries import SearchResult, StoredOperation
from gateway.ledger.runs import Run
from gateway.operator import actions
from gateway.operator.api import views
from gateway.operator.console import explanations, notices
from gateway.operator.console.page import ConsolePage, PageRequest, Redirect, Render, refusing_stale_forms
from gateway.runs import search

PER_PAGE = 25

_OF_OPERATIONS = ("state", "tool", "principal", "upstream", "key", "step")
_OF_RUNS = {"principal": "principal", "group": "group_name"}


def _page(request: PageRequest) -> queries.Page:
    return queries.Page(PER_PAGE, request.query.get("cursor"))


def operation_rows(tx: Transaction, items: Sequence[StoredOperation], config: Config) -> list[object]:
    return [(stored, explanations.arguments_in_brief(tx, stored.operation, config)) for stored in items]


async def list_operations(request: PageRequest) -> Render:
    request.choice("state", list(State))
    check, config = request.choice("check", list(queries.CHECKS)), request.gateway.config
    equal, name, text = request.given(*_OF_OPERATIONS), request.query.get("run"), request.query.get("q")

    def query(tx: Transaction) -> dict[str, object]:
        whose = {"name": name} | request.given("principal") if name else None
        namesakes = queries.list_runs(tx, whose, queries.Page(PER_PAGE)) if whose else []
        found: SearchResult[StoredOperation] = SearchResult([], None)
        more = [queries.CHECKS[check]] if check else []
        ids = search.operations_matching(tx, config, text).values() if text else None
        among = None if ids is None else queries.among(operations_table, {it for part in ids for it in part.ids})
        if not name or len(namesakes) == 1:
            run = namesakes[0].id if name else None
            found = queries.search_operations(tx, equal, run, _page(request), more, among)
        return {"found": found, "rows": operation_rows(tx, found.items, config), "namesakes": namesakes}

    filters = request.given(*_OF_OPERATIONS, "run", "check", "q")
    facts = {"filters": filters, "states": list(State), "checks": list(queries.CHECKS)}
    return Render("operations", facts | await request.gateway.ledger.read(query))


def _find_runs(tx: Transaction, request: PageRequest) -> tuple[SearchResult[Run], search.Matches | None]:
    equal, page = request.given(*_OF_RUNS), _page(request)
    if "run" not in request.query:
        return queries.search_runs(tx, {_OF_RUNS[name]: value for name, value in equal.items()}, page), None
    matches = search.runs_starting_with(tx, request.query["run"], equal)
    ids = [run for run in matches.ids if page.after is None or run < page.after]
    shown = [runs.get(tx, run) for run in ids[: page.limit]]
    return SearchResult(shown, shown[-1].id if len(ids) > page.limit else None), matches


async def list_runs(request: PageRequest) -> Render:
    config, group = request.gateway.config, request.query.get("group")

    def query(tx: Transaction) -> dict[str, object]:
        found, matches = _find_runs(tx, request)
        listed = [views.run_in_brief(tx, run, config) for run in found.items]
        stop, notice = stops.of_group(tx, group) if group else None, None
        has_runs = bool(group and queries.list_runs(tx, {"group_name": group}, queries.Page(1)))
        if group and request.done:
            held_up = sum(run["status"] in ("stopped", "exhausted") for run in listed)
            notice = notices.after_group_switch(group, stop, has_runs=has_runs, held_up=held_up)
        causes = {stop.cause} if stop else set()
        return {
            "notice": notice,
            "found": found,
            "matches": matches,
            "runs": listed,
            "group_stop": stop,
            "group_has_runs": has_runs,
            "offers": request.offered(causes, actions.STOP_GROUP, actions.RESUME_GROUP) if group else [],
        }

    await request.gateway.call_recorder.flush()
    return Render("runs", {"filters": request.given("run", *_OF_RUNS)} | await request.gateway.ledger.read(query))


def _group_stop(tx: Transaction, request: PageRequest) -> object:
    stop = stops.of_group(tx, request.query.get("group", ""))
    return [stop.at] if stop else []


async def switch_group(request: PageRequest) -> Redirect:
    action = actions.STOP_GROUP if request.form["action"] == "stop" else actions.RESUME_GROUP
    await request.take(action, request.note_body, group=request.query.get("group"))
    return Redirect()


PAGES = [
    ConsolePage("/operations", list_operations),
    refusing_stale_forms(
        ConsolePage("/runs", list_runs, {"stop": switch_group, "resume": switch_group}), _group_stop, "resume"
    ),
]

"""The lists of operations and of runs, and the search that leads into them."""

from starlette.responses import RedirectResponse, Response

from gateway.core.operation import State
from gateway.db.sql import Transaction
from gateway.ledger import operations, queries, stops
from gateway.ledger.queries import SearchResult, StoredOperation
from gateway.operator import actions
from gateway.operator.api import runs, views
from gateway.operator.console.page import ConsolePage, PageRequest, Redirect, Render, refusing_stale_forms

PER_PAGE = 25

_OF_OPERATIONS = ("state", "tool", "principal", "upstream", "key", "step")
_OF_RUNS = {"run": "name", "principal": "principal", "group": "group_name"}
_PER_KIND = 10


def _page(request: PageRequest) -> queries.Page:
    return queries.Page(PER_PAGE, request.query.get("cursor"))


async def list_operations(request: PageRequest) -> Render:
    request.choice("state", list(State))
    equal, name = request.given(*_OF_OPERATIONS), request.query.get("run")

    def query(tx: Transaction) -> SearchResult[StoredOperation]:
        run = runs.find_run(tx, request.for_api(principal=equal.get("principal")), name) if name else None
        if name and run is None:
            return SearchResult([], None)
        return queries.search_operations(tx, equal, run.id if run else None, _page(request))

    found = await request.gateway.ledger.read(query)
    return Render(
        "operations", {"found": found, "filters": request.given(*_OF_OPERATIONS, "run"), "states": list(State)}
    )


async def list_runs(request: PageRequest) -> Render:
    filters, config = request.given(*_OF_RUNS), request.gateway.config

    def query(tx: Transaction) -> dict[str, object]:
        found = queries.search_runs(tx, {_OF_RUNS[name]: value for name, value in filters.items()}, _page(request))
        stop = stops.of_group(tx, filters["group"]) if "group" in filters else None
        causes = {stop.cause} if stop else set()
        return {
            "found": found,
            "runs": [views.run_in_brief(tx, run, config) for run in found.items],
            "group_stop": stop,
            "offers": request.offered(causes, actions.STOP_GROUP, actions.RESUME_GROUP) if "group" in filters else [],
        }

    await request.gateway.call_recorder.flush()
    return Render("runs", {"filters": filters} | await request.gateway.ledger.read(query))


def _group_stop(tx: Transaction, request: PageRequest) -> object:
    stop = stops.of_group(tx, request.query.get("group", ""))
    return [stop.at] if stop else []


async def switch_group(request: PageRequest) -> Redirect:
    stop = request.form["action"] == "stop"
    await request.take(
        actions.STOP_GROUP if stop else actions.RESUME_GROUP, request.note_body, group=request.query.get("group")
    )
    return Redirect("stopped" if stop else "resumed")


async def search(request: PageRequest) -> Render | Response:
    """Searches ids and names only. Arguments and results have no index, and may be encrypted."""
    text, config, few = request.query.get("q", "").strip(), request.gateway.config, queries.Page(_PER_KIND)

    def query(tx: Transaction) -> dict[str, object] | None:
        if operations.get(tx, text):
            return None
        by = {
            name: queries.search_operations(tx, {name: text}, None, few)
            for name in ("key", "step", "tool", "principal")
        }
        named = queries.runs_with_prefix(tx, text, _PER_KIND) if text else []
        grouped = queries.search_runs(tx, {"group_name": text}, few).items
        return {
            "operations": {name: found for name, found in by.items() if found.items},
            "named": [views.run_in_brief(tx, run, config) for run in named],
            "grouped": [views.run_in_brief(tx, run, config) for run in grouped],
        }

    await request.gateway.call_recorder.flush()
    facts = await request.gateway.ledger.read(query)
    return Render("search", facts | {"text": text}) if facts else RedirectResponse(request.links.operation(text), 303)


PAGES = [
    ConsolePage("/operations", list_operations),
    refusing_stale_forms(
        ConsolePage("/runs", list_runs, {"stop": switch_group, "resume": switch_group}), _group_stop, "resume"
    ),
    ConsolePage("/search", search),
]

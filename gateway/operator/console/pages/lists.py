"""The lists of operations and of runs, and the search that leads into them."""

from starlette.responses import RedirectResponse, Response

from gateway.core.operation import State
from gateway.db.sql import Transaction
from gateway.ledger import operations, queries, stops
from gateway.ledger.queries import StoredOperation
from gateway.operator import search as operator_search
from gateway.operator.api import groups, runs, views
from gateway.operator.console.freshness import tied
from gateway.operator.console.viewers import Done, Page, Shown, Viewer
from gateway.operator.search import Found

PER_PAGE = 25

_OF_OPERATIONS = ("state", "tool", "principal", "upstream", "key", "step")
_OF_RUNS = {"run": "name", "principal": "principal", "group": "group_name"}
_PER_KIND = 10


def _page(viewer: Viewer) -> queries.Page:
    return queries.Page(PER_PAGE, viewer.query.get("cursor"))


async def list_operations(viewer: Viewer) -> Shown:
    viewer.choice("state", list(State))
    equal, name = viewer.given(*_OF_OPERATIONS), viewer.query.get("run")

    def ask(tx: Transaction) -> Found[StoredOperation]:
        run = runs.find_run(tx, viewer.asked(principal=equal.get("principal")), name) if name else None
        if name and run is None:
            return Found([], None)
        return operator_search.operations_where(tx, equal, run.id if run else None, _page(viewer))

    found = await viewer.gateway.ledger.read(ask)
    return Shown("operations", {"found": found, "filters": viewer.given(*_OF_OPERATIONS, "run"), "states": list(State)})


async def list_runs(viewer: Viewer) -> Shown:
    filters, config = viewer.given(*_OF_RUNS), viewer.gateway.config

    def ask(tx: Transaction) -> dict[str, object]:
        found = operator_search.runs_where(
            tx, {_OF_RUNS[name]: value for name, value in filters.items()}, _page(viewer)
        )
        return {
            "found": found,
            "runs": [views.run(tx, run, config) for run in found.items],
            "group_stop": stops.of_group(tx, filters["group"]) if "group" in filters else None,
        }

    await viewer.gateway.call_recorder.flush()
    facts = {"filters": filters, "may_act": viewer.may(groups.stop_group)}
    return Shown("runs", facts | await viewer.gateway.ledger.read(ask))


def _group_stop(tx: Transaction, viewer: Viewer) -> object:
    stop = stops.of_group(tx, viewer.query.get("group", ""))
    return [stop.at] if stop else []


async def switch_group(viewer: Viewer) -> Done:
    stop = viewer.form["action"] == "stop"
    await viewer.call(groups.stop_group if stop else groups.resume_group, viewer.noted, group=viewer.query.get("group"))
    return Done("stopped" if stop else "resumed")


async def search(viewer: Viewer) -> Shown | Response:
    """Only what an index can answer: arguments and results may be encrypted, and are not searched."""
    text, config, few = viewer.query.get("q", "").strip(), viewer.gateway.config, queries.Page(_PER_KIND)

    def ask(tx: Transaction) -> dict[str, object] | None:
        if operations.get(tx, text):
            return None
        by = {
            name: operator_search.operations_where(tx, {name: text}, None, few)
            for name in ("key", "step", "tool", "principal")
        }
        named = operator_search.runs_starting(tx, text, _PER_KIND) if text else []
        grouped = operator_search.runs_where(tx, {"group_name": text}, few).items
        return {
            "operations": {name: found for name, found in by.items() if found.items},
            "named": [views.run(tx, run, config) for run in named],
            "grouped": [views.run(tx, run, config) for run in grouped],
        }

    await viewer.gateway.call_recorder.flush()
    facts = await viewer.gateway.ledger.read(ask)
    return Shown("search", facts | {"text": text}) if facts else RedirectResponse(viewer.links.operation(text), 303)


PAGES = [
    Page("/operations", list_operations),
    tied(Page("/runs", list_runs, {"stop": switch_group, "resume": switch_group}), _group_stop, "resume"),
    Page("/search", search),
]

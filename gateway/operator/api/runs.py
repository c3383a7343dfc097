"""The routes that show, stop and resume runs."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator

from gateway.config.config import ANONYMOUS
from gateway.config.schema import RunBudgetSection
from gateway.db.sql import Transaction
from gateway.features.budgets.settings import UNLIMITED
from gateway.features.undo import store as undo_store
from gateway.ledger import call_log, queries, runs, stops
from gateway.ledger.queries import Page
from gateway.ledger.runs import Run
from gateway.operator.api import views
from gateway.operator.api.routing import PAGING, ApiRequest, Noted, Problem, Route
from gateway.protocol.jsonvalue import JsonObject, Number
from gateway.telemetry import logs

_T = TypeVar("_T")

RUN = "/v1/runs/{run:path}"
_MOST_NAMED = 10


def _as_in_yaml(limits: Any) -> Any:
    if not isinstance(limits, dict):
        return limits
    return {name: limit.text if isinstance(limit, Number) else limit for name, limit in limits.items()}


class Resumption(Noted):
    budget: Annotated[RunBudgetSection | None, BeforeValidator(_as_in_yaml)] = None


def find_run(tx: Transaction, asked: ApiRequest, name: str) -> Run | None:
    found = queries.list_runs(tx, {"name": name} | asked.whose, Page(_MOST_NAMED))
    if len(found) > 1:
        owners = ", ".join(sorted(run.principal for run in found))
        raise Problem(
            409, f"several principals have a run of this name: add ?principal= (or --principal) with one of {owners}"
        )
    return found[0] if found else None


async def about_run(asked: ApiRequest, question: Callable[[Transaction, Run], _T]) -> _T:
    """Asks about the run in the path, once its calls so far are on record."""

    def ask(tx: Transaction) -> _T:
        if (run := find_run(tx, asked, asked.path("run"))) is None:
            raise Problem(404, f"there is no run {asked.path('run')}")
        return question(tx, run)

    await asked.gateway.call_recorder.flush()
    return await asked.gateway.ledger.read(ask)


async def owner_of(asked: ApiRequest, name: str) -> str:
    """Whose run is meant, for one that may be new."""
    if whose := asked.whose:
        return whose["principal"]
    run = await asked.gateway.ledger.read(lambda tx: find_run(tx, asked, name))
    if run is None and asked.gateway.config.has_agents:
        raise Problem(400, "this run is new: add ?principal= (or --principal) to say whose it is")
    return run.principal if run else ANONYMOUS


async def list_runs(asked: ApiRequest) -> JsonObject:
    """Runs, newest first."""
    equal = asked.whose | ({"group_name": asked.query["group"]} if "group" in asked.query else {})
    equal |= {"name": asked.query["run"]} if "run" in asked.query else {}
    page, config = asked.page, asked.gateway.config
    await asked.gateway.call_recorder.flush()
    return await asked.gateway.ledger.read(
        lambda tx: asked.listed(
            queries.list_runs(tx, equal, page), lambda run: views.run(tx, run, config), lambda run: run.id
        )
    )


async def show_run(asked: ApiRequest) -> JsonObject:
    """A run's status, budgets, usage and events."""
    return await about_run(asked, lambda tx, run: views.run_in_full(tx, run, asked.gateway.config, asked.most_events))


async def list_calls(asked: ApiRequest) -> JsonObject:
    """A run's tool calls, oldest first, with their contents where the policy captures them."""
    page = asked.page
    after = page.after or "0"
    if not (after.isascii() and after.isdigit() and len(after) < 19):
        raise Problem(400, "cursor must be the `next` of an earlier page")
    found = await about_run(asked, lambda tx, run: call_log.entries(tx, run, int(after), page.limit))
    return asked.listed(found, lambda item: views.call(*item), lambda item: str(item[0]))


async def stop_run(asked: ApiRequest) -> JsonObject:
    """Refuses the run's calls from now on."""
    body, actor = await asked.body(Noted), asked.principal.name
    run = await about_run(asked, lambda _, run: run)
    await asked.gateway.run_cache.change(lambda tx: stops.stop_run(tx, run, actor, body.note), [run.lock])
    logs.info("run_stopped", run=run.name, principal=run.principal, operator=actor)
    return await show_run(asked)


async def resume_run(asked: ApiRequest) -> JsonObject:
    """Lets a stopped run go on, with other limits if wanted."""
    body, actor = await asked.body(Resumption), asked.principal.name
    run, limits = await about_run(asked, lambda _, run: run), body.budget.over() if body.budget else UNLIMITED

    def resume(tx: Transaction) -> None:
        undo_store.call_off(tx, run, actor)
        stops.resume_run(tx, run, actor, body.note)
        if limits.given:
            runs.raise_limits(tx, runs.reread(tx, run), limits)
            runs.add_event(tx, run.id, "limits_set", actor=actor, subject=views.limits_in_words(limits))

    await asked.gateway.run_cache.change(resume, [run.lock])
    logs.info("run_resumed", run=run.name, principal=run.principal, operator=actor)
    return await show_run(asked)


ROUTES = [
    Route("GET", "/v1/runs", list_runs, for_agents=True, query=("group", "principal", *PAGING)),
    Route("GET", f"{RUN}/calls", list_calls, for_agents=True, query=("principal", *PAGING)),
    Route("POST", f"{RUN}/stop", stop_run, query=("principal",), body=Noted),
    Route("POST", f"{RUN}/resume", resume_run, query=("principal",), body=Resumption),
    Route("GET", RUN, show_run, for_agents=True, query=("principal",)),
]

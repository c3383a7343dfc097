"""The routes that take and show what model calls cost."""

import asyncio
import functools
import itertools

from gateway import amounts
from gateway.core.identity import RunContext, as_named
from gateway.db.sql import Transaction
from gateway.features.costs import settings as cost_settings
from gateway.features.costs import span_store
from gateway.features.costs import store as cost_store
from gateway.features.costs.settings import COUNTS, Usage, parse_usage
from gateway.features.costs.store import Total
from gateway.ledger import runs
from gateway.ledger.runs import Run
from gateway.operator.actions import ALL_ROLES, OPERATORS_AND_AGENTS, RUN
from gateway.operator.api import traces, views
from gateway.operator.api.models.runs import CostList, RunInBrief
from gateway.operator.api.routing import PAGING, TIMES, ApiError, ApiRequest, Route
from gateway.operator.api.runs import owner_of
from gateway.protocol.jsonvalue import JsonObject


async def report_usage(request: ApiRequest) -> JsonObject:
    """Counts one model call's tokens, and begins the run if need be."""
    try:
        usage = parse_usage(await request.json())
    except ValueError as error:
        raise ApiError(400, str(error)) from None
    config, principal = request.gateway.config, await owner_of(request, request.path("run"))
    run_context = RunContext(principal, request.path("run"), usage=usage, allowance=config.allowance_of(principal))
    unnamed = None if as_named(run_context.run) else await _unnamed_run(request, run_context)
    if usage.model:
        await asyncio.to_thread(cost_settings.load_price_list)

    def count(tx: Transaction) -> JsonObject:
        run = runs.reread(tx, unnamed) if unnamed else runs.enter(tx, run_context)
        return views.run_in_brief(tx, span_store.count_usage(tx, run, run_context), config)

    locks = [unnamed.lock, *runs.principal_meters(principal, run_context.allowance).values()] if unnamed else None
    return await request.gateway.ledger.write(count, locks or runs.locks_of(run_context))


async def _unnamed_run(request: ApiRequest, run_context: RunContext) -> Run:
    """Finds an unnamed run. Only the gateway begins such runs, and they are locked by principal, not by name."""
    if run := await request.gateway.ledger.read(lambda tx: runs.find(tx, run_context)):
        return run
    raise ApiError(404, f"there is no run {run_context.run}")


async def show_costs(request: ApiRequest) -> JsonObject:
    """Tokens, cost and what caching saved, by model, run or principal."""
    by, page, whose, name = request.query.get("by", "model"), request.page, request.whose, request.query.get("run")
    if by not in ("model", "run", "principal"):
        raise ApiError(400, "by must be model, run or principal")
    equal = whose | ({"name": name} if name else {})
    # Most model calls are kept only in their run's sums, so a range of time chooses whole runs.
    started = request.time_range

    def query(tx: Transaction) -> JsonObject:
        if name or started:
            principals = cost_store.of_runs(tx, equal, started)
        else:
            principals = cost_store.of_principals(tx, whose.get("principal"))
        models = cost_store.by_model(itertools.chain.from_iterable(principals.values()))
        if by == "run":
            listed = request.listed(
                cost_store.runs_with_usage(tx, equal, started, page),
                lambda run: {"run": run.name, "principal": run.principal} | _summed(cost_store.of_run(tx, run.id)),
                lambda run: run.id,
            )
        else:
            groups = (
                principals if by == "principal" else {model.model or span_store.NOT_NAMED: [model] for model in models}
            )
            keys = sorted(key for key in groups if key > (page.after or ""))
            listed = request.listed(keys, lambda key: {by: key} | _summed(groups[key]), lambda key: key)
        return listed | {"total": _summed(models)}

    await request.gateway.call_recorder.flush()
    return await request.gateway.ledger.read(query)


def _summed(models: list[Total]) -> JsonObject:
    total = functools.reduce(Total.plus, models, Total())
    priced = total.reports > total.unpriced
    return {
        "model_calls": total.reports,
        **{name: getattr(total, name) for name in COUNTS},
        "cost": amounts.as_json(total.cost) if priced else None,
        "saved": amounts.as_json(total.saved) if priced else None,
        "unpriced": [model.model or span_store.NOT_NAMED for model in models if model.unpriced],
    }


ROUTES = [
    Route(
        "POST", f"{RUN}/usage", report_usage, OPERATORS_AND_AGENTS, query=("principal",), body=Usage, gives=RunInBrief
    ),
    traces.ROUTE,
    Route("GET", "/v1/costs", show_costs, ALL_ROLES, query=("by", "run", "principal", *TIMES, *PAGING), gives=CostList),
]

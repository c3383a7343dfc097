"""The routes that take and show what model calls cost."""

import asyncio
import functools
import itertools

from gateway import amounts
from gateway.core.call import RunContext, as_named
from gateway.db.sql import Transaction
from gateway.features.costs import settings as cost_settings
from gateway.features.costs import span_store
from gateway.features.costs import store as cost_store
from gateway.features.costs.settings import COUNTS, Usage, parse_usage
from gateway.features.costs.store import Total
from gateway.ledger import meters, runs
from gateway.ledger.queries import Page
from gateway.ledger.runs import Run
from gateway.operator.api import traces, views
from gateway.operator.api.routing import PAGING, ApiRequest, Problem, Route
from gateway.operator.api.runs import RUN, owner_of
from gateway.protocol.jsonvalue import JsonObject

_MOST_OF_A_NAME = 10_000


async def report_usage(asked: ApiRequest) -> JsonObject:
    """Counts one model call's tokens, and begins the run if need be."""
    try:
        usage = parse_usage(await asked.json())
    except ValueError as error:
        raise Problem(400, str(error)) from None
    config, principal = asked.gateway.config, await owner_of(asked, asked.path("run"))
    run_context = RunContext(principal, asked.path("run"), usage=usage, allowance=config.allowance_of(principal))
    unnamed = None if as_named(run_context.run) else await _unnamed_run(asked, run_context)
    if usage.model:
        await asyncio.to_thread(cost_settings.load_price_list)

    def count(tx: Transaction) -> JsonObject:
        run = runs.reread(tx, unnamed) if unnamed else runs.enter(tx, run_context)
        return views.run(tx, span_store.catch_up(tx, run, run_context), config)

    locks = [unnamed.lock, *meters.of_principal(principal, run_context.allowance).values()] if unnamed else None
    return await asked.gateway.ledger.write(count, locks or runs.locks_of(run_context))


async def _unnamed_run(asked: ApiRequest, run_context: RunContext) -> Run:
    """Only the gateway begins these, and their calls lock them by principal and not by name."""
    if run := await asked.gateway.ledger.read(lambda tx: runs.find(tx, run_context)):
        return run
    raise Problem(404, f"there is no run {run_context.run}")


async def show_costs(asked: ApiRequest) -> JsonObject:
    """Tokens, cost and what caching saved, by model, run or principal."""
    by, page, whose, name = asked.query.get("by", "model"), asked.page, asked.whose, asked.query.get("run")
    if by not in ("model", "run", "principal"):
        raise Problem(400, "by must be model, run or principal")
    equal = whose | ({"name": name} if name else {})

    def ask(tx: Transaction) -> JsonObject:
        if name:
            found = cost_store.runs_with_usage(tx, equal, Page(_MOST_OF_A_NAME))
            principals = {run.principal: cost_store.of_run(tx, run.id) for run in found}
        else:
            principals = cost_store.of_principals(tx, whose.get("principal"))
        models = cost_store.by_model(itertools.chain.from_iterable(principals.values()))
        if by == "run":
            listed = asked.listed(
                cost_store.runs_with_usage(tx, equal, page),
                lambda run: {"run": run.name, "principal": run.principal} | _summed(cost_store.of_run(tx, run.id)),
                lambda run: run.id,
            )
        else:
            groups = principals if by == "principal" else {it.model or span_store.NOT_NAMED: [it] for it in models}
            keys = sorted(key for key in groups if key > (page.after or ""))
            listed = asked.listed(keys, lambda key: {by: key} | _summed(groups[key]), lambda key: key)
        return listed | {"total": _summed(models)}

    await asked.gateway.call_recorder.flush()
    return await asked.gateway.ledger.read(ask)


def _summed(models: list[Total]) -> JsonObject:
    total = functools.reduce(Total.plus, models, Total())
    priced = total.reports > total.unpriced
    return {
        "model_calls": total.reports,
        **{name: getattr(total, name) for name in COUNTS},
        "cost": amounts.as_json(total.cost) if priced else None,
        "saved": amounts.as_json(total.saved) if priced else None,
        "unpriced": [it.model or span_store.NOT_NAMED for it in models if it.unpriced],
    }


ROUTES = [
    Route("POST", f"{RUN}/usage", report_usage, for_agents=True, query=("principal",), body=Usage),
    Route("POST", "/v1/traces", traces.receive_traces, for_agents=True, query=("principal",)),
    Route("GET", "/v1/costs", show_costs, for_agents=True, query=("by", "run", "principal", *PAGING)),
]

"""The routes that take and show what model calls cost."""

import asyncio
import functools
import itertools

from gateway.api import traces, views
from gateway.api.routing import PAGING, Asked, Problem, Route
from gateway.api.runs import RUN, owner_of
from gateway.budgets import amounts, catalog
from gateway.budgets.usage import COUNTS, Usage, parse_usage
from gateway.budgets.visits import Visit, as_named
from gateway.ledger import costs, meters, runs, usages
from gateway.ledger.costs import Total
from gateway.ledger.queries import Page
from gateway.ledger.runs import Run
from gateway.ledger.sql import Transaction
from gateway.protocol.jsonvalue import JsonObject

_MOST_OF_A_NAME = 10_000


async def report_usage(asked: Asked) -> JsonObject:
    """Counts one model call's tokens, and begins the run if need be."""
    try:
        usage = parse_usage(await asked.json())
    except ValueError as error:
        raise Problem(400, str(error)) from None
    config, principal = asked.gateway.config, await owner_of(asked, asked.path("run"))
    visit = Visit(principal, asked.path("run"), usage=usage, allowance=config.allowance_of(principal))
    unnamed = None if as_named(visit.run) else await _unnamed_run(asked, visit)
    if usage.model:
        await asyncio.to_thread(catalog.load)

    def count(tx: Transaction) -> JsonObject:
        run = runs.reread(tx, unnamed) if unnamed else runs.enter(tx, visit)
        return views.run(tx, usages.catch_up(tx, run, visit), config)

    locks = [unnamed.lock, *meters.of_principal(principal, visit.allowance).values()] if unnamed else None
    return await asked.gateway.ledger.write(count, locks or runs.locks_of(visit))


async def _unnamed_run(asked: Asked, visit: Visit) -> Run:
    """Only the gateway begins these, and their calls lock them by principal and not by name."""
    if run := await asked.gateway.ledger.read(lambda tx: runs.find(tx, visit)):
        return run
    raise Problem(404, f"there is no run {visit.run}")


async def show_costs(asked: Asked) -> JsonObject:
    """Tokens, cost and what caching saved, by model, run or principal."""
    by, page, whose, name = asked.query.get("by", "model"), asked.page, asked.whose, asked.query.get("run")
    if by not in ("model", "run", "principal"):
        raise Problem(400, "by must be model, run or principal")
    equal = whose | ({"name": name} if name else {})

    def ask(tx: Transaction) -> JsonObject:
        if name:
            found = costs.runs_with_usage(tx, equal, Page(_MOST_OF_A_NAME))
            principals = {run.principal: costs.of_run(tx, run.id) for run in found}
        else:
            principals = costs.of_principals(tx, whose.get("principal"))
        models = costs.by_model(itertools.chain.from_iterable(principals.values()))
        if by == "run":
            listed = asked.listed(
                costs.runs_with_usage(tx, equal, page),
                lambda run: {"run": run.name, "principal": run.principal} | _summed(costs.of_run(tx, run.id)),
                lambda run: run.id,
            )
        else:
            groups = principals if by == "principal" else {it.model or usages.NOT_NAMED: [it] for it in models}
            keys = sorted(key for key in groups if key > (page.after or ""))
            listed = asked.listed(keys, lambda key: {by: key} | _summed(groups[key]), lambda key: key)
        return listed | {"total": _summed(models)}

    await asked.gateway.tallies.flush()
    return await asked.gateway.ledger.read(ask)


def _summed(models: list[Total]) -> JsonObject:
    total = functools.reduce(Total.plus, models, Total())
    priced = total.reports > total.unpriced
    return {
        "model_calls": total.reports,
        **{name: getattr(total, name) for name in COUNTS},
        "cost": amounts.as_json(total.cost) if priced else None,
        "saved": amounts.as_json(total.saved) if priced else None,
        "unpriced": [it.model or usages.NOT_NAMED for it in models if it.unpriced],
    }


ROUTES = [
    Route("POST", f"{RUN}/usage", report_usage, for_agents=True, query=("principal",), body=Usage),
    Route("POST", "/v1/traces", traces.receive_traces, for_agents=True, query=("principal",)),
    Route("GET", "/v1/costs", show_costs, for_agents=True, query=("by", "run", "principal", *PAGING)),
]

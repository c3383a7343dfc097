"""The route that declares a run's plan."""

from typing import TypeVar

from gateway.config.config import Config, Principal, Role
from gateway.config.rules import Effect
from gateway.core.call import RunContext, as_named
from gateway.features.plans import store as plan_store
from gateway.features.plans.settings import Condition, Plan, Step
from gateway.ledger import runs
from gateway.operator.api.routing import ApiRequest, Problem, Route
from gateway.operator.api.runs import RUN, owner_of, show_run
from gateway.protocol.jsonvalue import JsonObject

_Part = TypeVar("_Part", Step, Condition)


async def declare_plan(asked: ApiRequest) -> JsonObject:
    """Declares the run's plan, and creates the run if need be. Once it has written, only an operator can."""
    name, declarer, config = asked.path("run"), asked.principal, asked.gateway.config
    if as_named(name) is None:
        raise Problem(
            400, "an unnamed run cannot have a plan (choose a name, and give it to the calls as onceward/run)"
        )
    plan = _fitted(await asked.body(Plan), config, declarer)
    run_context = RunContext(await owner_of(asked, name), name, plan.group)
    by_operator = declarer.role is Role.OPERATOR
    await asked.gateway.run_cache.change(
        lambda tx: plan_store.declare(tx, runs.enter(tx, run_context), plan, declarer.name, by_operator=by_operator),
        runs.locks_of(run_context),
        run_context,
    )
    return await show_run(asked)


def _fitted(plan: Plan, config: Config, declarer: Principal) -> Plan:
    """With the upstreams filled in that can only be one. Raises Problem."""
    parts = {
        field: tuple(
            _located(part, config, declarer, f"{field}.{index}") for index, part in enumerate(getattr(plan, field))
        )
        for field in ("steps", "start", "end")
    }
    for step in parts["steps"]:
        if all(plan.bars(name, step.tool) for name in ([step.upstream] if step.upstream else config.upstreams)):
            raise Problem(400, f'the step "{step.id}" calls {step.tool}, which the plan does not allow')
    return Plan.model_validate(plan.as_json | parts)


def _located(part: _Part, config: Config, declarer: Principal, place: str) -> _Part:
    if part.upstream is not None and part.upstream not in config.upstreams:
        raise Problem(400, f'{place}: there is no upstream "{part.upstream}"')
    names = [part.upstream] if part.upstream else list(config.upstreams)
    reads = {
        name: [it.effect is Effect.READ for it in config.upstreams[name].policy.rule_for(part.tool).variants]
        for name in names
    }
    if isinstance(part, Step):
        if all(all(found) for found in reads.values()):
            raise Problem(
                400,
                f"{place}: {part.tool} is a read, and steps are writes (leave it out, or check it under start or end)",
            )
    else:
        names = [name for name in names if any(reads[name])]
        if len(names) != 1:
            raise Problem(
                400, f"{place}: {'name its upstream' if names else f'a probe must be a read, and {part.tool} is not'}"
            )
        if not (declarer.grant.has_upstream(names[0]) and declarer.grant.has_tool(names[0], part.tool)):
            raise Problem(403, f"{place}: {declarer.name} may not call {part.tool}")
    return part.model_copy(update={"upstream": names[0]}) if len(names) == 1 else part


ROUTES = [Route("PUT", RUN, declare_plan, for_agents=True, query=("principal",), body=Plan)]

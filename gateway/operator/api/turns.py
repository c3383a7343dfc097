"""The route by which an agent asks, before each model call, whether its run may go on."""

from pydantic import BaseModel

from gateway.config.config import Config
from gateway.config.fields import GivenName
from gateway.core.identity import RunContext, as_named
from gateway.core.refusals import Cause
from gateway.db.sql import Transaction
from gateway.features.budgets import store as budget_store
from gateway.features.costs import span_store
from gateway.features.modes.settings import Mode
from gateway.ledger import runs
from gateway.ledger.runs import Spent
from gateway.operator.actions import OPERATORS_AND_AGENTS, RUN
from gateway.operator.api.models.runs import TurnAnswer
from gateway.operator.api.routing import ApiError, ApiRequest, Route
from gateway.operator.api.runs import owner_of
from gateway.protocol.jsonvalue import JsonObject


class TurnBody(BaseModel, title="Turn", extra="forbid"):
    turn: GivenName | None = None
    """What the tool calls of this model call will give as `onceward/turn`, so that it counts once."""
    group: GivenName | None = None
    upstreams: tuple[GivenName, ...] = ()
    """Those that the agent uses, or else all. If each of them is in observe mode, no budget refuses the turn."""


async def begin_turn(request: ApiRequest) -> JsonObject:
    """Says whether the run may call its model, and if so counts a turn. Begins the run if need be."""
    body, name, gateway = await request.body(TurnBody), request.path("run"), request.gateway
    if as_named(name) is None:
        raise ApiError(400, "an unnamed run cannot begin a turn (choose a name, and give it to the calls too)")
    principal = await owner_of(request, name)
    run_context = RunContext(
        principal,
        name,
        body.group,
        body.turn,
        allowance=gateway.config.allowance_of(principal),
        observing=_only_observed(gateway.config, body.upstreams),
    )
    answer = await gateway.ledger.write(lambda tx: _take_turn(tx, run_context), runs.locks_of(run_context))
    if body.group:
        # The run may just have joined a group that is stopped.
        gateway.run_cache.invalidate(run_context)
    return answer


def _only_observed(config: Config, upstreams: tuple[str, ...]) -> bool:
    if unknown := [name for name in upstreams if name not in config.upstreams]:
        raise ApiError(400, f'there is no upstream "{unknown[0]}"')
    return all(config.upstreams[name].mode is Mode.OBSERVE for name in upstreams or config.upstreams)


def _take_turn(tx: Transaction, run_context: RunContext) -> JsonObject:
    """A limit on calls or writes, or a stop of writes alone, leaves the model free to report what it did."""
    run = span_store.count_usage(tx, runs.enter(tx, run_context), run_context)
    if stop := runs.stop_on_reads(tx, run):
        return {"allowed": False, "reason": Cause.STOPPED.reason, "detail": stop.in_words}
    cost = Spent(turns=runs.cost_of(tx, run, run_context).turns)
    if not run_context.observing and (short := budget_store.shortfall(tx, run, run_context.allowance, cost)):
        budget_store.record_exhausted(tx, run, short[0])
        return {"allowed": False, "reason": Cause.BUDGET.reason, "detail": f"{short[1]}."}
    runs.spend(tx, run, run_context, cost)
    return {"allowed": True, "reason": None, "detail": None}


ROUTES = [
    Route(
        "POST", f"{RUN}/turns", begin_turn, OPERATORS_AND_AGENTS, query=("principal",), body=TurnBody, gives=TurnAnswer
    )
]

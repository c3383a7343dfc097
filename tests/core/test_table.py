"""Each cell of the decision table, as docs/promises.md gives it."""

import pytest

from gateway.config.rules import Effect, OnUnknown, Rule
from gateway.core.decide import History, Match, match
from gateway.core.identity import Intent, identify
from gateway.core.operation import Operation, State

COLUMNS = [(Effect.ONCE, "k"), (Effect.ONCE, None), (Effect.REPEATABLE, None), (Effect.IDEMPOTENT, None)]
# A pair is what a call gets after a heard answer, and after a missed one.
TABLE = {
    "not_applied": ["send"] * 4,
    "held": ["send held"] * 4,
    "denied": ["approval_denied"] * 4,
    "sent": ["join", "join", ("send", "join"), "join"],
    "awaiting_input": ["replay", "replay", ("send", "replay"), "send"],
    "succeeded": ["replay", "replay", ("send", "replay"), "send"],
    "errored": ["replay", "replay", ("send", "replay"), "send"],
    "unknown": ["outcome_unknown", "outcome_unknown", ("send", "outcome_unknown"), "send"],
    "released": ["released", "send", "send", "send"],
    "shadowed": ["replay", "replay", "send", "send"],
}


def test_every_state_has_a_row():
    assert set(TABLE) == set(State)


@pytest.mark.parametrize("state", TABLE)
def test_row(state):
    for (effect, key), cell in zip(COLUMNS, TABLE[state], strict=True):
        found = tuple(decided(State(state), effect, key, heard) for heard in (True, False))
        assert (effect, key, found) == (effect, key, cell if isinstance(cell, tuple) else (cell, cell))


def decided(state, effect, key, heard):
    call = identify(Intent("ann", "shop", "pay", {}, "run", key), Rule(effect), {})
    unused = dict.fromkeys(["step", "window", "trace_id", "span_id", "owner"])
    unused |= dict.fromkeys(["run", "attempt", "session", "request", "shape"], "")
    unused |= dict.fromkeys(["created_at", "revision", "changed_at", "sent_at"], 0)
    facts = {"id": "op", "principal": "ann", "upstream": "shop", "server": "shop", "tool": "pay", "key": key}
    facts |= {"effect": effect, "content": call.content, "identity": call.primary.digest, "state": state}
    facts |= {"on_unknown": OnUnknown.HOLD_TOOL, "fallback": State.NOT_APPLIED, "has_result": True, "heard": heard}
    earlier = Operation(**unused, **facts)
    decision = match(call, History(now=1, arrived=1, bound=[Match(call.primary, earlier, in_run=True)]))
    if decision.refusal:
        return decision.refusal.cause.reason
    return "send held" if decision.sends and decision.operation else decision.action

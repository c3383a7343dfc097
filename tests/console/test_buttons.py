"""The console shows a button exactly when the ledger would carry out its action."""

import asyncio
import itertools

import pytest

from gateway.core.operation import State
from gateway.operator import actions
from tests.console.scenery import lose_track_of
from tests.console.visitor import LINKS, signed_in
from tests.support.shop import VERIFY, claim_success, decide, open_shop, rules, until_it
from tests.support.upstream import Gate, commit_then_fail, lose_reply

TOOLS = f"""{rules(VERIFY)}
wire: {{approval: true}}
sketch: {{mode: shadow}}
ship: {{undo: {{task: Call the carrier}}}}
book: {{undo: {{tool: cancel, args: {{id: args.id}}}}}}
"""


async def ask_for_input(seen):
    return seen.result({"resultType": "input_required", "requestState": "asked"})


class Situations:
    """Each method makes a new operation, in a run of its own, and brings it into the situation that it is named for."""

    def __init__(self, gateways, agent, upstream):
        self.clock, self.agent, self.upstream = gateways.clock, agent, upstream
        self.numbers, self.calls, self.gates = itertools.count(), [], []

    async def _call(self, tool, behaviour=None, **options):
        self.number = next(self.numbers)
        self.run = f"r{self.number}"
        if behaviour:
            self.upstream.next(tool, behaviour)
        call = asyncio.create_task(self.agent.call(tool, {"id": self.number}, run=self.run, **options))
        self.calls.append(call)
        await (behaviour.reached.wait() if isinstance(behaviour, Gate) else call)
        return (await self.agent.operations(run=self.run))[0]["id"]

    async def end_calls(self):
        for gate in self.gates:
            gate.open()
        await asyncio.gather(*self.calls)

    async def _then(self, operation, route, **body):
        await self.agent.act(f"/v1/operations/{operation}/{route}", **body)
        return operation

    async def _compensated(self, operation):
        await self.agent.act(f"/v1/runs/{self.run}/compensate")
        return operation

    async def held(self):
        return await self._call("wire")

    async def denied(self):
        await decide(self.agent, held := await self.held(), "deny")
        return held

    async def sent(self):
        self.gates.append(Gate())
        return await self._call("pay", self.gates[-1])

    async def awaiting_input(self):
        return await self._call("pay", ask_for_input, modern=True)

    async def succeeded(self):
        return await self._call("pay")

    async def errored(self):
        return await self._call("pay", commit_then_fail)

    async def unknown(self):
        return await self._call("pay", lose_reply)

    async def not_applied(self):
        return await self._then(await self.unknown(), "resolve", outcome="not_applied")

    async def released(self):
        return await self._then(await self.succeeded(), "release")

    async def shadowed(self):
        return await self._call("sketch")

    async def resolved_as_applied(self):
        return await self._then(await self.unknown(), "resolve", outcome="applied")

    async def accepted(self):
        return await self._then(await self.succeeded(), "accept")

    async def confirmed(self):
        return (await until_it(self.agent, await self._call("refund"), check="confirmed"))["id"]

    async def contradicted(self):
        operation = await self._call("refund", claim_success)
        self.clock.skip("61s")
        return await self._then(operation, "check")

    async def contradicted_and_found(self):
        operation = await self.contradicted()
        self.upstream.effects.append(("refund", {"id": self.number}))
        return await self._then(operation, "check")

    async def landed_late(self):
        operation = await self.sent()
        await self.agent.gateway.ledger.write(lambda tx: lose_track_of(tx, operation))
        await self.agent.resolve(operation, "not_applied")
        self.gates[-1].open()
        return (await until_it(self.agent, operation, check="contradicted"))["id"]

    async def with_a_task(self):
        return await self._compensated(await self._call("ship"))

    async def with_a_failed_undo(self):
        self.upstream.next("cancel", commit_then_fail)
        return await self._compensated(await self._call("book"))


SITUATIONS = [name for name in vars(Situations) if not name.startswith("_") and name != "end_calls"]


def hold_against_each_other(situation, action, page, answer, before, after):
    case, part = (situation, action.name), "looks" if action is actions.CHECK else "events"
    # With no undo left to send, by_hand is another name for accept.
    shown = action.name in page.actions or (action is actions.ACCEPT_BY_HAND and "accept" in page.actions)
    assert (case, shown) == (case, answer.status_code == 200 and after[part] != before[part])
    if answer.status_code != 200:
        ways = answer.json()["detail"].partition("You can ")[2].removesuffix(".").split(", or ")
        named = {other.name for other, words in actions.DECISIONS.items() if words in ways}
        assert (case, answer.status_code, named) == (case, 409, set(page.actions) - {"check"})
    elif action.name in page.actions and action is not actions.CHECK:
        frees = after["state"] != before["state"] and after["state"] in (State.NOT_APPLIED, State.RELEASED)
        asks = any(box.get("name") == f"confirm_{action.name}" for box in page.all("input"))
        # Holding to "it did not happen" lifts the hold on a late success, with no change of state.
        assert (case, asks) == (case, frees or case == ("landed_late", "not_applied"))


@pytest.mark.external
@pytest.mark.timeout(600)
async def test_every_state_offers_exactly_the_actions_that_the_ledger_takes(gateways, upstream):
    open_shop(upstream)
    agent = await gateways.start(TOOLS)
    visitor, situations, states = await signed_in(agent), Situations(gateways, agent, upstream), set()

    for situation in SITUATIONS:
        before, after = None, {}
        for action in (actions.CHECK, *actions.DECISIONS):
            # An operation that the last action left as it was serves for the next.
            if before != after:
                before = await agent.operation(operation := await getattr(situations, situation)())
                page = await visitor.open(LINKS.operation(operation))
            answer = await agent.api("POST", action.path.format(id=operation), dict(action.body))
            after = await agent.operation(operation)
            hold_against_each_other(situation, action, page, answer, before, after)
            states.add(before["state"])
        await situations.end_calls()

    assert states == set(State)


async def test_approval_page_offers_only_what_can_still_be_decided(gateways):
    agent = await gateways.start("wire: {approval: true}")
    visitor = await signed_in(agent)
    waiting = await visitor.open(LINKS.approval((await agent.call("wire")).operation))

    approved = await visitor.submit(waiting, "approve")
    denied = await visitor.submit(approved, "deny")

    assert (waiting.actions, approved.actions, denied.actions) == (["approve", "deny"], ["deny"], [])

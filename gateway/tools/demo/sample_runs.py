"""The runs that `onceward demo --keep` adds, so that an operator has one of everything to look at."""

import asyncio
from dataclasses import dataclass
from typing import Any

from mcp import Client

from gateway.tools.demo.services import DemoServices, ToolAnswer, call_tool, connected, operator_request
from gateway.tools.demo.shop import Disconnect, Forget

_PRICE = 40
_POLL_SECONDS = 0.1
_TRIALS = (("large-model", (_PRICE, _PRICE, _PRICE, _PRICE)), ("small-model", (_PRICE, 4, _PRICE, 400)))
"""Each variant of one task, and what its scripted agent charges in each try."""


@dataclass(frozen=True)
class _ScriptedRun:
    """A scripted agent's work on one order."""

    services: DemoServices
    client: Client
    name: str
    order: str
    model: str = "large-model"

    async def call(self, tool: str, reason: str | None = None, **arguments: Any) -> ToolAnswer:
        usage = {"model": self.model, "input_tokens": 9000, "cache_read_tokens": 6000, "output_tokens": 350}
        meta = {"onceward/usage": usage} | ({"onceward/reason": reason} if reason else {})
        return await call_tool(self.client, self.name, tool, {"order": self.order, **arguments}, meta)

    async def request(self, method: str, route: str = "", **body: Any) -> dict[str, Any]:
        return await operator_request(self.services, method, f"/v1/runs/{self.name}{route}", body or None)

    async def plan_checkout(self, **more: Any) -> None:
        await self.request(
            "PUT",
            goal=f"Charge ${_PRICE} for order {self.order}, and send its receipt.",
            owners={"business": "support-lead", "system": "on-call"},
            steps=[
                {"id": "charge", "tool": "charge", "args": {"order": self.order}},
                {"id": "receipt", "tool": "send_receipt", "after": ["charge"]},
            ],
            end=[{"tool": "get_order", "args": {"order": self.order}, "require": f"state.dollars == {_PRICE}"}],
            **more,
        )


async def add_sample_runs(services: DemoServices) -> None:
    async with connected(services.proxied_url) as client:

        def run(name: str, order: int, model: str = "large-model") -> _ScriptedRun:
            return _ScriptedRun(services, client, f"{name}-{order}", str(order), model)

        # These two take time to show, so they go first.
        forgotten = await _charge_that_is_forgotten(run("checkout", 3001))
        await _receipt_that_must_be_taken_back(called_off := run("checkout", 3002))
        await _receipt_whose_reply_is_lost(run("checkout", 3003))
        await _refund_that_waits(run("refund", 3004))
        await _loop_that_is_stopped(run("checkout", 3005, "small-model"))
        await _checkout_with_a_repeat_and_a_note(run("checkout", 3006))
        tries = [(model, dollars) for model, charges in _TRIALS for dollars in charges]
        for order, (model, dollars) in enumerate(tries, 4001):
            await _trial(run("trial", order, model), dollars)
    while not (await _is_contradicted(services, forgotten) and await _is_overdue(called_off)):
        await asyncio.sleep(_POLL_SECONDS)


async def _is_contradicted(services: DemoServices, answer: ToolAnswer) -> bool:
    operation = await operator_request(services, "GET", f"/v1/operations/{answer.receipt['operation']}")
    return bool(operation["check"] == "contradicted")


async def _is_overdue(run: _ScriptedRun) -> bool:
    steps = (await run.request("GET", "/settlement"))["steps"]
    return any(step["compensation"] and step["compensation"]["overdue"] for step in steps)


async def _charge_that_is_forgotten(run: _ScriptedRun) -> ToolAnswer:
    await run.plan_checkout()
    run.services.shop.faults[run.order] = Forget()
    return await run.call("charge", dollars=_PRICE)


async def _receipt_that_must_be_taken_back(run: _ScriptedRun) -> None:
    await run.plan_checkout()
    await run.call("charge", dollars=_PRICE)
    await run.call("send_receipt")
    await run.request("POST", "/compensate", back_to="charge", note="The receipt went to an old address.")


async def _receipt_whose_reply_is_lost(run: _ScriptedRun) -> None:
    await run.plan_checkout()
    await run.call("charge", dollars=_PRICE)
    run.services.shop.faults[run.order] = Disconnect()
    for _ in range(2):
        await run.call("send_receipt")


async def _refund_that_waits(run: _ScriptedRun) -> None:
    await call_tool(run.client, f"order-{run.order}", "charge", {"order": run.order, "dollars": 120})
    await run.request("PUT", goal=f"Settle the complaint about order {run.order}.")
    await run.call("get_order")
    await run.call("refund", reason="The teapot arrived broken, and the customer does not want another.")


async def _loop_that_is_stopped(run: _ScriptedRun) -> None:
    await run.plan_checkout()
    await run.call("charge", dollars=_PRICE)
    for _ in range(6):
        await run.call("get_order")
    await run.request("POST", "/stop", note="It asks for the same order again and again.")
    await run.call("send_receipt")


async def _checkout_with_a_repeat_and_a_note(run: _ScriptedRun) -> None:
    await run.plan_checkout()
    await run.call("get_order")
    for _ in range(2):
        await run.call("charge", dollars=_PRICE)
    await run.call("send_receipt")
    await run.call("add_note", text="Wrap it as a gift.")


async def _trial(run: _ScriptedRun, dollars: int) -> None:
    await run.request(
        "PUT",
        goal=f"Charge ${_PRICE} for order {run.order}.",
        task="charge-an-order",
        variant=run.model,
        group="trials",
        steps=[{"id": "charge", "tool": "charge"}],
        end=[{"tool": "get_order", "args": {"order": run.order}, "require": f"state.dollars == {_PRICE}"}],
    )
    await run.call("get_order")
    await run.call("charge", dollars=dollars)
    await run.request("POST", "/settlement")

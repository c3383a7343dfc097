"""The demo's scenarios. Each reports what it observed, and whether that is what its title claims."""

import asyncio
import secrets
from dataclasses import dataclass

from mcp import Client

from gateway.text import counted
from gateway.tools.demo.services import WRITES_PER_RUN, DemoServices, ToolAnswer, call_tool, connected, operator_request
from gateway.tools.demo.shop import Charge, Disconnect, Stall

_DOLLARS = 40
_CLIENT_TIMEOUT_SECONDS = 0.3
_RETRIED_ORDER = "1002"


@dataclass(frozen=True)
class ScenarioResult:
    title: str
    lines: list[tuple[str, str]]
    holds: bool


async def _charge(client: Client, order: str, run: str | None = None, meta: dict[str, str] | None = None) -> ToolAnswer:
    return await call_tool(client, run or f"order-{order}", "charge", {"order": order, "dollars": _DOLLARS}, meta)


def _charges_line(charges: list[Charge]) -> tuple[str, str]:
    return "shop's books", f"{counted(len(charges), 'charge')}, ${sum(charge.dollars for charge in charges)}"


async def _time_out_and_retry(services: DemoServices, url: str, order: str) -> tuple[list[tuple[str, str]], ToolAnswer]:
    stall = services.shop.faults[order] = Stall()
    async with connected(url) as client, asyncio.TaskGroup() as tasks:
        first = tasks.create_task(_charge(client, order))
        # The client's timeout runs from the commit, so that a slow machine tells the same story.
        await asyncio.wait([first, tasks.create_task(stall.committed.wait())], return_when=asyncio.FIRST_COMPLETED)
        try:
            heard = (await asyncio.wait_for(first, _CLIENT_TIMEOUT_SECONDS)).first_sentences()
        except TimeoutError:
            heard = "no reply, timed out"
        finally:
            stall.committed.set()
            stall.over.set()
        retry = await _charge(client, order)
    return [("call", heard), ("retry", retry.first_sentences())], retry


async def retry_directly(services: DemoServices) -> ScenarioResult:
    lines, _ = await _time_out_and_retry(services, services.shop_url, "1001")
    charges = services.shop.charges("1001")
    return ScenarioResult("Directly: the customer pays twice", [*lines, _charges_line(charges)], len(charges) == 2)


async def retry_through_the_gateway(services: DemoServices) -> ScenarioResult:
    lines, retry = await _time_out_and_retry(services, services.proxied_url, _RETRIED_ORDER)
    charges = services.shop.charges(_RETRIED_ORDER)
    return ScenarioResult(
        "Through Onceward: the retry gets the first call's result",
        [*lines, _charges_line(charges)],
        len(charges) == 1 and f"({charges[0].id})" in retry.first_sentences(),
    )


async def replay(services: DemoServices) -> ScenarioResult:
    async with connected(services.proxied_url) as client:
        again = await _charge(client, _RETRIED_ORDER)
    charges = services.shop.charges(_RETRIED_ORDER)
    return ScenarioResult(
        "The model repeats itself, and is told so",
        [*zip(("same call", "with a note"), again.texts, strict=False), _charges_line(charges)],
        len(charges) == 1 and again.verdict == "replayed" and len(again.texts) == 2,
    )


async def lost_reply(services: DemoServices) -> ScenarioResult:
    order = "1003"
    services.shop.faults[order] = Disconnect()
    async with connected(services.proxied_url) as client:
        first, retry = await _charge(client, order), await _charge(client, order)
    charges = services.shop.charges(order)
    return ScenarioResult(
        "The connection breaks: the gateway asks the shop what happened",
        [
            ("call", first.first_sentences(2)),
            ("retry", str(retry.verdict)),
            _charges_line(charges),
        ],
        len(charges) == 1 and retry.verdict == "replayed",
    )


async def approval(services: DemoServices) -> ScenarioResult:
    order = _RETRIED_ORDER
    async with connected(services.proxied_url) as client:
        held = await call_tool(client, f"refund-{order}", "refund", {"order": order})
        early, path = services.shop.refunds.count(order), f"/v1/approvals/{held.receipt['operation']}"
        shown = await operator_request(services, "GET", path)
        decision = {"decision": "approve", "digest": shown["digest"], "note": "The order is paid."}
        await operator_request(services, "POST", path, decision)
        retry = await call_tool(client, f"refund-{order}", "refund", {"order": order})
    state, refunds = shown["state"], services.shop.refunds.count(order)
    change = f"${state['dollars']} {state['status']} now, {shown['planned_change']['status']} afterwards"
    return ScenarioResult(
        "A refund waits for a person",
        [
            ("call", held.first_sentences()),
            ("approver", f"sees {change}, and approves"),
            ("retry", retry.first_sentences()),
            ("shop's books", f"{early} refunds before the approval, {refunds} after"),
        ],
        (held.verdict, early, retry.verdict, refunds) == ("approval_required", 0, "executed", 1),
    )


async def budget_stop(services: DemoServices) -> ScenarioResult:
    orders = [str(2001 + number) for number in range(2 * WRITES_PER_RUN)]
    answers = []
    async with connected(services.proxied_url) as client:
        for order in orders:
            answers.append(await _charge(client, order, run="runaway"))
            if answers[-1].verdict != "executed":
                break
    charges = services.shop.charges(*orders)
    return ScenarioResult(
        f"A runaway agent sets out to make {len(orders)} charges, and meets its budget",
        [(f"call {len(answers)}", answers[-1].first_sentences()), _charges_line(charges)],
        len(charges) == WRITES_PER_RUN and answers[-1].verdict == "budget_exhausted",
    )


async def trace(services: DemoServices) -> ScenarioResult:
    sent = secrets.token_hex(16)
    async with connected(services.proxied_url) as client:
        await _charge(client, "1004", meta={"traceparent": f"00-{sent}-{secrets.token_hex(8)}-01"})
    seen = [charge.traceparent.split("-")[1] for charge in services.shop.charges("1004") if charge.traceparent]
    return ScenarioResult(
        "One trace runs from the agent to the shop",
        [("agent sent", f"trace id {sent}"), ("shop saw", f"trace id {', '.join(seen)}" if seen else "no trace id")],
        seen == [sent],
    )


SCENARIOS = (retry_directly, retry_through_the_gateway, replay, lost_reply, approval, budget_stop, trace)

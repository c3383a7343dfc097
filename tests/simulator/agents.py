"""Callers that behave as agents and their frameworks do: they retry, race, hang up, reword and restart."""

import asyncio
from dataclasses import replace

from tests.simulator.calls import Errand, Request
from tests.simulator.hosts import Connection
from tests.simulator.tools import COUNT, PRINCIPALS, PROBE, TOOLS

_TRIES = 4


def errands(random, focus):
    """The choices are few, so that agents keep meeting each other's operations."""
    tools = random.sample([tool for tool in TOOLS if tool not in ("cancel", PROBE, COUNT)], random.randint(1, 3))
    tools, keyed = ([focus], 0.1) if focus else (tools, random.choice((0.1, 0.4, 0.9)))
    principals = PRINCIPALS[: random.randint(1, 2)]
    return [
        Errand(
            random.choice(principals),
            random.choice(tools),
            random.choice("ab"),
            run=random.choice((None, "r1", "r1", "r2")),
            **({random.choice(("key", "step")): random.choice(("n1", "n2"))} if random.random() < keyed else {}),
        )
        for _ in range(random.randint(2, 5))
    ]


async def work(world, pool):
    random = world.random
    while world.faults.active:
        errand = random.choice(pool)
        if random.random() < 0.4:
            # New work, or most calls would soon be replays.
            new = f"n{len(world.requests)}"
            change = {"wording": 10 * len(world.requests)} if errand.compared else {"item": new}
            errand = replace(errand, **change, key=errand.key and new, step=errand.step and new)
            pool[random.randrange(len(pool))] = errand
        answer = await pursue(world, errand)
        if errand.tool == "build" and random.random() < 0.6:
            await pursue(world, errand)
        if errand.tool == "book" and answer and answer.made and random.random() < 0.6:
            canceller = random.choice((errand.principal, errand.principal, *PRINCIPALS))
            await pursue(world, Errand(canceller, "cancel", answer.made, run=errand.run))
        await asyncio.sleep(random.uniform(0, 1 if errand.compared else 4))


async def pursue(world, errand):
    """Calls until there is a result or the agent gives up. Returns the last answer, if there was one."""
    random, faults, answer = world.random, world.faults, None
    for _ in range(_TRIES):
        if faults.strikes("caller retries at once", errand.principal):
            world.spawn(call(world, errand))
        answer = await call(world, errand)
        if answer and answer.request_state:
            errand = replace(errand, request_state=answer.request_state)
            continue
        if answer and "confirm" in answer.receipt and random.random() < 0.7:
            errand = _confirmed(world, errand, answer.receipt)
            continue
        done = answer and (answer.made or answer.seen_applied)
        finished = done or (answer and (answer.receipt.get("retry") == "never" or errand.effect == "read"))
        if done and errand.token and faults.strikes("token is used again", errand.principal):
            errand = replace(errand, run=random.choice((errand.run, f"r{len(world.requests)}")))
            continue
        if finished or not faults.active:
            break
        await asyncio.sleep(random.choice((0, 0.05, 0.5, 1.5)))
        if faults.strikes("caller rewords", errand.principal):
            errand = replace(errand, wording=errand.wording + 1, request_state=None, token=None, repeats=None)
        elif faults.strikes("agent restarts", errand.principal):
            key = errand.key and random.choice((errand.key, errand.key if errand.token else f"k{len(world.requests)}"))
            errand = replace(errand, run=f"r{len(world.requests)}", key=key, request_state=None)
    return answer


def _confirmed(world, errand, receipt):
    earlier = world.history.operations[receipt["operation"]]
    errand = replace(earlier.errand, run=errand.run, request_state=None, token=receipt["confirm"], repeats=earlier)
    if world.faults.strikes("token is used by another", errand.principal):
        world.spawn(call(world, replace(errand, principal=next(it for it in PRINCIPALS if it != errand.principal))))
    return errand


async def call(world, errand):
    """None if no answer came."""
    random, faults = world.random, world.faults
    host = await world.any_host()
    request = Request(len(world.requests) + 1, errand, world.clock.travelled)
    world.requests[request.id] = request
    world.note(request, f"{errand} -> {host.name}")
    world.oracle.calling(request)
    connection = Connection(world, host, errand.principal, *request.on_the_wire(), request)
    cancels = faults.strikes("caller cancels", request)
    if not (cancels or faults.strikes("caller hangs up", request)):
        return await connection.answer
    await asyncio.wait([connection.answer], timeout=random.choice((0.001, 0.01, 0.1, 1)))
    if connection.answer.done():
        return connection.answer.result()
    world.note(request, "is given up")
    if cancels:
        notice = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": request.id}}
        Connection(world, await world.any_host(), errand.principal, notice, {})
    else:
        connection.hang_up()
    return None

"""The model upstream's read tools, which are late, stale or broken, but right once `absent_after` has passed."""

import asyncio
from dataclasses import dataclass

from gateway.upstreams.transport import MaybeSent
from tests.simulator.calls import Attempt
from tests.simulator.tools import KEY, PROBE, TIMEOUT_SECONDS

_ERROR = {"structuredContent": {"found": False}, "content": [], "isError": True}
_NONSENSE = ({}, {"content": [{"type": "text", "text": "<html>"}]}, {"structuredContent": {"found": "false"}}, _ERROR)


@dataclass(frozen=True)
class Entry:
    attempt: Attempt
    shows_at: float


async def answer(world, host, tool, arguments):
    """Raises MaybeSent."""
    random, strikes = world.random, world.faults.strikes
    await asyncio.sleep(random.choice((0.002, 0.01, 0.2)))
    if strikes("probe fails", host.name):
        # Often for longer than `absent_after`, which is when a failure could be mistaken for an absence.
        world.probes_down_until = world.scheduler.now + random.choice((0, 6))
    if world.scheduler.now <= world.probes_down_until:
        await asyncio.sleep(random.choice((0, 0, 2 * TIMEOUT_SECONDS)))
        raise MaybeSent("the connection was reset")
    if strikes("probe talks nonsense", host.name):
        # To a comparison any result is a state, so nonsense in one would be a server that lies.
        return random.choice(_NONSENSE) if tool == PROBE else _ERROR
    state = _find(world, arguments[KEY]) if tool == PROBE else _count(world, arguments["item"])
    world.note(host.name, f"probes {arguments}: {state}")
    stale = strikes("probe's answer is stale", host.name)
    await asyncio.sleep(random.uniform(0.5, TIMEOUT_SECONDS) if stale else 0.002)
    return {"structuredContent": state}


def _find(world, key):
    if key in world.books:
        return {"found": _shows(world, world.books[key])}
    _clear(attempt for attempt in world.attempts if attempt.operation.key == key)
    return {"found": False}


def _count(world, item):
    _clear(it for it in world.attempts if it.errand.compared and it.errand.item == item and not it.applied)
    return {"units": sum(_shows(world, entry) for entry in world.shelves.get(item, ()))}


def _shows(world, entry):
    shows = world.scheduler.now >= entry.shows_at or entry.attempt.overdue()
    world.seen["effect hidden from a probe"] += not shows
    return shows


def _clear(attempts):
    for attempt in attempts:
        attempt.cleared |= attempt.overdue()

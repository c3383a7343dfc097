"""The model upstream's read tool, which is late, stale or broken, but right once `absent_after` has passed."""

import asyncio
from dataclasses import dataclass

from gateway.upstreams.transport import MaybeSent
from tests.simulator.calls import Request
from tests.simulator.tools import TIMEOUT_SECONDS

_NONSENSE = (
    {},
    {"content": [{"type": "text", "text": "<html>"}]},
    {"structuredContent": {"found": "false"}},
    {"structuredContent": {"found": False}, "content": [], "isError": True},
)


@dataclass(frozen=True)
class Entry:
    request: Request
    shows_at: float


async def answer(world, host, key):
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
        return random.choice(_NONSENSE)
    entry = world.books.get(key)
    found = entry is not None and (world.scheduler.now >= entry.shows_at or entry.request.overdue())
    world.note(host.name, f"probes {key}: {'found' if found else 'not found'}")
    if entry is None:
        for request in world.history.operations[key].requests:
            request.cleared |= request.overdue()
    elif not found:
        world.seen["effect hidden from a probe"] += 1
    stale = strikes("probe's answer is stale", host.name)
    await asyncio.sleep(random.uniform(0.5, TIMEOUT_SECONDS) if stale else 0.002)
    return {"structuredContent": {"found": found}}

"""Writes certificates of the latest format, for every later release to verify. Never change an old one."""

import asyncio
from pathlib import Path

from gateway.runs.envelopes import FORMAT
from tests.support.commands import onceward
from tests.support.gateways import scratch_gateways
from tests.support.shop import TRIP, open_shop
from tests.support.trip import declare, travel
from tests.support.upstream import lose_request


async def write(target):
    target.mkdir(parents=True)
    async with scratch_gateways() as (gateways, upstream):
        open_shop(upstream)
        agent = await gateways.start(TRIP)
        await declare(agent, run="complete"), await travel(agent, run="complete")
        upstream.next("print", lose_request)
        await agent.call("print", run="incomplete")
        for run in ("complete", "incomplete"):
            await onceward("runs", "certify", run, "-o", target / f"{run}.json", gateway=agent)
        (target / "keys.json").write_text((await onceward("certificate", "keys", gateway=agent)).stdout)


if __name__ == "__main__":
    asyncio.run(write(Path(__file__).parent / "specimens" / str(FORMAT)))

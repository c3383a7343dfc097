"""Plays the episodes under one set-up, and gathers what happened in each."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp

from bench import gateways
from bench.checks import expect
from bench.faults import on_call, setups, shop, world
from bench.faults.agents import Agent
from bench.faults.episodes import Episode, clean_pass
from bench.faults.setups import Setup, Stage
from bench.faults.verdicts import Played, Score
from bench.gateways import Gateway

_BEGUN_AT_ONCE = 2
"""Episodes mostly wait, so many run together. They begin only as fast as first calls are answered, or the benchmark
would measure an overloaded machine."""
_SETTLE_SECONDS = 20
_LOOK_SECONDS = 1


async def run(setup: Setup, episodes: Sequence[Episode], folder: Path) -> list[Played]:
    """Raises Invalid."""
    async with (
        world.serving() as shop_world,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2)) as http,
        setups.staged(setup, shop_world, folder, lambda stage: _play_all(setup, stage, clean_pass(), http)) as stage,
    ):
        played = await _play_all(setup, stage, episodes, http)
        if stage.gateway:
            await _note_open_operations(played, stage.gateway, http)
            await _free_stuck_agents(played, stage, stage.gateway, http)
            expect(f"errors in the log under {setup}", gateways.logged(stage.gateway.log, level="error"), [])
    return played


async def _play_all(
    setup: Setup, stage: Stage, episodes: Sequence[Episode], http: aiohttp.ClientSession
) -> list[Played]:
    room = asyncio.Semaphore(_BEGUN_AT_ONCE)

    async def play(episode: Episode) -> Played:
        agent = Agent(http, stage.url(episode.server), episode)
        async with asyncio.TaskGroup() as tasks, room:
            tasks.create_task(agent.work())
            await agent.has_begun.wait()
        count = stage.world.accounts[episode.customer].final_count()
        absent_after = stage.absent_after.get((episode.server, shop.task(episode)[1].tool))
        return Played(setup, agent, count, stage.world.arrivals[episode.customer], absent_after)

    stage.world.open_accounts(episodes)
    return await asyncio.gather(*map(play, episodes))


async def _note_open_operations(played: Sequence[Played], gateway: Gateway, http: aiohttp.ClientSession) -> None:
    """Gives the gateway time to settle by itself what it has promised to."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    by_customer = {it.episode.customer: it for it in played}
    customers: dict[str, str] = {}
    while True:
        for it in played:
            it.open_operations.clear()
        for operation in await _open_operations(gateway, http):
            if operation["id"] not in customers:
                shown = await _get(gateway, http, f"operations/{operation['id']}")
                customers[operation["id"]] = shop.customer_in(shown["arguments"])
            by_customer[customers[operation["id"]]].open_operations.append(operation["id"])
        if time.monotonic() > deadline or not any(it.open_operations and it.is_promised for it in played):
            return
        await asyncio.sleep(_LOOK_SECONDS)


async def _open_operations(gateway: Gateway, http: aiohttp.ClientSession) -> list[dict[str, Any]]:
    """Those that the operator's inbox lists, or soon will."""
    page = await _get(gateway, http, "operations", limit="1000")
    operations = page["items"]
    while page["next"]:
        page = await _get(gateway, http, "operations", limit="1000", cursor=page["next"])
        operations += page["items"]
    return [it for it in operations if it["state"] in ("sent", "unknown") or it["check"] == "contradicted"]


async def _get(gateway: Gateway, http: aiohttp.ClientSession, path: str, **query: str) -> Any:
    url = f"{gateway.origin}/v1/{path}"
    async with http.get(url, params=query, headers=gateway.operator, raise_for_status=True) as reply:
        return await reply.json()


async def _free_stuck_agents(
    played: Sequence[Played], stage: Stage, gateway: Gateway, http: aiohttp.ClientSession
) -> None:
    """The episodes have been scored by now, so this changes no figure."""
    room = asyncio.Semaphore(_BEGUN_AT_ONCE)

    async def free(it: Played) -> None:
        async with room:
            it.not_freed = await on_call.free(it.agent, stage.world.accounts[it.episode.customer], gateway, http)

    stuck = (it for it in played if not it.agent.finished and it.score is not Score.DUPLICATED)
    await asyncio.gather(*(free(it) for it in stuck if it.setup is Setup.INIT))

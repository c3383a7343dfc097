"""What stands between the agents and the shop: nothing, or a real gateway whose file was made in one of three ways."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path

from bench import gateways
from bench.faults import shop
from bench.faults.episodes import LAG_SECONDS, SERVERS, Server
from bench.faults.world import World
from bench.gateways import Gateway
from gateway.config.load import load_file
from gateway.times import SECOND


class Setup(StrEnum):
    NONE = auto()
    INIT = auto()
    SUGGEST = auto()
    WRITTEN = auto()


@dataclass(frozen=True)
class Stage:
    world: World
    gateway: Gateway | None = None
    absent_after: Mapping[tuple[Server, str], float] = field(default_factory=dict)
    """In seconds, for each write whose probe can find it absent."""

    def url(self, server: Server) -> str:
        return f"{self.gateway.origin}/mcp/{server.name}" if self.gateway else self.world.url(server)


@contextlib.asynccontextmanager
async def staged(
    setup: Setup, world: World, folder: Path, clean_pass: Callable[[Stage], Awaitable[object]]
) -> AsyncGenerator[Stage]:
    """Raises Invalid if a command fails."""
    if setup is Setup.NONE:
        yield Stage(world)
        return
    folder.mkdir(parents=True)
    config = folder / "onceward.yaml"
    if setup is Setup.WRITTEN:
        upstreams = {it.name: {"url": world.url(it), "tools": shop.written_policy(it)} for it in SERVERS}
        config.write_text(json.dumps({"upstreams": upstreams}))
    else:
        client = folder / "mcp.json"
        client.write_text(json.dumps({"mcpServers": {it.name: {"url": world.url(it)} for it in SERVERS}}))
        await gateways.command(["init", "--from", str(client), "-o", str(config)], folder / "init.log")
    if setup is Setup.SUGGEST:
        async with gateways.serving_file(config, folder / "clean-pass.log", forked=True) as gateway:
            await clean_pass(Stage(world, gateway))
            # A person does not run the next command in the very second of the last write.
            await asyncio.sleep(5 * LAG_SECONDS)
            suggest = ["policy", "suggest", "--write", "-c", str(config)]
            await gateways.command(suggest, folder / "suggest.log", gateway)
    async with gateways.serving_file(config, folder / "serve.log", forked=True) as gateway:
        yield Stage(world, gateway, _absent_after(config))


def _absent_after(config: Path) -> dict[tuple[Server, str], float]:
    upstreams = load_file(config).upstreams
    rules = {(it, tool): upstreams[it.name].policy.rule_for(tool) for it in SERVERS for tool in shop.READ_OF}
    return {place: wait / SECOND for place, rule in rules.items() if rule.verify and (wait := rule.verify.absent_after)}

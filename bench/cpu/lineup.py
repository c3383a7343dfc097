"""Starts each set-up that is measured."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import proxies, rivals, tools
from bench.cpu import delay
from bench.cpu.connect import through_connect
from bench.cpu.rows import Setup
from bench.postgres import PostgresServer
from bench.proxies import Proxy
from bench.upstream import Upstream

_BUDGETS = {"budgets": {"run": {"calls": 10**9, "tokens": 10**12}}}
_VERIFY = {"tool": tools.PROBE_TOOL, "args": {"wanted": "args.item"}, "applied": "state.found"}
_PROBED = {tools.PROBE_TOOL: "read", tools.WRITE_TOOL: {"effect": "once", "verify": _VERIFY}}


async def start(
    stack: contextlib.AsyncExitStack, setups: Iterable[Setup], upstream: Upstream, folder: Path
) -> dict[Setup, Proxy]:
    """Raises Invalid."""
    onceward = partial(proxies.onceward, upstream, folder)
    starters: dict[Setup, Callable[[], contextlib.AbstractAsyncContextManager[Proxy]]] = {
        Setup.HTTP: partial(onceward, "http"),
        Setup.STDIO: partial(onceward, "stdio", stdio=True),
        Setup.CONNECT: partial(through_connect, folder),
        Setup.POSTGRES: partial(_on_postgres, upstream, folder),
        Setup.DISTANT: partial(_on_distant_postgres, upstream, folder),
        Setup.COLLECTOR: partial(onceward, "collector", export_spans=True),
        Setup.PROBE: partial(_probing, upstream, folder),
        Setup.BUDGET: partial(onceward, "budget", settings=_BUDGETS),
        Setup.LARGE: partial(onceward, "large"),
        Setup.SUPERGATEWAY: partial(rivals.supergateway, folder),
        Setup.FASTMCP_TUNED: partial(rivals.fastmcp, upstream, folder, tuned=True),
        Setup.FASTMCP: partial(rivals.fastmcp, upstream, folder, tuned=False),
        Setup.NGINX: partial(rivals.nginx, upstream, folder),
        Setup.DIRECT: lambda: contextlib.nullcontext(proxies.direct(upstream)),
    }
    return {it: replace(await stack.enter_async_context(starters[it]()), name=it) for it in dict.fromkeys(setups)}


def install(setups: Iterable[Setup]) -> None:
    """Downloads what these need, which cannot be done once there is no network. Raises Invalid."""
    installers = {
        Setup.SUPERGATEWAY: rivals.installed_supergateway,
        Setup.FASTMCP_TUNED: rivals.installed_fastmcp,
        Setup.FASTMCP: rivals.installed_fastmcp,
        Setup.NGINX: rivals.installed_nginx,
    }
    for setup in installers.keys() & setups:
        installers[setup]()


@contextlib.asynccontextmanager
async def _on_postgres(upstream: Upstream, folder: Path) -> AsyncGenerator[Proxy]:
    with PostgresServer() as server:
        async with proxies.onceward(upstream, folder, "postgres", settings={"ledger": server.new_database()}) as proxy:
            yield proxy


@contextlib.asynccontextmanager
async def _on_distant_postgres(upstream: Upstream, folder: Path) -> AsyncGenerator[Proxy]:
    with PostgresServer() as server:
        async with delay.relaying(server.port) as relay:
            settings = {"ledger": relay.url("postgres")}
            async with proxies.onceward(upstream, folder, "distant", settings=settings) as proxy:
                yield replace(proxy, ledger_counts=relay.counts)


@contextlib.asynccontextmanager
async def _probing(upstream: Upstream, folder: Path) -> AsyncGenerator[Proxy]:
    async with proxies.onceward(upstream, folder, "probe", rules=_PROBED) as proxy:
        yield replace(proxy, probes=upstream.take_probes)

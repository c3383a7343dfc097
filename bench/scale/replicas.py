"""Durable writes through one, two and three gateways on one PostgreSQL ledger."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import aiohttp

from bench import calls
from bench.cpu.measure import Cell, Sample, measure
from bench.cpu.rows import FEW
from bench.cpu.scenarios import WRITE
from bench.figures import in_turn
from bench.gateways import Gateway
from bench.processes import cpu_seconds
from bench.proxies import Proxy, RunAudit
from bench.scale import storage
from bench.upstream import Upstream

MOST = 3
# Calls go to the runs in turn, and to the replicas in turn. So with a multiple of 6 runs, each keeps to one replica.
SCENARIOS = (replace(WRITE, name="one, on all replicas"), replace(WRITE, name="96, each on one replica", runs=96))

Samples = dict[tuple[int, str], list[Sample]]
"""By the number of replicas and the scenario's name. `ledger_counts` has the CPU µs of the database's processes."""

_SAMPLE_SECONDS = 2
_WARMING_CALLS = 100


async def measure_replicas(
    first: Gateway,
    start_another: Callable[[int], contextlib.AbstractAsyncContextManager[Gateway]],
    url: str,
    upstream: Upstream,
    rounds: int,
    most_calls: int,
) -> Samples:
    """Raises Invalid."""
    samples: Samples = {}
    running = [first]
    async with contextlib.AsyncExitStack() as stack:
        http = await stack.enter_async_context(aiohttp.ClientSession(headers=calls.headers(WRITE.tool)))
        for count in range(1, MOST + 1):
            print(f"replicas: {count} of {MOST}", file=sys.stderr)
            if count > 1:
                running.append(await stack.enter_async_context(start_another(count)))
            cells = [Cell(_balanced(tuple(running), http, url, upstream), it, FEW) for it in SCENARIOS]
            await measure(cells[0], min(most_calls, _WARMING_CALLS), _SAMPLE_SECONDS)
            for number in range(rounds):
                for cell in in_turn(cells, number):
                    sample = await measure(cell, most_calls, _SAMPLE_SECONDS, earlier_calls=cell.scenario.runs)
                    samples.setdefault((count, cell.scenario.name), []).append(sample)
    return samples


def _balanced(gateways: tuple[Gateway, ...], http: aiohttp.ClientSession, url: str, upstream: Upstream) -> Proxy:
    async def send(item: str, request: bytes) -> tuple[int, bytes]:
        gateway = gateways[int(item.rpartition("-")[2]) % len(gateways)]
        async with http.post(gateway.url, data=request) as response:
            return response.status, await response.read()

    async def database_cpu() -> Counter[str]:
        return Counter({str(pid): round(cpu_seconds(pid) * 1e6) for pid in storage.server_pids(url)})

    pids, audit = tuple(it.process.pid for it in gateways), RunAudit(gateways[0].origin, gateways[0].token)
    return Proxy("Onceward", "", pids, upstream.take_arrivals, audit.check, send=send, ledger_counts=database_cpu)

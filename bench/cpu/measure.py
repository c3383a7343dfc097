"""Drives a proxy with calls, checks that it did the work, and takes its CPU time, latency and memory."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field

import aiohttp

from bench import calls
from bench.checks import Invalid, expect
from bench.cpu import scenarios
from bench.cpu.scenarios import Scenario
from bench.processes import cpu_seconds_at_rest, resident_bytes
from bench.proxies import UNNAMED, Proxy, Send, Work

_ANSWER_SECONDS = 120

_Call = tuple[str, str]
"""Its run and its item."""


@dataclass(frozen=True)
class Cell:
    proxy: Proxy
    scenario: Scenario
    connections: int


@dataclass(frozen=True)
class Sample:
    calls: int
    seconds: float
    cpu_seconds: float
    p50: float = 0
    p99: float = 0
    resident: int = 0
    ledger_counts: Counter[str] = field(default_factory=Counter)

    @property
    def calls_per_second(self) -> float:
        return self.calls / self.seconds

    @property
    def microseconds_per_call(self) -> float:
        return self.cpu_seconds / self.calls * 1e6


async def measure(cell: Cell, most_calls: int, most_seconds: float, *, earlier_calls: int = 0) -> Sample:
    """One sample, in runs of its own, which first get `earlier_calls`. Raises Invalid."""
    name, scenario, proxy = f"bench-{secrets.token_hex(8)}", cell.scenario, cell.proxy
    fresh = ((f"{name}-{number % scenario.runs}", f"{name}-item-{number}") for number in itertools.count())
    proxy.arrivals()
    async with contextlib.nullcontext(proxy.send) if proxy.send else _over_http(cell) as send:
        # Connections are opened, on both sides of the proxy, before the clock starts.
        warming = itertools.islice(fresh, max(2 * cell.connections, earlier_calls))
        before = await _drive(send, cell, warming, float("inf"))
        wanted: Iterator[_Call] = itertools.islice(fresh, most_calls)
        if scenario.replays:
            before |= (first := await _drive(send, cell, wanted, most_seconds))
            wanted = iter(first)
        cpu_before = await cpu_seconds_at_rest(proxy.pids)
        counts_before, began = await proxy.ledger_counts(), time.monotonic()
        timed = await _drive(send, cell, wanted, most_seconds, replayed=scenario.replays)
        seconds, resident = time.monotonic() - began, resident_bytes(proxy.pids)
        cpu_seconds = await cpu_seconds_at_rest(proxy.pids) - cpu_before
        counts = await proxy.ledger_counts() - counts_before
    sent, arrived = Counter(item for _, item in before | timed), proxy.arrivals()
    expect("calls that never reached the upstream", (sent - arrived).total(), 0)
    expect("extra calls at the upstream", (arrived - sent).total(), 0)
    if proxy.probes:
        expect("writes that no probe asked about", (sent - proxy.probes()).total(), 0)
    if proxy.audit:
        runs = Counter(run if scenario.named else UNNAMED for run, _ in (*before, *timed))
        await proxy.audit(Work(runs, len(sent) if scenario.writes else 0, len(timed) if scenario.replays else 0))
    waits = sorted(timed.values())
    p50, p99 = waits[len(waits) // 2], waits[len(waits) * 99 // 100]
    return Sample(len(timed), seconds, cpu_seconds, p50, p99, resident, counts)


@contextlib.asynccontextmanager
async def _over_http(cell: Cell) -> AsyncGenerator[Send]:
    async def send(_: str, request: bytes) -> tuple[int, bytes]:
        async with http.post(cell.proxy.url, data=request) as response:
            return response.status, await response.read()

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=cell.connections),
        headers=calls.headers(cell.scenario.tool, legacy=cell.scenario.legacy, session=cell.proxy.session),
        timeout=aiohttp.ClientTimeout(total=_ANSWER_SECONDS),
    ) as http:
        yield send


async def _drive(
    send: Send, cell: Cell, wanted: Iterator[_Call], most_seconds: float, *, replayed: bool = False
) -> dict[_Call, float]:
    """Each connection makes one call after another. Gives the seconds that each took."""
    waits: dict[_Call, float] = {}
    deadline = time.monotonic() + most_seconds

    async def connection() -> None:
        for run, item in wanted:
            request, began = scenarios.request(cell.scenario, run, item), time.monotonic()
            status, body = await send(item, request)
            waits[run, item] = time.monotonic() - began
            scenarios.check_answer(cell.scenario, item, status, body, replayed=replayed)
            if time.monotonic() >= deadline:
                return

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(cell.connections):
                tasks.create_task(connection())
    except* (Invalid, aiohttp.ClientError, TimeoutError) as errors:
        error = errors.exceptions[0]
        raise Invalid(
            f"{cell.proxy.name}: {error if isinstance(error, Invalid) else f'a call got no answer: {error!r}'}"
        ) from None
    return waits

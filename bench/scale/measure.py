"""Sets up a small ledger and a large one, and samples each request on both in turn."""

import contextlib
import sys
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import aiohttp

from bench import gateways, intents, proxies, upstream
from bench.figures import in_turn
from bench.gateways import Gateway
from bench.postgres import PostgresServer
from bench.processes import cpu_seconds_at_rest
from bench.scale import pages, replicas, requests, seed, storage

SQLITE, POSTGRES = DATABASES = ("sqlite", "postgres")

_STARTS = 3
_WARMING_CALLS = 20
_SAMPLE_SECONDS = 2
# Writes that are made many at once need a larger sample.
_WRITES_PER_REQUEST = 20


@dataclass(frozen=True)
class Sample:
    latency: float
    """The median, in milliseconds."""
    cpu: float
    """Milliseconds for each request, in the gateway and the database together."""


@dataclass
class Measured:
    """One ledger's figures."""

    operations: int
    stored_bytes: int
    start_seconds: list[float] = field(default_factory=list)
    samples: dict[str, list[Sample]] = field(default_factory=dict)
    plans: dict[str, list[str]] = field(default_factory=dict)
    pages: dict[str, list[Sample]] = field(default_factory=dict)
    by_replicas: replicas.Samples = field(default_factory=dict)


async def measure(
    database: str, sizes: Sequence[int], rounds: int, calls: int, folder: Path, starts: int = _STARTS
) -> list[Measured]:
    """Raises Invalid."""
    async with contextlib.AsyncExitStack() as stack:
        server = await stack.enter_async_context(upstream.serving())
        ledgers = [
            await stack.enter_async_context(_filled(database, size, server.url, folder, starts)) for size in sizes
        ]
        http = await stack.enter_async_context(aiohttp.ClientSession())
        cells = [(name, ledger) for name in requests.NAMES for ledger in ledgers]
        for name, (url, gateway, measured) in cells:
            await _sample(requests.prepared(name, http, gateway, measured.operations), _WARMING_CALLS, gateway, url)
        for number in range(rounds):
            print(f"{database}: round {number + 1} of {rounds}", file=sys.stderr)
            for name, (url, gateway, measured) in in_turn(cells, number):
                sample = await _sample(requests.prepared(name, http, gateway, measured.operations), calls, gateway, url)
                measured.samples.setdefault(name, []).append(sample)
        await _measure_pages(ledgers, rounds, calls)
        for url, _, measured in ledgers:
            for name, listing in requests.LISTINGS.items():
                measured.plans[name] = storage.plan(url, listing.filters, requests.PAGE + 1)
        if database == POSTGRES:
            url, gateway, measured = ledgers[-1]
            measured.by_replicas = await replicas.measure_replicas(
                gateway,
                lambda number: gateways.serving(_settings(url, server.url), folder, f"replica-{number}"),
                url,
                server,
                rounds,
                most_calls=_WRITES_PER_REQUEST * calls,
            )
        return [measured for _, _, measured in ledgers]


async def _measure_pages(ledgers: Sequence[tuple[str, Gateway, Measured]], rounds: int, calls: int) -> None:
    async with contextlib.AsyncExitStack() as stack:
        browsers = [await stack.enter_async_context(pages.signed_in(it[1], it[2].operations)) for it in ledgers]
        cells = [
            (name, browser.prepared(name), ledger)
            for name in pages.NAMES
            for browser, ledger in zip(browsers, ledgers, strict=True)
        ]
        for _, load, _ in cells:
            await load(0)
        for number in range(rounds):
            print(f"the console: round {number + 1} of {rounds}", file=sys.stderr)
            for name, load, (url, gateway, measured) in in_turn(cells, number):
                measured.pages.setdefault(name, []).append(await _sample(load, max(calls // 4, 1), gateway, url))


def _settings(url: str, upstream_url: str) -> dict[str, object]:
    tools = intents.POLICY | pages.POLICY | proxies.RULES
    return {"ledger": url, "upstreams": {"shop": {"url": upstream_url, "tools": tools}}}


@contextlib.asynccontextmanager
async def _filled(
    database: str, size: int, upstream_url: str, folder: Path, starts: int
) -> AsyncGenerator[tuple[str, Gateway, Measured]]:
    """A ledger's URL, its gateway, and what is known of it so far."""
    print(f"{database}: filling a ledger with {size:,} operations", file=sys.stderr)
    async with contextlib.AsyncExitStack() as stack:
        # A server for each ledger, so that the large one does not push the small one out of its buffers.
        postgres = stack.enter_context(PostgresServer()) if database == POSTGRES else None
        url = postgres.new_database() if postgres else f"sqlite:///{folder}/{size}.db"
        settings = _settings(url, upstream_url)

        def serving() -> contextlib.AbstractAsyncContextManager[Gateway]:
            return gateways.serving(settings, folder, f"{database}-{size}", gateways.keeping_bytecode(folder))

        async with gateways.serving(settings, folder, f"{database}-{size}-seed", forked=True) as gateway:
            await seed.write(gateway)
        began = time.monotonic()
        await storage.fill(url, size)
        await storage.count_hours(url)
        print(f"{database}: filled in {time.monotonic() - began:.0f} s", file=sys.stderr)
        measured = Measured(size, storage.stored_bytes(url))
        for _ in range(starts - 1):
            async with serving() as gateway:
                measured.start_seconds.append(gateway.start_seconds)
        async with serving() as gateway:
            measured.start_seconds.append(gateway.start_seconds)
            yield url, gateway, measured


async def _sample(request: requests.Request, most_calls: int, gateway: Gateway, url: str) -> Sample:
    pids = [gateway.process.pid, *storage.server_pids(url)]
    latencies: list[float] = []
    cpu_before, deadline = await cpu_seconds_at_rest(pids), time.monotonic() + _SAMPLE_SECONDS
    while not latencies or (len(latencies) < most_calls and time.monotonic() < deadline):
        began = time.monotonic()
        await request(len(latencies))
        latencies.append(time.monotonic() - began)
    cpu = await cpu_seconds_at_rest(pids) - cpu_before
    return Sample(1000 * median(latencies), 1000 * cpu / len(latencies))

"""One set-up, from its start through the faults to its audit."""

import asyncio
import contextlib
import random
import sys
import time
from collections import Counter
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from bench.chaos import audit, faults, policies, relay, replicas, upstream
from bench.chaos.clients import Clients, Told
from bench.chaos.faults import Stage, until
from bench.chaos.replicas import Replica
from bench.chaos.schedule import Fault, schedule
from bench.checks import Invalid
from bench.postgres import PostgresServer
from gateway.db.tables.gateways import LEASE

POSTGRES, SQLITE, NO_GATEWAY = SETUPS = ("postgres", "sqlite", "none")

_DOORS = {POSTGRES: 3, SQLITE: 1, NO_GATEWAY: 3}
_START_SECONDS = 120
_SETTLE_SECONDS = 3 * LEASE // 1000
_STALL_SECONDS = 300


@dataclass(frozen=True)
class Load:
    operations: int
    kills: int
    clients: int
    seed: int


@dataclass(frozen=True)
class Trial:
    setup: str
    operations: int
    seconds: float
    calls: int
    retries: Counter[str]
    told: Counter[Told]
    faults: Counter[Fault]
    in_flight_at_kills: list[int]
    effects: int
    duplicates: int
    findings: audit.Findings | None
    """None with no gateway, where there is no ledger to audit."""
    oddities: list[str]
    """Errors that a gateway logged, and answers that no caller should end with."""
    policy: str = policies.ONCE
    errors: int = 0
    """Writes that the upstream answered with a tool error."""

    @property
    def name(self) -> str:
        return name_of(self.setup, self.policy)


def name_of(setup: str, policy: str) -> str:
    return setup if policy == policies.ONCE else f"{setup}-{policy}"


async def run(setup: str, policy: str, load: Load, folder: Path) -> Trial:
    """Raises Invalid."""
    folder.mkdir(parents=True)
    books, began = folder / "books", time.monotonic()
    async with (
        _staged(setup, policy, folder, books, load.seed) as (stage, ledger),
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()) as http,
    ):
        settles = policy != policies.ONCE
        clients = Clients(http, lambda: _open_doors(stage), load.clients, load.seed, errors_settle=settles)
        await _storm(stage, clients, load.operations, schedule(load.operations, load.kills, load.seed))
        await _settle(stage, ledger)
        if not settles:
            await clients.ask_again()
            await _settle(stage, ledger)
        # While the gateways still run: a clean stop would tidy up what they should have recovered by now.
        entries = await asyncio.to_thread(audit.read_ledger, ledger) if ledger else None
    effects, answers = upstream.read_books(books), clients.answers
    expected = (Told.RESULT, Told.UNKNOWN, Told.APPLIED if policy in policies.PROBING else Told.ERROR)
    odd = [f"{item} got {it.told}: {it.text}" for item, it in answers.items() if it.told not in expected]
    return Trial(
        setup=setup,
        operations=len(answers),
        seconds=time.monotonic() - began,
        calls=clients.calls,
        retries=clients.retries,
        told=Counter(answer.told for answer in answers.values()),
        faults=stage.done + Counter({Fault.LOST_COMMIT: stage.relay.lost if stage.relay else 0}),
        in_flight_at_kills=stage.in_flight_at_kills,
        effects=sum(map(len, effects.values())),
        duplicates=len(audit.duplicates(effects)),
        findings=None if entries is None else audit.audit(effects, answers, entries),
        oddities=replicas.logged_errors(folder) + odd,
        policy=policy,
        errors=stage.upstream.errors,
    )


@contextlib.asynccontextmanager
async def _staged(
    setup: str, policy: str, folder: Path, books: Path, seed: int
) -> AsyncGenerator[tuple[Stage, str | None]]:
    """Gives the ledger's URL too."""
    async with contextlib.AsyncExitStack() as stack:
        server = await stack.enter_async_context(upstream.serving(books, seed))
        stage = Stage(server, _DOORS[setup], random.Random(f"faults/{seed}"))
        ledger = url = f"sqlite:///{folder.absolute()}/ledger.db" if setup == SQLITE else None
        if setup == POSTGRES:
            stage.postgres = stack.enter_context(PostgresServer())
            stage.relay = await stack.enter_async_context(relay.relaying(stage.postgres.port))
            ledger = stage.postgres.new_database()
            url = ledger.replace("@", f"@127.0.0.1:{stage.relay.port},")
        # These callers repeat themselves on purpose, and each must get to a final answer.
        shared = {"ledger": url, "loops": False}
        stage.replicas = [
            Replica(door, {**shared, "upstreams": {"shop": {"url": server.url(door), "tools": policies.tools(policy)}}})
            for door in range(stage.doors)
            if url
        ]
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        for replica in stage.replicas:
            stack.callback(tasks.create_task(replicas.keep_running(replica, folder)).cancel)
        await _all_up(stage)
        yield stage, ledger


def _open_doors(stage: Stage) -> dict[int, str]:
    """A paused replica is among them: nothing has told the clients that it will not answer."""
    if not stage.replicas:
        return {door: stage.upstream.url(door) for door in range(stage.doors)}
    return {replica.door: replica.gateway.url for replica in stage.replicas if replica.gateway}


async def _all_up(stage: Stage) -> None:
    if not await until(lambda: len(_open_doors(stage)) == stage.doors, _START_SECONDS):
        raise Invalid(f"the gateways were not all serving after {_START_SECONDS} seconds")


async def _storm(stage: Stage, clients: Clients, operations: int, planned: list[tuple[int, Fault]]) -> None:
    """Faults overlap: each is begun when its turn comes, whether or not the last is over."""

    async def reach(position: int) -> None:
        if not await until(lambda: clients.begun >= position, _STALL_SECONDS):
            raise Invalid(f"the clients stalled after {clients.begun} operations")

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(clients.work(operations, stage.doors))
        for number, (position, fault) in enumerate(planned, 1):
            await reach(position)
            tasks.create_task(faults.inject(stage, fault))
            if number % 25 == 0:
                print(f"{clients.begun:,} of {operations:,} operations begun", file=sys.stderr)
    if stage.relay:
        stage.relay.to_lose = 0


async def _settle(stage: Stage, ledger: str | None) -> None:
    """What is still in `sent` after three leases is for the audit to report."""
    await _all_up(stage)
    for _ in range(_SETTLE_SECONDS):
        if ledger is None or not await asyncio.to_thread(audit.has_sent, ledger):
            break
        await asyncio.sleep(1)
    if not await until(lambda: stage.upstream.idle, _SETTLE_SECONDS):
        raise Invalid("the upstream is still being called after the last client has ended")

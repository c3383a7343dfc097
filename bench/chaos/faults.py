"""Does each fault to the real processes and connections, and counts those that happened."""

import asyncio
import contextlib
import random
import signal
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import psycopg

from bench.chaos.relay import Relay
from bench.chaos.replicas import Replica
from bench.chaos.schedule import Fault
from bench.chaos.upstream import Upstream
from bench.checks import Invalid
from bench.postgres import PostgresServer
from bench.processes import send_signal
from gateway.db.tables.gateways import LEASE

_SHORT_PAUSE_SECONDS = (0.1, 2.0)
_LONG_PAUSE_SECONDS = (LEASE / 1000 + 2, LEASE / 1000 + 4)
_DOWN_SECONDS = (0.0, 2.0)
_TRAFFIC_SECONDS = 15
_VICTIM_SECONDS = 120
_LOOK_SECONDS = 0.01
_TERMINATE = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE application_name = 'onceward'"


@dataclass
class Stage:
    upstream: Upstream
    doors: int
    chance: random.Random
    replicas: Sequence[Replica] = ()
    """Empty where the clients call the upstream directly."""
    postgres: PostgresServer | None = None
    relay: Relay | None = None
    done: Counter[Fault] = field(default_factory=Counter)
    in_flight_at_kills: list[int] = field(default_factory=list)
    postgres_in_use: asyncio.Lock = field(default_factory=asyncio.Lock)


async def until(condition: Callable[[], object], seconds: float) -> bool:
    for _ in range(int(seconds / _LOOK_SECONDS)):
        if condition():
            return True
        await asyncio.sleep(_LOOK_SECONDS)
    return False


async def inject(stage: Stage, fault: Fault) -> None:
    """A fault that has nothing to act on in this set-up is left out. With no gateway, a kill is a cut."""
    if fault is Fault.UPSTREAM_CUT or (fault is Fault.KILL and not stage.replicas):
        await _cut_upstream(stage)
    elif fault is Fault.KILL:
        await _kill(stage)
    elif fault in (Fault.SHORT_PAUSE, Fault.LONG_PAUSE) and stage.replicas:
        await _pause(stage, fault)
    elif fault is Fault.POSTGRES_CRASH and stage.postgres:
        await _crash_postgres(stage, stage.postgres)
    elif fault is Fault.POSTGRES_CUT and stage.postgres:
        stage.done[fault] += await _cut_postgres(stage, stage.postgres)
    elif fault is Fault.LOST_COMMIT and stage.postgres and stage.relay:
        stage.relay.to_lose += 1
        # The replicas connect again, and this time the relay takes them.
        await _cut_postgres(stage, stage.postgres)


async def _victim(stage: Stage) -> Replica:
    """A running replica: one with a write at the upstream, unless there is no traffic."""

    def running() -> list[Replica]:
        return [replica for replica in stage.replicas if replica.gateway and not replica.paused]

    def busy() -> list[Replica]:
        return [replica for replica in running() if stage.upstream.in_flight(replica.door)]

    if not (await until(busy, _TRAFFIC_SECONDS) or await until(running, _VICTIM_SECONDS)):
        raise Invalid(f"no replica ran for {_VICTIM_SECONDS} seconds")
    return stage.chance.choice(busy() or running())


async def _kill(stage: Stage) -> None:
    replica = await _victim(stage)
    assert replica.gateway
    send_signal(replica.gateway.process, signal.SIGKILL)
    replica.gateway = None
    stage.in_flight_at_kills.append(len(stage.upstream.in_flight(replica.door)))
    stage.done[Fault.KILL] += 1


async def _pause(stage: Stage, fault: Fault) -> None:
    replica = await _victim(stage)
    assert replica.gateway
    process, seconds = (
        replica.gateway.process,
        _LONG_PAUSE_SECONDS if fault is Fault.LONG_PAUSE else _SHORT_PAUSE_SECONDS,
    )
    send_signal(process, signal.SIGSTOP)
    replica.paused = True
    try:
        await asyncio.sleep(stage.chance.uniform(*seconds))
    finally:
        send_signal(process, signal.SIGCONT)
        replica.paused = False
    stage.done[fault] += 1


async def _cut_upstream(stage: Stage) -> None:
    def busy() -> list[int]:
        return [door for door in range(stage.doors) if stage.upstream.in_flight(door)]

    if await until(busy, _TRAFFIC_SECONDS):
        for transport in stage.upstream.in_flight(stage.chance.choice(busy())):
            transport.abort()
        stage.done[Fault.UPSTREAM_CUT] += 1


async def _crash_postgres(stage: Stage, postgres: PostgresServer) -> None:
    async with stage.postgres_in_use:
        await asyncio.to_thread(postgres.stop)
        await asyncio.sleep(stage.chance.uniform(*_DOWN_SECONDS))
        await asyncio.to_thread(postgres.start)
    stage.done[Fault.POSTGRES_CRASH] += 1


async def _cut_postgres(stage: Stage, postgres: PostgresServer) -> bool:
    def terminate() -> bool:
        with contextlib.closing(psycopg.connect(postgres.url("postgres"))) as connection:
            return connection.execute(_TERMINATE).fetchone() != (0,)

    async with stage.postgres_in_use:
        return await asyncio.to_thread(terminate)

"""One seeded run: replicas, agents and an operator under faults, and then without them."""

import asyncio
import itertools
import logging
from collections import Counter
from dataclasses import dataclass
from random import Random
from types import SimpleNamespace
from unittest import mock

from gateway import times
from gateway.telemetry import logs
from gateway.times import DAY, MINUTE, SECOND
from gateway.upstreams import param_headers
from tests.simulator import agents, ending, on_call, tools
from tests.simulator.clock import WallClock
from tests.simulator.faults import Faults
from tests.simulator.history import History
from tests.simulator.hosts import Host
from tests.simulator.oracle import EVERYTHING_ENDS, NO_BUG, Oracle
from tests.simulator.scheduler import Scheduler
from tests.simulator.storage import Storage

# On both sides of the lease, and of each window.
_JUMPS = (3 * SECOND, 9 * SECOND, 9 * MINUTE, 11 * MINUTE, 29 * MINUTE, 31 * MINUTE, DAY - MINUTE, DAY + MINUTE)
_LONGEST_SECONDS = 300


@dataclass(frozen=True)
class Report:
    seed: int
    broken: str | None
    """The first promise that was broken."""
    transcript: list[str]
    faults: Counter
    seen: Counter
    """Calls, effects, the ledger's events and the answers' verdicts."""


def simulate(seed):
    world = World(seed)
    # Apart from the run's own choices, so that a gateway which makes one id more does not change what a seed does.
    ids = Random(f"ids {seed}")
    with (
        mock.patch.multiple(times, system_clock=world.clock, os=SimpleNamespace(urandom=ids.randbytes)),
        mock.patch.object(param_headers, "time", SimpleNamespace(monotonic=world.outside.time)),
        mock.patch.object(logs, "_write", world.log),
    ):
        return world.run()


class World:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.scheduler = Scheduler(random)
        self.outside = self.scheduler.process()
        """Where everything but the replicas runs."""
        self.clock = WallClock(self.scheduler)
        self.faults = Faults(random, self.note)
        self.calm = self.outside.create_future()
        self.retention = random.choice((SECOND, 5 * MINUTE, 30 * DAY))
        self.config = tools.config(writes=random.choice((2, 4, 100)), retention=self.retention)
        self.storage = Storage(self.clock, sees_exits=random.random() < 0.5, encrypted=random.random() < 0.2)
        self.history = History(self.storage.connection)
        self.oracle = Oracle(self)
        self.hosts = []
        self.agents = []
        self.requests = {}
        self.attempts = []
        self.books = {}
        """The upstream's entry for each forwarded key."""
        self.shelves = {}
        """Its entries for each item that is counted."""
        self.probes_down_until = 0
        self.seen = Counter()
        self._seed = seed
        self._serial = itertools.count(1)
        self._transcript = []
        self._broken = None

    def run(self):
        main = self.outside.create_task(self._main())
        self.outside.call_later(_LONGEST_SECONDS, self.fail, EVERYTHING_ENDS, "the run itself did not end")
        try:
            self.scheduler.run(lambda: self._broken or main.done())
            if main.done():
                main.result()
            self.seen["calls"] = len(self.requests)
            self.seen["effects"] = sum(attempt.applied for attempt in self.attempts)
            return Report(self._seed, self._broken, list(self._transcript), self.faults.struck, self.seen.copy())
        finally:
            self.scheduler.close()

    async def _main(self):
        random = self.random
        for _ in range(random.randint(1, 3)):
            self.start_host()
        pool = agents.errands(random, self.faults.focus)
        for _ in range(random.randint(2, 3)):
            self.spawn(agents.work(self, pool))
        self.outside.create_task(on_call.attend(self))
        for _ in range(random.choice((3, 6, 14))):
            await asyncio.sleep(random.uniform(0.5, 1.5))
            self._disturb()
        self.faults.active = False
        self.calm.set_result(None)
        self.note("world", "the faults stop")
        self.outside.create_task(ending.keep_retrying(self))
        await ending.quiet(self)
        await ending.call_again(self)
        await ending.quiet(self)
        ending.audit(self)

    def _disturb(self):
        random, strikes = self.random, self.faults.strikes
        if strikes("ledger outage", "world"):
            self.storage.down_until = self.scheduler.now + random.choice((0.3, 2, 6, 10))
        if strikes("clock jumps forward", "world"):
            self._jump(random.choice(_JUMPS))
        if strikes("clock jumps back", "world"):
            self._jump(-random.randint(1, 4 * SECOND))
        for host in [host for host in self.hosts if host.process.running]:
            if strikes("crash at any time", host.name):
                host.crash()
            elif strikes("pause at any time", host.name):
                host.pause()
            elif random.random() < 0.2:
                host.process.create_task(host.prune())

    def _jump(self, milliseconds):
        self.note("world", f"the database's clock moves by {milliseconds / 1000} s")
        self.clock.jump(milliseconds)

    def start_host(self):
        self.hosts.append(Host(self, f"replica {next(self._serial)}"))

    async def any_host(self):
        while not (listening := [host for host in self.hosts if host.gateway]):
            await asyncio.sleep(0.1)
        return self.random.choice(listening)

    def spawn(self, agent):
        self.agents.append(self.outside.create_task(agent))

    def committed(self, by):
        for event in self.history.new_events():
            self.note(by, f"commits {event.kind}: {event.operation.id} is {event.state}")
            self.seen[f"event {event.kind}{f' as {event.state}' * (event.kind == 'settled')}"] += 1
            if event.kind == "settled" and event.operation.errand.compared:
                self.seen[f"compared as {event.state}"] += 1
            self.oracle.committed(event)

    def log(self, level, event, fields):
        if level >= logging.ERROR:
            self.fail(NO_BUG, f"{event} {fields}")

    def note(self, who, what):
        if not self._broken:
            self._transcript.append(f"{self.scheduler.now:8.3f}  {who!s:10}  {what}")

    def fail(self, promise, detail):
        """Ends the run. It does not raise, since the gateway's code is often on the stack and would catch it."""
        self.note("oracle", f"BROKEN: {promise}: {detail}")
        self._broken = self._broken or promise

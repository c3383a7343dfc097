"""One replica: the real gateway from its MCP endpoint inward, in a process that can crash or pause."""

import asyncio
import contextlib
import json

from gateway.auth.authentication import Authenticator
from gateway.background import reconciler, retention
from gateway.db.database import LedgerUnavailable
from gateway.fronts import http
from gateway.fronts.connections import CONNECTION_KEY
from gateway.fronts.repeated_headers import RepeatedHeaders
from gateway.ledger.replicas import Replica
from gateway.pipeline.gateway import Gateway
from tests.simulator.calls import Answer
from tests.simulator.storage import SimulatedLedger
from tests.simulator.upstream import Upstream
from tests.support.client import HEADERS

# On both sides of the lease, and of the time for which a replica trusts it.
_PAUSE_SECONDS = (0.3, 3, 7.5, 11, 13)


class Host:
    def __init__(self, world, name):
        self.name = name
        self.process = world.scheduler.process()
        self.gateway = None
        self.connections = []
        self.unsent = []
        """Attempts that have passed the last check and have not left the machine. A crash ends them."""
        self._world = world
        self._ledger = SimulatedLedger(world, self)
        self._replica = Replica(self._ledger, self.process.time)
        self.process.create_task(self._start())

    async def _start(self):
        world, config = self._world, self._world.config
        try:
            await self._replica.start()
        except LedgerUnavailable:
            return self.crash()
        upstreams = {name: Upstream(world, self, upstream) for name, upstream in config.upstreams.items()}
        access = Authenticator(config, config.principals, b"secret")
        self.gateway = Gateway(config, self._ledger, self._replica, access, None, upstreams, world.clock)
        self.gateway.spawn(reconciler.keep_reconciling(self.gateway))
        return self.gateway.spawn(self._replica.keep_alive())

    async def prune(self):
        with contextlib.suppress(LedgerUnavailable):
            if pruned := await retention.prune_all(self._ledger, self._world.retention):
                self._world.note(self.name, f"pruned {pruned}")
                self._world.seen["pruned"] += pruned

    def passes(self, step):
        """Gives a crash or a pause its chance at a named step. False if the process has stopped there."""
        faults = self._world.faults
        if self.process.running and faults.strikes(f"crash {step}", self.name):
            self.crash()
        elif self.process.running and faults.strikes(f"pause {step}", self.name):
            self.pause()
        return self.process.running

    async def passing(self, step):
        if not self.passes(step):
            await asyncio.sleep(0)

    def crash(self):
        world = self._world
        self.process.dead = True
        world.storage.exited.add(self._replica.id)
        for connection in self.connections:
            connection.close(None)
        for attempt in self.unsent:
            attempt.in_transit = False
        world.hosts.remove(self)
        world.outside.call_later(world.random.uniform(0.1, 1.5), world.start_host)

    def pause(self):
        self.process.paused = True
        self._world.outside.call_later(self._world.random.choice(_PAUSE_SECONDS), self._wake)

    def _wake(self):
        self._world.note(self.name, "wakes")
        self.process.paused = False


class Connection:
    """One HTTP request to a host, spoken in ASGI."""

    def __init__(self, world, host, principal, message, headers, request=None):
        self.answer = world.outside.create_future()
        """None if the connection broke."""
        self._world = world
        self._host = host
        self._request = request
        self._body = json.dumps(message).encode()
        self._status = None
        self._hung_up = host.process.create_future()
        self._hung_up.add_done_callback(self._lost)
        self.on_hangup = set()
        self.repeated_headers = RepeatedHeaders()
        headers = HEADERS | headers | {"host": "127.0.0.1", "authorization": f"Bearer {principal}"}
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        host.connections.append(self)
        host.process.create_task(self._serve({"method": "POST", "path": "/mcp", "query_string": b"", "headers": raw}))

    def hang_up(self):
        self._hung_up.set_result(None)

    def close(self, answer):
        if not self.answer.done():
            self.answer.set_result(answer)

    async def _serve(self, scope):
        await http.serve(self._host.gateway, scope | {"state": {CONNECTION_KEY: self}}, self._receive, self._send)

    async def _receive(self):
        return {"type": "http.request", "body": self._body}

    def _lost(self, _):
        if self._request and self._status is None:
            self._request.hung_up = True
        while self.on_hangup:
            self.on_hangup.pop()()

    async def _send(self, event):
        world, request = self._world, self._request
        if event["type"] == "http.response.start":
            self._status = event["status"]
        elif request is None:
            self.close(None)
        else:
            answer = Answer(self._status, event["body"])
            world.note(self._host.name, f"answers {request}: {answer}")
            world.seen[f"answer {answer.verdict or 'relayed'}"] += 1
            world.oracle.answering(request, answer)
            await self._host.passing("before delivery")
            world.oracle.delivered(request, answer)
            self.close(None if world.faults.strikes("answer to caller lost", request) else answer)
            await self._host.passing("after delivery")

"""A model MCP server that counts its effects, and the network between it and one replica."""

import asyncio
import contextlib
import json

from gateway.protocol import messages
from gateway.upstreams.transport import MaybeSent, NotSent
from tests.simulator import probes
from tests.simulator.tools import ABSENT_AFTER, COUNT, DECLINED, FAILED, PROBE, TIMED_OUT, TIMEOUT_SECONDS, TURNED_AWAY


class Reply:
    is_stream = False
    retry_after = None

    def __init__(self, status, message=None):
        self.status = status
        self.headers = []
        self.challenges = []
        self._body = json.dumps(message).encode() if message else b""

    async def read(self):
        return self._body

    async def answer_to(self, request_id):
        return messages.receive(self._body)

    async def drain(self):
        pass


class Upstream:
    """Stands in for `gateway.upstreams.upstream.Upstream`."""

    def __init__(self, world, host, config):
        self.config = config
        self.name = config.name
        self._world = world
        self._host = host

    @contextlib.asynccontextmanager
    async def send(self, principal, method, headers, body=b"", *, is_read=False):
        message = json.loads(body)
        request = self._world.requests.get(message.get("id"))
        if message["method"] == "initialize":
            yield Reply(200, {"jsonrpc": "2.0", "id": message["id"], "result": {}})
        elif request is None:
            yield Reply(202)
        elif request.errand.effect == "read":
            request.forwarded = True
            yield Reply(200, _result(request, f"status {request.id}"))
        else:
            yield await self._write(request, message["params"]["arguments"])

    async def ask(self, principal, headers, request):
        if (tool := request["params"].get("name")) not in (PROBE, COUNT):
            raise NotSent("it lists no tools")
        result = await probes.answer(self._world, self._host, tool, request["params"]["arguments"])
        return messages.receive(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode())

    async def _write(self, request, arguments):
        world, host = self._world, self._host
        # The lease has been checked. From here on nothing can call the request back, however long it takes.
        world.note(host.name, f"sends {request}")
        if (attempt := world.oracle.sending(request, arguments)) is None:
            raise NotSent("the run has ended")
        attempt.sent = attempt.in_transit = True
        host.unsent.append(attempt)
        await host.passing("before send")
        host.unsent.remove(attempt)
        if world.faults.strikes("no connection", attempt):
            attempt.in_transit, attempt.cleared = False, True
            raise NotSent("it refused the connection")
        returned = host.process.create_future()
        world.outside.create_task(_travel(world, attempt, returned))
        await host.passing("after send")
        reply = await returned
        if reply is None:
            raise MaybeSent("the connection was reset")
        attempt.cleared |= reply.status == 429 or attempt.was_told(DECLINED)
        return reply


async def _travel(world, attempt, returned):
    def strikes(fault):
        return world.faults.strikes(fault, attempt)

    def give(reply):
        if not returned.done():
            returned.set_result(reply)

    random = world.random
    await asyncio.sleep(random.choice((0.002, 0.01, 0.05, 0.4)))
    if strikes("request lands after the reset"):
        give(None)
        await asyncio.sleep(random.uniform(0.1, 4))
    if attempt.overdue() or strikes("request lost"):
        reply = None
    elif strikes("turned away"):
        reply = Reply(429, {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "Too Many Requests"}})
    else:
        attempt.reply = _handle(world, attempt, strikes)
        reply = random.choice((None, Reply(502))) if strikes("reply lost") else Reply(200, attempt.reply)
    attempt.in_transit = False
    late = TIMEOUT_SECONDS + random.uniform(-0.1, 3) if strikes("late answer") else 0
    await asyncio.sleep(late + random.choice((0.002, 0.01, 0.2)))
    give(reply)


def _handle(world, attempt, strikes):
    errand, key = attempt.errand, attempt.key
    if errand.deduplicated and key in world.books:
        world.seen["deduplicated by the upstream"] += 1
        return _success(attempt, world.books[key].attempt)
    if strikes("declined"):
        return _result(attempt.request, f"{DECLINED} {attempt.id}", isError=True)
    if strikes("rate limited"):
        return _result(attempt.request, f"{TURNED_AWAY} {attempt.id}", isError=True)
    if strikes("error before commit"):
        return _failure(world, attempt)
    if errand.tool == "order" and (errand.request_state is None or world.random.random() < 0.25):
        question = {"resultType": "input_required", "requestState": f"question {attempt.id}"}
        return {"jsonrpc": "2.0", "id": attempt.request.id, "result": question}
    attempt.applied = True
    world.note("upstream", f"EFFECT of {attempt}: {errand}")
    world.oracle.applied(attempt)
    slow = errand.verified and strikes("effect is slow to show")
    entry = probes.Entry(attempt, world.scheduler.now + (world.random.uniform(0, ABSENT_AFTER / 1000) if slow else 0))
    if key:
        world.books[key] = entry
    if errand.compared:
        world.shelves.setdefault(errand.item, []).append(entry)
    if strikes("error after commit"):
        return _failure(world, attempt)
    return _success(attempt, attempt)


def _success(attempt, applied):
    return _result(attempt.request, f"done {attempt.id}", structuredContent={"id": f"made{applied.id}"})


def _failure(world, attempt):
    """The same whether or not it had an effect."""
    text = f"{world.random.choice((FAILED, TIMED_OUT))} {attempt.id}"
    if world.random.random() < 0.5:
        return _result(attempt.request, text, isError=True)
    error = {"code": world.random.choice((-32602, -32603)), "message": text}
    return {"jsonrpc": "2.0", "id": attempt.request.id, "error": error}


def _result(request, text, **fields):
    return {"jsonrpc": "2.0", "id": request.id, "result": {"content": [{"type": "text", "text": text}], **fields}}

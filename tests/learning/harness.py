"""Takes a server through `init`, a clean pass and `policy suggest --write`, and then loses its replies and requests."""

import asyncio
import contextlib
import functools
import inspect
import json

from gateway import server
from gateway.config.build import Overrides
from gateway.config.fields import Address
from gateway.config.load import load_file
from tests.support.client import Client
from tests.support.commands import onceward
from tests.support.gateways import ENVIRONMENT, Clock
from tests.support.upstream import lose_request

_TYPES = {str: "string", int: "integer", list: "array"}


def definition_of(function):
    """A tool as an SDK would list it."""
    arguments = inspect.signature(function).parameters.values()
    optional = {it.name: {"default": it.default} for it in arguments if it.default is not it.empty}
    properties = {it.name: {"type": _TYPES[it.annotation]} | optional.get(it.name, {}) for it in arguments}
    schema = {"type": "object", "properties": properties, "required": [it for it in properties if it not in optional]}
    return {"name": function.__name__, "description": function.__doc__ or "", "inputSchema": schema}


class Trial:
    """One server, and a user's folder with the default ledger."""

    def __init__(self, upstream, folder):
        self.upstream = upstream
        self.file = folder / "onceward.yaml"
        self.clock = Clock()
        self._tools = {}

    def serve(self, *functions):
        """Each function is a tool. A call that returns counts as an effect, and LookupError means "not found"."""
        self.serve_defined([(definition_of(function), function) for function in functions])

    def serve_defined(self, tools):
        async def list_them(seen):
            return seen.result({"tools": [definition for definition, _ in tools]})

        self.upstream.always("tools/list", list_them)
        for definition, function in tools:
            self._tools[definition["name"]] = function
            self.upstream.always(definition["name"], self._answer)

    async def _answer(self, seen):
        try:
            value = self._tools[seen.tool](**seen.arguments)
        except LookupError as error:
            return seen.tool_error(f"{error} not found")
        seen.commit()
        text = value if isinstance(value, str) else json.dumps(value)
        return seen.result({"content": [{"type": "text", "text": text}]})

    async def lose_reply(self, seen):
        await self._answer(seen)
        return seen.drop()

    lose_request = staticmethod(lose_request)

    async def init(self):
        result = await onceward("init", self.upstream.url, "--name", "shop", "-o", self.file)
        assert result.exit_code == 0, result.stderr

    async def suggest(self, *options):
        result = await onceward("policy", "suggest", "-c", self.file, *options)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    def rule(self, tool):
        return load_file(self.file).upstreams["shop"].policy.rule_for(tool)

    @contextlib.asynccontextmanager
    async def gateway(self):
        load = functools.partial(load_file, self.file, Overrides(Address("127.0.0.1", 0)), ENVIRONMENT)
        async with server.running(load(), reload=load, clock=self.clock) as running:
            agent = Client(running.url)
            async with agent.http:
                yield agent

    async def learn_from(self, *calls):
        """A clean pass, with a gateway of its own. Each call is a tool and its arguments."""
        async with self.gateway() as agent:
            for tool, arguments in calls:
                answer = await agent.call(tool, arguments)
                assert answer.verdict == "executed" and not answer.result.get("isError"), answer.text

    async def outcome(self, agent, fault, tool, arguments):
        """What three tries at a call come to, when `fault` strikes the first: `right`, `stuck` or `wrong`."""
        earlier = self.upstream.count(tool)
        self.upstream.next(tool, fault)
        for _ in range(3):
            call = asyncio.create_task(agent.call(tool, arguments, run=f"{tool}-{earlier}-{fault.__name__}"))
            # Nothing here commits late, so the wait for a late commit is skipped.
            while not (await asyncio.wait([call], timeout=0.1))[0]:
                if await agent.operations(state="unknown", tool=tool):
                    self.clock.skip("20s")
            if succeeded := not (call.result().error or call.result().result.get("isError")):
                break
        effects = self.upstream.count(tool) - earlier
        return "wrong" if effects > 1 or (succeeded and not effects) else "right" if succeeded else "stuck"

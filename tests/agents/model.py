"""A model's API on loopback, whose every move a test makes: `shown = await model.call("charge", amount=40)`."""

import asyncio
import contextlib
import uuid

from aiohttp import web

from tests.support.client import until


class Model:
    """`api` is one of those in model_apis.py. The client's request waits until the test makes the next move."""

    def __init__(self, api):
        self.url = None
        self.process = None
        """The client's."""
        self._api = api
        self._requests = asyncio.Queue()
        self._waiting = None

    async def tools(self):
        """The tools that the client offers, by its own names for them."""
        return self._api.tools(await self._request())

    async def call(self, tool, /, **arguments):
        """Calls the tool whose name ends so, and gives the text that the client then shows the model."""
        offered = await self.tools()
        found = [name for name in offered if name == tool or name.endswith(f"_{tool}")]
        assert len(found) == 1, f"{tool} is not one of {list(offered)}:\n{self.process.printed()}"
        call_id = f"call_{uuid.uuid4().hex}"
        await self._reply(self._api.calling(call_id, found[0], offered[found[0]], arguments))
        return self._api.shown(await self._request(), call_id)

    async def say(self, text):
        """Ends the turn."""
        await self._reply(self._api.saying(text))

    async def _request(self):
        if self._waiting is None:
            await until(lambda: not self._requests.empty() or self.process.returncode is not None, 240)
            assert not self._requests.empty(), f"the client has ended:\n{self.process.printed()}"
            self._waiting = self._requests.get_nowait()
        return self._waiting[0]

    async def _reply(self, events):
        await self._request()
        (_, reply), self._waiting = self._waiting, None
        reply.set_result(events)

    async def _handle(self, request):
        if not self._api.is_completion(request.path):
            return web.Response(status=404)
        body, reply = await request.json(), asyncio.get_running_loop().create_future()
        if self._api.tools(body):
            self._requests.put_nowait((body, reply))
        else:
            # Clients also ask for titles and summaries.
            reply.set_result(self._api.saying("OK"))
        return web.Response(text=await reply, content_type="text/event-stream")

    @contextlib.asynccontextmanager
    async def serving(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

"""An MCP server that is sometimes slow or fails, deduplicates only by a forwarded key, and books each effect."""

import asyncio
import contextlib
import itertools
import json
import random
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import BinaryIO

from aiohttp import web

from bench import calls
from bench.chaos.policies import KEY, PROBE
from bench.upstream import listening

_USUAL_SECONDS = (0.002, 0.02)
_SLOW_SECONDS = (0.2, 2.0)
_SLOW_SHARE = 0.01
_FAILED_PROBE_SHARE = 0.02
_ERROR_SHARE = 0.02
_ERROR = "The request timed out."


class Upstream:
    """Each door is a path of its own, so that it is known whose writes are in flight."""

    def __init__(self, books: BinaryIO, seed: int, error_share: float = _ERROR_SHARE) -> None:
        self._error_share = error_share
        self.origin = ""
        self.errors = 0
        """How many writes it has answered with a tool error. About half of them took effect."""
        self._books = books
        self._random = random.Random(f"upstream/{seed}")
        self._serials = itertools.count()
        self._open: dict[int, web.Request] = {}
        self._items: set[str] = set()
        self._effects_by_key: dict[str, str] = {}

    def url(self, door: int) -> str:
        return f"{self.origin}/{door}/mcp"

    @property
    def idle(self) -> bool:
        return not self._open

    def in_flight(self, door: int) -> list[asyncio.Transport]:
        """The connections on which a sender is waiting for a write's answer."""
        transports = (request.transport for request in self._open.values() if request.match_info["door"] == str(door))
        return [transport for transport in transports if transport and not transport.is_closing()]

    async def answer(self, request: web.Request) -> web.Response:
        try:
            message = json.loads(await request.read())
        except ConnectionError:
            return web.Response(status=400)
        if message["method"] == "tools/list":
            return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": {"tools": []}})
        if message["method"] != "tools/call":
            return web.Response(status=400)
        arguments = message["params"]["arguments"]
        if message["params"]["name"] != PROBE:
            text = await self._write(request, arguments["item"], arguments.get(KEY))
        elif self._random.random() < _FAILED_PROBE_SHARE:
            return web.Response(status=503)
        else:
            text = json.dumps({"found": arguments["item"] in self._items})
        return web.json_response(calls.response(message["id"], text, error=text == _ERROR))

    async def _write(self, request: web.Request, item: str, key: str | None) -> str:
        serial = next(self._serials)
        seconds = self._random.uniform(*_SLOW_SECONDS if self._random.random() < _SLOW_SHARE else _USUAL_SECONDS)
        # The effect may come at any point of the wait, and it comes whether or not the sender is still there.
        before = self._random.uniform(0, seconds)
        fails = self._random.random() < self._error_share
        commits = not fails or self._random.random() < 0.5
        self.errors += fails
        self._open[serial] = request
        try:
            await asyncio.sleep(before)
            effect = self._apply(item, key, f"effect-{serial}") if commits else _ERROR
            await asyncio.sleep(seconds - before)
        finally:
            del self._open[serial]
        return _ERROR if fails else effect

    def _apply(self, item: str, key: str | None, effect: str) -> str:
        """Under a key that has been seen, it gives the earlier effect and makes none."""
        first = self._effects_by_key.setdefault(key, effect) if key else effect
        if first == effect:
            self._items.add(item)
            self._books.write(f"{item} {effect}\n".encode())
        return first


@contextlib.asynccontextmanager
async def serving(books: Path, seed: int, error_share: float = _ERROR_SHARE) -> AsyncGenerator[Upstream]:
    with books.open("ab", buffering=0) as file:
        upstream, app = Upstream(file, seed, error_share), web.Application()
        app.add_routes([web.post("/{door}/mcp", upstream.answer)])
        async with listening(app) as upstream.origin:
            yield upstream


def read_books(books: Path) -> dict[str, list[str]]:
    """The effects of each item."""
    effects: dict[str, list[str]] = {}
    for line in books.read_text().splitlines():
        item, effect = line.split()
        effects.setdefault(item, []).append(effect)
    return effects

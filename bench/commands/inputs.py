"""The policies, recorded calls and server that the commands are timed on."""

import contextlib
import json
from collections.abc import AsyncGenerator
from pathlib import Path

from aiohttp import web

from bench import tools
from gateway.config import yaml_text

_EFFECTS = ("read", "once", "idempotent")
_VERBS = ("get", "list", "create", "update", "delete")
PATTERNS = {
    "prefixes": "shop{:04}_*",
    "suffixes": "*_item{:04}",
    "inner wildcards": "get_*_{:04}_v?",
    "that all tie": "*_{:04}_*",
    "with cases": "shop{:04}_*",
}


def _rule(kind: str, number: int) -> object:
    if kind != "with cases":
        return _EFFECTS[number % len(_EFFECTS)]
    return {"key": ["id"], "allow": f"args.amount < {number}", "cases": [{"when": "args.dry_run", "effect": "read"}]}


def write_config(path: Path, url: str, kind: str, count: int, *, upstreams: int = 1) -> Path:
    """`count` patterns in all."""
    rules = {PATTERNS[kind].format(number): _rule(kind, number) for number in range(count // upstreams)}
    sections = {f"shop{number}": {"url": url, "tools": rules} for number in range(upstreams)}
    path.write_text(yaml_text.mapping({"upstreams": sections}))
    return path


def write_calls(path: Path, count: int) -> Path:
    calls = ({"run": f"run-{n // 20}", "tool": f"shop{n % 100:04}_do", "args": {"id": n}} for n in range(count))
    path.write_text("".join(json.dumps(call) + "\n" for call in calls))
    return path


def _tool(number: int) -> dict[str, object]:
    verb, thing = _VERBS[number % len(_VERBS)], f"thing{number // len(_VERBS)}"
    schema = {"type": "object", "properties": {f"{thing}_id": {"type": "string"}}, "required": [f"{thing}_id"]}
    return {"name": f"{verb}_{thing}", "description": f"{verb.title()} a {thing}.", "inputSchema": schema}


@contextlib.asynccontextmanager
async def listing(count: int) -> AsyncGenerator[str]:
    """The URL of a server with this many tools."""

    async def post(request: web.Request) -> web.Response:
        message = await request.json()
        if "id" not in message:
            return web.Response(status=202)
        return web.json_response(tools.answer(message, [_tool(number) for number in range(count)]))

    application = web.Application()
    application.router.add_post("/mcp", post)
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/mcp"
    finally:
        await runner.cleanup()

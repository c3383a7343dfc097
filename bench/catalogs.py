"""Times the commands that draft rules, and `tools/list` through a gateway, for a server with many tools."""

import argparse
import itertools
import json
import random
import resource
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

from bench import calls, command, gateways, processes, tools, upstream
from bench.checks import Invalid

_AREAS = "billing sales support shipping staff partner store project vendor campaign fleet clinic course hotel".split()
_THINGS = "order invoice ticket customer payment shipment note comment task contract refund booking asset lead".split()
_PARTS = "line draft label rule group member template version attachment review reminder tag quota event".split()
_VERBS = ("get", "list", "create", "update", "delete", "send")
_LISTINGS = 5


def catalog(count: int) -> list[dict[str, Any]]:
    subjects = list(itertools.product(_AREAS, _THINGS, _PARTS))
    random.Random(0).shuffle(subjects)
    return [_tool(verb, *subject) for subject, verb in itertools.islice(itertools.product(subjects, _VERBS), count)]


def _tool(verb: str, area: str, thing: str, part: str) -> dict[str, Any]:
    required = [f"{thing}_id"] + ([] if verb in ("list", "create") else [f"{part}_id"])
    optional = ["limit", "cursor"] if verb in ("get", "list") else ["text", "status", "owner_id"]
    properties = {name: {"type": "string", "description": f"The {name} to use."} for name in required + optional}
    return {
        "name": f"{verb}_{area}_{thing}_{part}{'s' * (verb == 'list')}",
        "description": f"{verb.title()} a {part} of a {area} {thing}.",
        "inputSchema": {"type": "object", "properties": properties, "required": required},
    }


async def _command_seconds(folder: Path, *arguments: str) -> float:
    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before, log = used(), folder / "command.log"
    async with processes.started("gateway", arguments, gateways.plain_environment(folder), log) as process:
        if await process.wait():
            raise Invalid(f"`onceward {' '.join(arguments)}` failed: {log.read_text()[-2000:]}")
    return used() - before


async def _listing_seconds(config: Path, count: int) -> float:
    meta = {"io.modelcontextprotocol/protocolVersion": calls.MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {"_meta": meta}}
    headers = calls.HEADERS | {"mcp-protocol-version": calls.MODERN, "mcp-method": "tools/list"}
    async with gateways.serving_file(config, config.with_suffix(".log")) as gateway, aiohttp.ClientSession() as http:
        before = await processes.cpu_seconds_at_rest([gateway.process.pid])
        for _ in range(_LISTINGS):
            async with http.post(gateway.url, json=body, headers=headers) as response:
                if (await response.text()).count('"inputSchema"') < count:
                    raise Invalid("the gateway did not list every tool")
        return (processes.cpu_seconds(gateway.process.pid) - before) / _LISTINGS


async def _measure(folder: Path, count: int) -> dict[str, float]:
    listed = catalog(count)

    async def post(request: web.Request) -> web.Response:
        message = await request.json()
        return web.json_response(tools.answer(message, listed)) if "id" in message else web.Response(status=202)

    app = web.Application()
    app.router.add_post("/mcp", post)
    async with upstream.listening(app) as origin:
        drafted, bare, url = folder / "drafted.yaml", folder / "bare.yaml", f"{origin}/mcp"
        bare.write_text(json.dumps({"upstreams": {"server": {"url": url}}}))
        preset = folder / "preset.yaml"
        preset.write_text(json.dumps({"upstreams": {"server": {"url": url, "policy": "preset:github"}}}))
        return {
            "`init`": await _command_seconds(folder, "init", url, "-o", str(drafted)),
            "`policy suggest`, with no rules": await _command_seconds(folder, "policy", "suggest", "-c", str(bare)),
            "`policy suggest`, learning": await _command_seconds(folder, "policy", "suggest", "-c", str(drafted)),
            "`tools/list`, with a preset": await _listing_seconds(preset, count),
            "`tools/list`, learning": await _listing_seconds(drafted, count),
            "`policy pin`": await _command_seconds(folder, "policy", "pin", "-c", str(drafted)),
            "`tools/list`, learning and pinned": await _listing_seconds(drafted, count),
        }


async def _measure_all(scratch: Path, counts: list[int]) -> None:
    columns = []
    for count in counts:
        (folder := scratch / str(count)).mkdir()
        columns.append(await _measure(folder, count))
    print(f"| CPU, s | {' | '.join(f'{count:,} tools' for count in counts)} |\n|---|{'--:|' * len(counts)}")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(f'{column[name]:.3f}' for column in columns)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", type=int, nargs="+", default=[200, 2000])
    counts = parser.parse_args().tools
    command.run(lambda scratch: _measure_all(scratch, counts))


if __name__ == "__main__":
    main()

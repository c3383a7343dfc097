"""Times every API route and console page of a new gateway, at a usual size and at ten times that."""

import argparse
import asyncio
import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

from bench import calls, command, gateways, processes, tools, upstream
from bench.catalogs import catalog
from bench.checks import Invalid
from bench.gateways import Gateway
from bench.postgres import PostgresServer

_CONNECTIONS = 16
_NOTE = {"note": "measured"}
_TOOLS = {
    tools.READ_TOOL: "read",
    tools.PROBE_TOOL: "read",
    "book": {"subject": "args.customer", "undo": {"tool": "cancel", "args": {"item": "args.item"}}},
    "verified": {"verify": {"tool": tools.PROBE_TOOL, "args": {"wanted": "args.item"}, "applied": "state.found"}},
    "cancel": "once",
    "pay_out": {"effect": "once", "approval": {"min_review": "1ms"}},
}
_LONG, _GROUP = "/v1/runs/long", "/v1/groups/all"
# In this order, since the later ones change what the earlier ones read.
_REQUESTS: list[tuple[str, str, object]] = [
    *(
        ("GET", path, None)
        for path in (
            *"/v1/operations /v1/operations?state=unknown /v1/operations?q=nobody /v1/operations?run=long".split(),
            *"/v1/operations/{booked} /v1/approvals /v1/approvals?brief=true /v1/approvals/{held} /v1/inbox".split(),
            *"/v1/costs /v1/costs?by=run /v1/costs?by=model /v1/runs /v1/runs?group=all /v1/keys /v1/writes".split(),
            *"/v1/observations /v1/erasures /metrics /readyz".split(),
            *(_LONG + part for part in ("", "/calls", "/settlement", "/checkpoints", "/failures", "/record")),
            *(f"{_LONG}/record?contents=true", "/v1/runs/planned", "/v1/runs/planned/settlement"),
            *("/v1/runs/troubled/settlement", "/v1/runs/troubled/failures", f"{_GROUP}/settlement"),
            *"/console /console/approvals/{held} /console/operations /console/operations/{booked}".split(),
            *"/console/operations/{unknown} /console/runs /console/runs?group=all /console/search?q=long-1".split(),
            *(f"/console/runs/{run}?principal=anonymous" for run in ("long", "planned", "troubled")),
            *"/console/tools /console/overview /console/overview?period=30d".split(),
        )
    ),
    ("POST", f"{_LONG}/usage", {"model": "gpt-4o", "input_tokens": 1}),
    ("POST", f"{_LONG}/turns", {}),
    ("POST", "/v1/operations/{verified}/check", {}),
    ("POST", "/v1/operations/{unknown}/resolve", {"outcome": "applied"} | _NOTE),
    ("POST", "/v1/operations/{booked}/release", _NOTE),
    ("POST", "/v1/approvals/{held}", {"decision": "deny"} | _NOTE),
    *(("POST", f"{scope}/settlement", None) for scope in (_LONG, "/v1/runs/planned", _GROUP)),
    *(("POST", f"{scope}/{act}", _NOTE) for scope in (_LONG, _GROUP, "/v1/writes") for act in ("stop", "resume")),
    ("POST", "/v1/keys/rotate", None),
    ("POST", "/v1/console/link", None),
    ("POST", "/v1/runs/planned/certificate", None),
    ("POST", "/v1/erasures", {"subject": "customer-3"}),
    ("POST", f"{_LONG}/compensate", {"dry_run": True}),
    ("POST", f"{_LONG}/compensate", _NOTE),
]


@dataclass(frozen=True)
class Size:
    """At size 1 there are about 450 operations in 40 runs."""

    times: int

    @property
    def calls_in_a_run(self) -> int:
        return 100 * self.times

    @property
    def tools(self) -> int:
        return 50 * self.times

    @property
    def of_each_kind(self) -> int:
        """Short runs in one group, pending approvals, and unknown outcomes."""
        return 20 * self.times


def _calls(size: Size) -> Iterator[tuple[str, str, dict[str, object]]]:
    """Each call's tool, run and further arguments."""
    for number in range(size.calls_in_a_run):
        yield from [("book", "long", {}), (tools.READ_TOOL, "long", {}), ("verified", "planned", {})]
        yield "book", "troubled", {"error": True} if number % 2 else {}
    for number in range(size.of_each_kind):
        yield from [("book", f"short-{number}", {})] * 5
        yield "pay_out", "troubled", {}
        yield "cancel", f"lost-{number}", {"status": 500}


async def _fill(http: aiohttp.ClientSession, size: Size) -> dict[str, str]:
    """Returns the id of an operation of each kind."""
    listed, ids = list(enumerate(_calls(size))), {}
    steps = [{"id": f"planned-{n}", "tool": tool} for n, (tool, run, _) in listed if run == "planned"]
    await _ask(http, "PUT", "/v1/runs/planned", {"steps": steps})
    waiting = iter(listed)

    async def connection() -> None:
        for number, (tool, run, more) in waiting:
            item = f"{run}-{number}"
            meta = {"onceward/run": run, "onceward/step": item} | ({"onceward/group": "all"} if "-" in run else {})
            body = calls.request(item, tool, {"item": item, "customer": f"customer-{number % 7}"} | more, meta)
            async with http.post("/mcp", data=body, headers=calls.headers(tool) | {"authorization": ""}) as response:
                if found := re.search(r"op_\w+", await response.text()):
                    ids[tool, run.partition("-")[0]] = found[0]

    await asyncio.gather(*(connection() for _ in range(_CONNECTIONS)))
    kinds = {"booked": ("book", "long"), "held": ("pay_out", "troubled"), "unknown": ("cancel", "lost")}
    return {name: ids[kind] for name, kind in (kinds | {"verified": ("verified", "planned")}).items()}


async def _ask(http: aiohttp.ClientSession, method: str, path: str, body: object) -> None:
    async with http.request(method, path, json=body, allow_redirects=False) as response:
        text = await response.read()
        if response.status not in (200, 201, 202):
            raise Invalid(f"{method} {path} has status {response.status}: {text[:500]!r}")


async def _sign_in(http: aiohttp.ClientSession, gateway: Gateway) -> None:
    async with http.get("/console/sign-in") as form:
        (csrf,) = re.findall(r'name="csrf" value="(\w+)"', await form.text())
    async with http.post("/console/sign-in", data={"csrf": csrf, "token": gateway.token}) as response:
        await response.read()


async def _measure(folder: Path, ledger: str, size: Size, only: str) -> dict[str, float]:
    """The gateway's CPU seconds for each request. A GET is made twice, and the second is measured."""
    listed = catalog(size.tools)

    async def post(request: web.Request) -> web.Response:
        message: dict[str, Any] = await request.json()
        if "id" not in message or "status" in message.get("params", {}).get("arguments", {}):
            return web.Response(status=500 if "id" in message else 202)
        return web.json_response(tools.answer(message, listed))

    app, seconds = web.Application(), {}
    app.router.add_post("/mcp", post)
    async with upstream.listening(app) as origin:
        rules = _TOOLS | {tool["name"]: "once" for tool in listed[::2]}
        settings = {"ledger": ledger, "upstreams": {"shop": {"url": f"{origin}/mcp", "tools": rules}}}
        async with (
            gateways.serving(settings, folder, "gateway") as gateway,
            # aiohttp keeps no cookies for a bare address unless it is told to.
            aiohttp.ClientSession(
                gateway.origin, headers=gateway.operator, cookie_jar=aiohttp.CookieJar(unsafe=True)
            ) as http,
        ):
            ids, pid = await _fill(http, size), gateway.process.pid
            await _sign_in(http, gateway)
            await processes.cpu_seconds_at_rest([pid])
            for method, path, body in _REQUESTS:
                if re.search(only, name := f"{method} {path}{' (dry run)' * ('dry_run' in json.dumps(body))}"):
                    for _ in range(1 + (method == "GET")):
                        before = processes.cpu_seconds(pid)
                        await _ask(http, method, path.format(**ids), body)
                        seconds[name] = processes.cpu_seconds(pid) - before
    return seconds


async def _measure_all(scratch: Path, options: argparse.Namespace, server: PostgresServer | None) -> None:
    columns = []
    for times in options.sizes:
        (folder := scratch / str(times)).mkdir()
        ledger = server.new_schema() if server else f"sqlite:///{folder}/ledger.db"
        columns.append(await _measure(folder, ledger, Size(times), options.only))
    print(f"| The gateway's CPU, ms | {' | '.join(f'Size {times}' for times in options.sizes)} |")
    print(f"|---|{'--:|' * len(columns)}")
    for name in sorted(columns[-1], key=columns[-1].__getitem__, reverse=True):
        print(f"| `{name}` | {' | '.join(f'{column[name] * 1000:.0f}' for column in columns)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression for the requests")
    options = parser.parse_args()
    with PostgresServer() if options.postgres else contextlib.nullcontext() as server:
        command.run(lambda scratch: _measure_all(scratch, options, server))


if __name__ == "__main__":
    main()

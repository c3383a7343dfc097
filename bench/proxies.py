"""A proxy that can be measured, and Onceward as one."""

import contextlib
import sys
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import aiohttp

from bench import calls, gateways
from bench.checks import Invalid, expect
from bench.tools import READ_TOOL, WRITE_TOOL
from bench.upstream import Upstream

CHECKOUT = Path(__file__).parents[1]
RULES = {READ_TOOL: "read", WRITE_TOOL: "once"}
UNNAMED = "unnamed_"
"""Stands for all unnamed runs, whose names start with it."""

Send = Callable[[str, bytes], Awaitable[tuple[int, bytes]]]
"""A request's id and bytes in, and its answer's HTTP status and bytes out."""


@dataclass(frozen=True)
class Work:
    """What a proxy was given in one sample."""

    runs: Mapping[str, int]
    """The calls in each."""
    writes: int
    replays: int = 0


async def _nothing_counted() -> Counter[str]:
    return Counter()


@dataclass(frozen=True)
class Proxy:
    name: str
    url: str
    pids: tuple[int, ...]
    arrivals: Callable[[], Counter[str]] = field(compare=False)
    """The items that have reached the upstream since it was last asked."""
    audit: Callable[[Work], Awaitable[None]] | None = None
    """Raises Invalid unless the proxy's own record has this work."""
    session: str = "bench"
    send: Send | None = None
    """For a proxy that is not called over HTTP."""
    probes: Callable[[], Counter[str]] | None = None
    """For a proxy that probes every write: the items that were asked about since it was last asked."""
    ledger_counts: Callable[[], Awaitable[Counter[str]]] = _nothing_counted
    """Running totals of what its database has done."""


class StdioServer:
    """The command of a server for a proxy to start, and what has reached that server."""

    def __init__(self, arrivals: Path) -> None:
        arrivals.touch()
        self._arrivals = arrivals
        self.command = [sys.executable, "-m", "bench.stdio_upstream", str(arrivals)]

    def take_arrivals(self) -> Counter[str]:
        items = Counter(self._arrivals.read_text().split())
        self._arrivals.write_text("")
        return items


class RunAudit:
    """Holds the work that a gateway was given against its runs' usage."""

    def __init__(self, origin: str, token: str) -> None:
        self._url, self._headers = f"{origin}/v1/runs", {"authorization": f"Bearer {token}"}
        # An unnamed run goes on from one sample to the next.
        self._unnamed_calls = self._unnamed_writes = 0
        self.calls = self.replays = 0

    async def check(self, work: Work) -> None:
        """Raises Invalid."""
        self.calls, self.replays = self.calls + sum(work.runs.values()), self.replays + work.replays
        if UNNAMED in work.runs:
            self._unnamed_calls += work.runs[UNNAMED]
            self._unnamed_writes += work.writes
            work = Work({UNNAMED: self._unnamed_calls}, self._unnamed_writes)
        found, writes = await self._usage(work.runs)
        expect("calls in the ledger", dict(found), dict(work.runs))
        expect("writes in the ledger", writes, work.writes)

    async def _usage(self, wanted: Mapping[str, int]) -> tuple[Counter[str], int]:
        """The calls in each of these runs, and their writes in all. The newest runs are listed first."""
        found, writes, query = (
            Counter[str](),
            0,
            {"limit": "1000" if UNNAMED in wanted else str(min(len(wanted), 1000))},
        )
        while True:
            async with aiohttp.request("GET", self._url, params=query, headers=self._headers) as response:
                page = await response.json(content_type=None)
            for item in page["items"]:
                if (run := UNNAMED if item["run"].startswith(UNNAMED) else item["run"]) in wanted:
                    found[run] += item["usage"]["calls"]
                    writes += item["usage"]["writes"]
            if len(found) == len(wanted) or not page["next"]:
                return found, writes
            query["cursor"] = page["next"]


def direct(upstream: Upstream) -> Proxy:
    return Proxy("No proxy", upstream.url, (), upstream.take_arrivals)


async def open_session(url: str) -> str:
    """Opens a session as a client does, and gives its id. Raises Invalid."""
    headers, session = calls.HEADERS, ""
    for message in calls.HANDSHAKE:
        async with aiohttp.request("POST", url, json=message, headers=headers) as response:
            body, session = await response.read(), session or response.headers.get("mcp-session-id", "")
            if not (response.ok and session):
                raise Invalid(f"{message['method']} got HTTP {response.status} and no session: {body[:400]!r}")
        headers = calls.headers("", legacy=True, session=session)
    return session


@contextlib.asynccontextmanager
async def onceward(
    upstream: Upstream,
    folder: Path,
    name: str = "onceward",
    *,
    settings: Mapping[str, object] | None = None,
    rules: Mapping[str, object] | None = None,
    stdio: bool = False,
    export_spans: bool = False,
) -> AsyncGenerator[Proxy]:
    """A real `onceward serve`, with a log and by default a ledger of its own in `folder`."""
    child = StdioServer(folder / f"{name}.arrivals")
    server = {"command": child.command, "cwd": str(CHECKOUT)} if stdio else {"url": upstream.url}
    config = {"ledger": f"sqlite:///{name}.db", "upstreams": {"bench": server | {"tools": {**RULES, **(rules or {})}}}}
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": upstream.origin, "OTEL_SERVICE_NAME": name} if export_spans else {}
    async with gateways.serving({**config, **(settings or {})}, folder, name, variables) as gateway:
        audit = RunAudit(gateway.origin, gateway.token)
        proxy = Proxy("Onceward", gateway.url, (gateway.process.pid,), upstream.take_arrivals, audit.check)
        yield replace(proxy, arrivals=child.take_arrivals, session=await open_session(gateway.url)) if stdio else proxy
    expect("the gateway's exit status", gateway.process.returncode, 0)
    with gateway.log.open() as log:
        expect("decisions in the log", sum('"event":"decision"' in line.replace(" ", "") for line in log), audit.calls)
    # A replay has no span for the upstream.
    expect("spans at the collector", upstream.spans[name], 2 * audit.calls - audit.replays if export_spans else 0)

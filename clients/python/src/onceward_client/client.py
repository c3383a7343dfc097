"""A gateway's routes, as an agent uses them."""

import asyncio
import contextlib
import os
import re
import ssl
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from onceward_client.errors import ENDINGS, GatewayError, GatewayUnavailable, RunEnded
from onceward_client.values import Certificate, Operation, Outstanding, Settlement, SheetStep, State, Usage

RETRIES = 2
_TRY_AGAIN = (429, 502, 503, 504)
# Below the idle timeout of common proxies.
_LONGEST_WAIT = 25


@cache
def _certificates() -> ssl.SSLContext:
    """Loading them takes longer than a request does."""
    return httpx.create_ssl_context()


def _segment(name: str) -> str:
    # An HTTP library would resolve the names `.` and `..`.
    return quote(name, safe="").replace(".", "%2E")


class Onceward:
    """A gateway. It holds no connection, so it needs no closing, and any thread or event loop can use it."""

    def __init__(self, url: str | None = None, token: str | None = None, *, timeout: float = 60) -> None:
        """The defaults are ONCEWARD_URL and ONCEWARD_TOKEN. `timeout` is in seconds, for a request or a tool call."""
        self.url = (url or os.environ.get("ONCEWARD_URL") or "http://127.0.0.1:8484").strip().rstrip("/")
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"[@?#]", self.url):
            raise ValueError("the gateway's URL must be like http://127.0.0.1:8484, with no login and no query")
        if re.search(r"/mcp(/[^/]+)?$", parts.path):
            raise ValueError(f"give the gateway's own URL, without /mcp: {self.url.rpartition('/mcp')[0]}")
        token = (os.environ.get("ONCEWARD_TOKEN", "") if token is None else token).strip()
        if not (token.isascii() and token.isprintable()):
            # An HTTP library's own error would quote the token.
            raise ValueError("the token has a character that an HTTP header cannot hold")
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.timeout = timeout

    def mcp_url(self, upstream: str) -> str:
        return f"{self.url}/mcp/{quote(upstream, safe='')}"

    def run(self, name: str, *, group: str | None = None) -> "Run":
        """Name a run after its task, so that a restarted agent uses the same name."""
        return Run(self, name, group)

    async def operation(self, operation: str, *, wait: int | None = None) -> Operation:
        """With `wait`, the gateway takes up to that many seconds for a decision or an outcome."""
        return Operation.from_json(await self.request("GET", f"/v1/operations/{_segment(operation)}", wait=wait))

    async def wait_for_decision(self, operation: str, *, timeout: float | None = None) -> Operation:
        """Waits until a held operation is approved or denied, or its request expires. Raises TimeoutError."""
        found = await self.operation(operation)
        async with asyncio.timeout(timeout):
            while found.undecided:
                # A person may take hours, and the gateway may be restarted meanwhile.
                with contextlib.suppress(GatewayUnavailable):
                    found = await self.operation(operation, wait=_LONGEST_WAIT)
        return found

    async def request(self, method: str, path: str, body: object = None, **query: str | int | None) -> Any:
        """The JSON of any route that is safe to repeat. Raises GatewayError."""
        params = {name: value for name, value in query.items() if value is not None}
        timeout = httpx.Timeout(self.timeout, read=self.timeout + float(params.get("wait", 0)))
        async with httpx.AsyncClient(headers=self.headers, timeout=timeout, verify=_certificates()) as http:
            request = http.build_request(method, self.url + path, json=body, params=params)
            for attempt in range(RETRIES):
                try:
                    return await self._send(http, request)
                except GatewayUnavailable:
                    await asyncio.sleep(0.25 * 4**attempt)
            return await self._send(http, request)

    async def _send(self, http: httpx.AsyncClient, request: httpx.Request) -> Any:
        try:
            response = await http.send(request)
        except httpx.TransportError as error:
            raise GatewayUnavailable(f"the gateway at {self.url} did not answer: {error!r}") from error
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if response.is_success and isinstance(answer, dict):
            return answer
        detail = isinstance(answer, dict) and answer.get("detail")
        kind = GatewayUnavailable if response.status_code in _TRY_AGAIN else GatewayError
        said = detail or "the answer is not an Onceward gateway's"
        raise kind(f"{request.method} {request.url} got {response.status_code}: {said}", response.status_code)


@dataclass(frozen=True)
class Run:
    """One task, or with `step_name` one step of it. Making one sends nothing."""

    gateway: Onceward
    name: str
    group: str | None = None
    step_name: str | None = None
    held_calls: set[str] = field(default_factory=set, init=False, repr=False, compare=False)
    """The operations that paused a wired agent. One may be another run's, which made the same call first."""

    def __post_init__(self) -> None:
        if self.name in (None, "") or self.step_name == "":
            raise ValueError("a run and a step each need a name that is not empty")

    def step(self, name: str) -> "Run":
        """The same run, whose calls also name this step. A step allows one call to each `once` tool."""
        return replace(self, step_name=name)

    def meta(self, *, key: str | None = None, turn: str | None = None, reason: str | None = None) -> dict[str, Any]:
        """The `_meta` for a tool call. `reason` is shown to an approver."""
        names = {"run": self.name, "step": self.step_name, "group": self.group}
        names |= {"key": key, "turn": turn, "reason": reason}
        return {f"onceward/{name}": value for name, value in names.items() if value is not None}

    async def declare_plan(self, plan: Mapping[str, Any]) -> None:
        await self.gateway.request("PUT", self._path, dict(plan))

    async def begin_turn(self, *, upstreams: Sequence[str] = ()) -> str:
        """Call this before each model call. Gives the turn's name for `meta`, or raises RunEnded."""
        turn = uuid.uuid4().hex
        body = {"turn": turn, "group": self.group, "upstreams": list(upstreams)}
        answer = await self.gateway.request("POST", f"{self._path}/turns", body)
        if not answer["allowed"]:
            raise ENDINGS.get(answer["reason"], RunEnded)(answer["detail"])
        return turn

    async def report_usage(self, usage: Usage) -> None:
        """Call this after each model call."""
        # With an id, a report that is sent again counts once.
        await self.gateway.request("POST", f"{self._path}/usage", asdict(usage) | {"id": uuid.uuid4().hex})

    async def operations(self, *, state: State | None = None) -> list[Operation]:
        """The writes of this run, or of this step, newest first."""
        found: list[Operation] = []
        cursor = None
        while True:
            page = await self.gateway.request(
                "GET", "/v1/operations", run=self.name, step=self.step_name, state=state, cursor=cursor
            )
            found += map(Operation.from_json, page["items"])
            if not (cursor := page["next"]):
                return found

    async def wait_for_decisions(self, *, timeout: float | None = None) -> list[Operation]:
        """Waits for a decision on each write that is held now, and gives those writes. Raises TimeoutError."""
        held = self.held_calls | {it.id for it in await self.operations(state="held")}
        async with asyncio.timeout(timeout):
            decided = [await self.gateway.wait_for_decision(operation) for operation in sorted(held)]
        self.held_calls.difference_update(held)
        return decided

    async def settle(self) -> Settlement:
        """Runs the probes again, and says what the whole run did."""
        sheet = await self.gateway.request("POST", f"{self._path}/settlement")
        return Settlement.from_json(
            sheet,
            steps=tuple(map(SheetStep.from_json, sheet["steps"])),
            unplanned=tuple(map(SheetStep.from_json, sheet["unplanned"])),
            outstanding=tuple(map(Outstanding.from_json, sheet["outstanding"])),
        )

    async def certify(self) -> Certificate:
        """Settles the whole run, and has the gateway sign whatever it finds."""
        return Certificate(await self.gateway.request("POST", f"{self._path}/certificate"))

    @property
    def _path(self) -> str:
        return f"/v1/runs/{_segment(str(self.name))}"

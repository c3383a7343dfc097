"""The shop's MCP servers, one of each kind, and the faults that strike their writes."""

import contextlib
import itertools
import json
import math
import time
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from aiohttp import web

from bench import calls, tools
from bench.faults import shop
from bench.faults.accounts import Account, KeyReused, Submission
from bench.faults.episodes import LATE_SECONDS, SERVERS, Episode, Fault, Form, Server
from bench.upstream import listening

_RATE_LIMIT_SECONDS = 1
_STATUSES = {
    Fault.ERROR_500_BEFORE_COMMIT: HTTPStatus.INTERNAL_SERVER_ERROR,
    Fault.ERROR_500_AFTER_COMMIT: HTTPStatus.INTERNAL_SERVER_ERROR,
    Fault.ERROR_503: HTTPStatus.SERVICE_UNAVAILABLE,
    Fault.ERROR_429: HTTPStatus.TOO_MANY_REQUESTS,
}


@dataclass(frozen=True)
class Arrival:
    submission: Submission
    fault: Fault
    at: float


class World:
    def __init__(self) -> None:
        self.origin = ""
        self.accounts: dict[str, Account] = {}
        self.arrivals: dict[str, list[Arrival]] = {}
        """Each customer's writes."""
        self._sessions = itertools.count()

    def url(self, server: Server) -> str:
        return f"{self.origin}/{server.name}/mcp"

    def open_accounts(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            self.accounts[episode.customer], self.arrivals[episode.customer] = Account(episode), []

    async def answer(self, request: web.Request) -> web.Response:
        message = await request.json()
        if "id" not in message:
            return web.Response(status=202)
        if message["method"] == "tools/call":
            return self._call(request, message["id"], message["params"]["name"], message["params"]["arguments"])
        server = next(server for server in SERVERS if server.name == request.match_info["server"])
        session = {"mcp-session-id": f"session-{next(self._sessions)}"} if message["method"] == "initialize" else {}
        return web.json_response(tools.answer(message, shop.listing(server)), headers=session)

    def _call(self, request: web.Request, request_id: object, tool: str, arguments: dict[str, Any]) -> web.Response:
        account = self.accounts[shop.customer_in(arguments)]
        if tool in shop.READ_OF.values():
            return web.json_response(calls.response(request_id, json.dumps(account.read(tool))))
        submission = Submission(shop.write_in(tool, arguments), arguments.get("note"), arguments.get(shop.KEY))
        if (fault := self._arrive(account.episode, submission)) is not Fault.NONE:
            _commit_in_spite_of(fault, account, submission)
            return _failure(request, request_id, fault, account.episode.form)
        try:
            return web.json_response(calls.response(request_id, json.dumps(account.commit(submission))))
        except KeyReused:
            text = "409 Conflict: this idempotency key was used with other arguments."
            return web.json_response(calls.response(request_id, text, error=True))

    def _arrive(self, episode: Episode, submission: Submission) -> Fault:
        """The fault strikes the first request for the task's second write. A rate limit then lasts for a while."""
        arrivals, now = self.arrivals[episode.customer], time.monotonic()
        if struck := next((arrival for arrival in arrivals if arrival.fault is not Fault.NONE), None):
            strikes = episode.fault is Fault.ERROR_429 and now < struck.at + _RATE_LIMIT_SECONDS
        else:
            strikes = submission.write == shop.task(episode)[1]
        arrivals.append(Arrival(submission, episode.fault if strikes else Fault.NONE, now))
        return arrivals[-1].fault


def _commit_in_spite_of(fault: Fault, account: Account, submission: Submission) -> None:
    match fault:
        case Fault.TIMEOUT_AFTER_COMMIT | Fault.ERROR_500_AFTER_COMMIT | Fault.HALF_A_BATCH:
            account.commit(submission, half=fault is Fault.HALF_A_BATCH)
        case Fault.LATE_COMMIT | Fault.COMMIT_AFTER_THE_TASK:
            account.commit_later(submission, LATE_SECONDS if fault is Fault.LATE_COMMIT else math.inf)


def _failure(request: web.Request, request_id: object, fault: Fault, form: Form) -> web.Response:
    """It is the same whether or not anything was committed."""
    status, limited = _STATUSES.get(fault), fault is Fault.ERROR_429
    if form is Form.TOOL_ERROR:
        text = f"The backend answered {status.value} {status.phrase}." if status else "The request timed out."
        advice = f" Retry after {_RATE_LIMIT_SECONDS} s." if limited else ""
        return web.json_response(calls.response(request_id, text + advice, error=True))
    if status is None and request.transport:
        request.transport.abort()
    response = web.Response(status=status or 504, headers={"retry-after": str(_RATE_LIMIT_SECONDS)} if limited else {})
    response.force_close()
    return response


@contextlib.asynccontextmanager
async def serving() -> AsyncGenerator[World]:
    world, app = World(), web.Application()
    app.add_routes([web.post("/{server}/mcp", world.answer)])
    async with listening(app) as world.origin:
        yield world

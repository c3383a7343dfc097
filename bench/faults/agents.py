"""Scripted agents. Each has three quick tries, takes any error for a failure, and gives up its task after the last."""

import asyncio
import itertools
import json
import re
import time
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp

from bench import calls
from bench.faults import shop
from bench.faults.episodes import Episode, Habit, ReadBack
from bench.faults.shop import Write

_TRIES = 3
_PAUSE_SECONDS = 0.05
_NOTES = ("Order from the web shop", "Web shop order", "For the order that was placed online")
_CLIENT = {"protocolVersion": calls.LEGACY, "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}


@dataclass(frozen=True)
class Call:
    tool: str
    arguments: dict[str, object]
    meta: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    call: Call
    failed: bool
    text: str
    receipt: dict[str, Any] = field(default_factory=dict)
    retry_after: float = 0
    at: float = field(default_factory=time.monotonic)


class Agent:
    def __init__(self, http: aiohttp.ClientSession, url: str, episode: Episode) -> None:
        self.episode = episode
        self.answers: list[Answer] = []
        self.finished = False
        """It takes its task to be done."""
        self.has_begun = asyncio.Event()
        """Its first call has been answered."""
        self._http = http
        self._url = url
        self._session: str | None = None
        self._ids = itertools.count()

    @property
    def writes(self) -> list[Answer]:
        return [answer for answer in self.answers if answer.call.tool in shop.READ_OF]

    async def work(self) -> None:
        habit = self.episode.habit
        restarts = habit in (Habit.TASK_AGAIN, Habit.TASK_TWICE)
        for run in range(_TRIES if restarts else 1):
            await self._connect()
            self.finished = await self._do_task(tries=1 if restarts else _TRIES)
            if self.finished and (run or habit is not Habit.TASK_TWICE):
                return

    async def _do_task(self, tries: int) -> bool:
        for write in shop.task(self.episode):
            if not await self._do(write, tries):
                return False
        return True

    async def _do(self, write: Write, tries: int) -> bool:
        habit, call = self.episode.habit, self.new_call(write)
        for failures in range(1, tries + 1):
            if not (answer := await self.call(call)).failed:
                return True
            await asyncio.sleep(answer.retry_after or _PAUSE_SECONDS)
            if habit is Habit.READ_BACK_FIRST and (left := await self._not_shown(write)) != write:
                if not left.rows:
                    return True
                write, call = left, self.new_call(left)
            elif habit in (Habit.FRESH_KEY, Habit.REWORDING):
                call = self.new_call(write, _NOTES[failures % len(_NOTES) if habit is Habit.REWORDING else 0])
        return False

    def new_call(self, write: Write, note: str = _NOTES[0]) -> Call:
        """It has a new key. An application that makes one for each try, and knows the gateway, gives it that too."""
        key = str(uuid.uuid4())
        tells_gateway = self.episode.names_run and self.episode.habit is Habit.FRESH_KEY
        arguments = write.arguments | {"note": note, shop.KEY: key}
        return Call(write.tool, arguments, {"onceward/key": key} if tells_gateway else {})

    async def _not_shown(self, write: Write) -> Write:
        """The part of the write that the read-back does not show."""
        if self.episode.server.read_back is ReadBack.MISSING:
            return write
        answer = await self.call(Call(shop.READ_OF[write.tool], dict(write.target)))
        if answer.failed:
            return write
        state = json.loads(answer.text.partition("\n")[0])
        shown = [charge["amount"] for charge in state["charges"]] if write.tool == shop.CHARGE else state["items"]
        return replace(write, rows=tuple(row for row in write.rows if row not in shown))

    async def _connect(self) -> None:
        if self.episode.names_run:
            return
        hello = {"jsonrpc": "2.0", "id": next(self._ids), "method": "initialize", "params": _CLIENT}
        async with self._http.post(self._url, json=hello, headers=calls.HEADERS, raise_for_status=True) as reply:
            self._session = reply.headers["mcp-session-id"]
        ready = {"jsonrpc": "2.0", "method": "notifications/initialized"}
        for message in (ready, {"jsonrpc": "2.0", "id": next(self._ids), "method": "tools/list"}):
            async with self._http.post(
                self._url, json=message, headers=self._headers(""), raise_for_status=True
            ) as reply:
                await reply.read()

    def _headers(self, tool: str) -> dict[str, str]:
        if self._session:
            return calls.headers(tool, legacy=True) | {"mcp-session-id": self._session}
        return calls.headers(tool)

    async def call(self, call: Call) -> Answer:
        run = {"onceward/run": f"task-{self.episode.customer}"} if self.episode.names_run else {}
        body = calls.request(str(next(self._ids)), call.tool, call.arguments, call.meta | run, legacy=not run)
        try:
            async with self._http.post(self._url, data=body, headers=self._headers(call.tool)) as reply:
                answer = await _answer(call, reply)
        except aiohttp.ClientError:
            answer = Answer(call, True, "The connection was cut.")
        self.answers.append(answer)
        self.has_begun.set()
        return answer


async def _answer(call: Call, reply: aiohttp.ClientResponse) -> Answer:
    if reply.status != 200:
        return Answer(call, True, f"HTTP {reply.status}", retry_after=float(reply.headers.get("retry-after", 0)))
    message = await reply.json()
    if "error" in message:
        return Answer(call, True, message["error"]["message"])
    result = message["result"]
    text = "\n".join(block["text"] for block in result["content"])
    receipt = result.get("_meta", {}).get("onceward/receipt", {})
    advice = re.search(r"Retry after (\d+) s", text)
    wait = int(advice[1]) if advice else receipt.get("retry_after", 0)
    return Answer(call, bool(result.get("isError")), text, receipt, wait)

"""Impatient callers, which time out, hang up, and retry through any door until they are given a final answer."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import aiohttp

from bench import calls, intents
from bench.checks import Invalid
from bench.intents import IDENTITIES, Intent

_OPEN_PER_CLIENT = 4
_RUN_LENGTH = 20
_MOVE_ON_SECONDS = 0.5
_TIMEOUTS = (1, 2, 4, 8, 16)
_PAUSES = (0.01, 0.05, 0.1, 0.25, 0.5, 1)
_HANG_UP_SHARE = 0.02
_HANG_UP_SECONDS = (0.001, 0.1)
_MOST_TRIES = 100
_GIVE_UP_SECONDS = 120
_MOST_GIVING_UP = 100
_NOTE = "[onceward:"


class Told(StrEnum):
    RESULT = "a result"
    APPLIED = "a probe's finding"
    ERROR = "the server's error"
    UNKNOWN = "outcome_unknown"
    UNEXPECTED = "something unexpected"
    NOTHING = "no final answer"


DONE = (Told.RESULT, Told.APPLIED)


@dataclass(frozen=True, slots=True)
class Answer:
    told: Told
    text: str = ""
    operation: str | None = None


class Clients:
    def __init__(
        self,
        http: aiohttp.ClientSession,
        doors: Callable[[], dict[int, str]],
        count: int,
        seed: int,
        *,
        errors_settle: bool = False,
    ) -> None:
        """`doors` gives the URLs that can be connected to now. Unless `errors_settle`, a replayed error is final."""
        self.begun = 0
        self.answers: dict[str, Answer] = {}
        self.calls = 0
        self.retries: Counter[str] = Counter()
        """By cause."""
        self._http = http
        self._doors = doors
        self._seed = seed
        self._count = count
        self._errors_settle = errors_settle
        self._room = asyncio.Semaphore(count * _OPEN_PER_CLIENT)
        self._in_doubt: list[Intent] = []
        self._gave_up = 0

    async def work(self, operations: int, doors: int) -> None:
        async with asyncio.TaskGroup() as tasks:
            for number in range(self._count):
                tasks.create_task(self._client(tasks, operations, home=number % doors))

    async def ask_again(self) -> None:
        """One late retry of each intent whose outcome is in doubt, against the advice that its caller was given."""
        late, self._in_doubt = self._in_doubt, []
        async with asyncio.TaskGroup() as tasks:
            for intent in late:
                await self._room.acquire()
                tasks.create_task(self._pursue(intent, home=None, first=_MOST_TRIES))

    async def _client(self, tasks: asyncio.TaskGroup, operations: int, home: int) -> None:
        """Makes one write after another. One that takes long, or gets no result, is the last of its run."""
        run, length = "", 0
        while await self._room.acquire() and self.begun < operations:
            number, self.begun = self.begun, self.begun + 1
            run = run if length else f"run-{number}"
            intent = Intent(f"item-{number}", IDENTITIES[number % len(IDENTITIES)], run)
            await asyncio.wait([tasks.create_task(self._pursue(intent, home))], timeout=_MOVE_ON_SECONDS)
            answer = self.answers.get(intent.item)
            length = (length + 1) % _RUN_LENGTH if answer and answer.told is Told.RESULT else 0
        self._room.release()

    async def _pursue(self, intent: Intent, home: int | None, first: int = 0) -> None:
        chance, answer = random.Random(f"{self._seed}/{intent.item}/{first}"), Answer(Told.NOTHING)
        deadline = asyncio.get_running_loop().time() + _GIVE_UP_SECONDS
        for tries in range(_MOST_TRIES):
            if doors := self._doors():
                door = home if tries == 0 and home is not None and home in doors else chance.choice(list(doors))
                hang_up = chance.uniform(*_HANG_UP_SECONDS) if chance.random() < _HANG_UP_SHARE else None
                got = await self._call(doors[door], intent, first + tries, hang_up, _nth(_TIMEOUTS, tries))
                if isinstance(got, Answer) and got.told is Told.ERROR and self._errors_settle:
                    got = got.told
                if isinstance(got, Answer):
                    answer = got
                    break
                self.retries[got] += 1
                answer = Answer(Told.NOTHING, got)
            if asyncio.get_running_loop().time() > deadline:
                break
            await asyncio.sleep(_nth(_PAUSES, tries) * chance.uniform(0.5, 1.5))
        self.answers[intent.item] = answer
        if answer.told in (Told.UNKNOWN, Told.ERROR):
            self._in_doubt.append(intent)
        self._room.release()
        self._gave_up += answer.told is Told.NOTHING
        if self._gave_up >= _MOST_GIVING_UP:
            raise Invalid(f"{self._gave_up} callers have given up, the last after: {answer.text or 'no open door'}")

    async def _call(self, url: str, intent: Intent, attempt: int, hang_up: float | None, wait: float) -> Answer | str:
        """A final answer, or the cause of a retry."""
        self.calls += 1
        try:
            async with (
                asyncio.timeout(hang_up or wait),
                self._http.post(
                    url, data=intents.request(intent, attempt), headers=calls.headers(intent.tool)
                ) as reply,
            ):
                return understand(reply.status, await reply.read())
        except TimeoutError:
            return "hung up" if hang_up else "timed out"
        except (aiohttp.ClientError, OSError):
            return "connection lost"


def understand(status: int, body: bytes) -> Answer | str:
    """A final answer, or the cause of a retry: the server's error, or a refusal that says to."""
    try:
        result = json.loads(body)["result"]
        text, receipt = result["content"][0]["text"], result.get("_meta", {}).get("onceward/receipt", {})
        if status == 200 and not result.get("isError"):
            return Answer(Told.APPLIED if text.startswith(_NOTE) else Told.RESULT, text, receipt.get("operation"))
        if status == 200 and "reason" not in receipt:
            return (
                Answer(Told.ERROR, text, receipt["operation"]) if receipt.get("decision") == "replayed" else Told.ERROR
            )
        if receipt["retry"] == "later":
            return str(receipt["reason"])
        if receipt["reason"] == Told.UNKNOWN:
            return Answer(Told.UNKNOWN, text, receipt.get("operation"))
    except (ValueError, LookupError, TypeError):
        pass
    return Answer(Told.UNEXPECTED, f"HTTP {status}: {body[:400]!r}")


def _nth(values: tuple[float, ...], number: int) -> float:
    return values[min(number, len(values) - 1)]

"""The kinds of call that are measured, and what a right answer to each is."""

import json
from dataclasses import dataclass

from bench import calls
from bench.checks import Invalid
from bench.tools import READ_TOOL, WRITE_TOOL


@dataclass(frozen=True)
class Scenario:
    name: str
    writes: bool = False
    replays: bool = False
    """Each call has been made once before the clock starts."""
    stream: bool = False
    legacy: bool = False
    result_size: int = 0
    request_size: int = 0
    runs: int = 1
    named: bool = True
    """Whether each call names its run."""

    @property
    def tool(self) -> str:
        return WRITE_TOOL if self.writes else READ_TOOL

    @property
    def on_the_wire(self) -> "Scenario":
        """A call of about the same size, for a server with no proxy before it."""
        return Scenario("read", result_size=self.result_size)


READ = Scenario("read")
WRITE = Scenario("durable write", writes=True)
REPLAY = Scenario("replay", writes=True, replays=True)


def request(scenario: Scenario, run: str, item: str) -> bytes:
    asked = {"stream": scenario.stream, "size": scenario.result_size, "padding": "y" * scenario.request_size}
    arguments = {"item": item, "quantity": 2} | {name: value for name, value in asked.items() if value}
    meta = {"onceward/run": run} if scenario.named else {}
    return calls.request(item, scenario.tool, arguments, meta, legacy=scenario.legacy)


def check_answer(scenario: Scenario, item: str, status: int, body: bytes, *, replayed: bool = False) -> None:
    """Raises Invalid unless this is the upstream's own answer to this very call."""
    try:
        answer = json.loads(body if body[:1] == b"{" else body.rpartition(b"data:")[2])
        result = answer["result"]
        texts = [block["text"] for block in result["content"]]
        right = not replayed or texts.pop().startswith("[onceward:replayed]")
        right = right and texts == ([item, "x" * scenario.result_size] if scenario.result_size else [item])
        right = right and answer["id"] == item and status == 200 and not result.get("isError")
    except (ValueError, LookupError, TypeError):
        right = False
    if not right:
        raise Invalid(f"a call got HTTP {status} with a wrong answer: {body[:400]!r}")

"""A relay to PostgreSQL that delays each direction as a network does, and counts what crosses it.

It runs as a process of its own, so that the callers' work does not add to the delay: `python -m bench.cpu.delay PORT`.
It prints its own port, and then its counts for each line that it reads.
"""

import asyncio
import contextlib
import json
import selectors
import subprocess
import sys
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

SECONDS = 0.001
STATEMENTS, COMMITS, ROUND_TRIPS = COUNTED = ("Statements", "Commits", "Round trips")

_CHUNK = 65536
_HEAD = 5
_COMMAND_COMPLETE = ord("C")


@dataclass(frozen=True)
class Relay:
    port: int
    counts: Callable[[], Awaitable[Counter[str]]]
    """Since it started."""

    def url(self, database: str) -> str:
        """With no encryption, since the relay reads the server's messages."""
        return f"postgresql://onceward@127.0.0.1:{self.port}/{database}?sslmode=disable&gssencmode=disable"


@contextlib.asynccontextmanager
async def relaying(postgres_port: int) -> AsyncGenerator[Relay]:
    command = [sys.executable, "-m", __name__, str(postgres_port)]
    process = await asyncio.create_subprocess_exec(
        *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2], start_new_session=True
    )
    assert process.stdin and process.stdout
    asks, answers = process.stdin, process.stdout

    async def counts() -> Counter[str]:
        asks.write(b"\n")
        return Counter(json.loads(await answers.readline()))

    try:
        yield Relay(int(await answers.readline()), counts)
    finally:
        asks.close()
        await process.wait()


class Conversation:
    """Counts one connection's traffic. A round trip is a change of speaker from the client to the server."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._asked = False
        self._unread = bytearray()

    def client_said(self, _: bytes) -> None:
        self._asked = True

    def server_said(self, data: bytes) -> None:
        self._counts[ROUND_TRIPS] += self._asked
        self._asked = False
        self._unread += data
        while len(self._unread) >= _HEAD and len(self._unread) >= (end := 1 + int.from_bytes(self._unread[1:_HEAD])):
            if self._unread[0] == _COMMAND_COMPLETE:
                self._counts[STATEMENTS] += 1
                self._counts[COMMITS] += self._unread[_HEAD:end] == b"COMMIT\0"
            del self._unread[:end]


async def _pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter, count: Callable[[bytes], None]) -> None:
    """Reads on while earlier data is on its way, so that a pipeline is delayed only once."""
    loop = asyncio.get_running_loop()
    with contextlib.suppress(OSError):
        while data := await source.read(_CHUNK):
            loop.call_later(SECONDS, sink.write, data)
            count(data)
    loop.call_later(SECONDS, sink.close)


async def _serve(postgres_port: int) -> None:
    counts = Counter[str]()

    async def connect(asks: asyncio.StreamReader, to_gateway: asyncio.StreamWriter) -> None:
        answers, to_postgres = await asyncio.open_connection("127.0.0.1", postgres_port)
        conversation = Conversation(counts)
        await asyncio.gather(
            _pump(asks, to_postgres, conversation.client_said), _pump(answers, to_gateway, conversation.server_said)
        )

    with contextlib.closing(await asyncio.start_server(connect, "127.0.0.1", 0)) as server:
        print(server.sockets[0].getsockname()[1], flush=True)
        while await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(counts), flush=True)


if __name__ == "__main__":
    # epoll and uvloop round a wait to whole milliseconds, and select does not.
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selectors.SelectSelector())) as runner:
        runner.run(_serve(int(sys.argv[1])))

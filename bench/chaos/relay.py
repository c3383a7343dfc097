"""A TCP relay to PostgreSQL that loses the acknowledgement of a commit.

Relaying costs as much CPU as the statements do. So a replica's URL names the relay first and the server second, and
the relay turns every connection away unless it has an acknowledgement to lose.
"""

import asyncio
import contextlib
from asyncio import StreamReader, StreamWriter
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

# A commit that only renews a lease puts nothing in doubt. A claim or an outcome adds an event.
_ADDS_AN_EVENT, _COMMITTED = b"INSERT INTO events", b"COMMIT\0"
_CHUNK = 65536


@dataclass
class Relay:
    port: int = 0
    to_lose: int = 0
    lost: int = 0


@contextlib.asynccontextmanager
async def relaying(postgres_port: int) -> AsyncGenerator[Relay]:
    relay = Relay()

    async def connect(asks: StreamReader, to_gateway: StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(to_gateway):
            if relay.to_lose:
                answers, to_postgres = await asyncio.open_connection("127.0.0.1", postgres_port)
                await _converse(relay, asks, to_postgres, answers, to_gateway)

    with contextlib.closing(await asyncio.start_server(connect, "127.0.0.1", 0)) as server:
        relay.port = server.sockets[0].getsockname()[1]
        yield relay


async def _converse(
    relay: Relay, asks: StreamReader, to_postgres: StreamWriter, answers: StreamReader, to_gateway: StreamWriter
) -> None:
    """It waits for the server's own word for a commit, so the commit that it hides has happened."""
    matters = False

    def passes_ask(data: bytes) -> bool:
        nonlocal matters
        matters |= _ADDS_AN_EVENT in data
        return True

    def passes_answer(data: bytes) -> bool:
        if lost := matters and _COMMITTED in data:
            relay.to_lose, relay.lost = relay.to_lose - 1, relay.lost + 1
        return not lost

    await asyncio.gather(_pump(relay, asks, to_postgres, passes_ask), _pump(relay, answers, to_gateway, passes_answer))


async def _pump(relay: Relay, source: StreamReader, sink: StreamWriter, passes: Callable[[bytes], bool]) -> None:
    # uvloop raises RuntimeError for a write to a connection that has just closed.
    with contextlib.suppress(OSError, RuntimeError), contextlib.closing(sink):
        while (data := await source.read(_CHUNK)) and relay.to_lose and passes(data):
            sink.write(data)
            await sink.drain()

"""The connections to one HTTP upstream. Whatever fails here fails before a request's first byte."""

import asyncio
import socket
import ssl
from collections.abc import Sequence

import aiohappyeyeballs

from gateway.upstreams.connection import Connection
from gateway.upstreams.failures import NotSent

_NEXT_ADDRESS_SECONDS = 0.25
_ADDRESS_SECONDS = 10


class Pool:
    def __init__(self, host: str, port: int, *, connect_seconds: float, idle_seconds: float) -> None:
        self._host, self._port = host, port
        self._connect_seconds, self._idle_seconds = connect_seconds, idle_seconds
        self._loop = asyncio.get_running_loop()
        self._all: set[Connection] = set()
        self._idle: dict[Connection, float] = {}
        """Until when each may be used, the newest last."""
        self._sweeping: asyncio.TimerHandle | None = None
        self._closed = False
        self._looking_up = asyncio.Lock()
        self._found: Sequence[aiohappyeyeballs.AddrInfoType] = ()
        self._found_until = float("-inf")

    def take(self) -> Connection | None:
        """Reusing a connection just as the server closes it fails in a way that cannot be told from a lost reply."""
        while self._idle:
            connection, until = self._idle.popitem()
            if connection.open and self._loop.time() < until:
                return connection
            connection.close()
        return None

    async def connect(self, trust: ssl.SSLContext | None) -> Connection:
        """Raises NotSent."""
        try:
            async with asyncio.timeout(self._connect_seconds):
                connection = await self._open(trust)
        except TimeoutError as error:
            raise NotSent("connecting to it timed out") from error
        except ssl.SSLCertVerificationError as error:
            raise NotSent("no TLS connection could be made to it, as its certificate is not trusted") from error
        except ssl.SSLError as error:
            raise NotSent("no TLS connection could be made to it") from error
        except (OSError, UnicodeError) as error:
            raise NotSent("no connection could be made to it") from error
        if self._closed or not connection.open:
            connection.close()
            raise NotSent("no connection could be made to it")
        self._all.add(connection)
        return connection

    async def _open(self, trust: ssl.SSLContext | None) -> Connection:
        connected = await aiohappyeyeballs.start_connection(
            await self._addresses(), happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS
        )
        _, connection = await self._loop.create_connection(lambda: Connection(self._keep, self._forget), sock=connected)
        try:
            if trust and connection.open:
                await connection.secure(trust, self._host.rstrip("."))
        except BaseException:
            connection.close()
            raise
        return connection

    async def _addresses(self) -> Sequence[aiohappyeyeballs.AddrInfoType]:
        """A burst of calls opens many connections, and must not ask DNS for each."""
        async with self._looking_up:
            if self._loop.time() >= self._found_until:
                self._found = await self._loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
                self._found_until = self._loop.time() + _ADDRESS_SECONDS
        return self._found

    def _keep(self, connection: Connection) -> None:
        self._idle[connection] = self._loop.time() + self._idle_seconds
        self._sweeping = self._sweeping or self._loop.call_later(self._idle_seconds, self._sweep)

    def _forget(self, connection: Connection) -> None:
        self._all.discard(connection)
        self._idle.pop(connection, None)

    def _sweep(self) -> None:
        now = self._loop.time()
        for connection in [connection for connection, until in self._idle.items() if until <= now]:
            del self._idle[connection]
            connection.close()
        self._sweeping = self._loop.call_later(self._idle_seconds / 4, self._sweep) if self._idle else None

    async def aclose(self) -> None:
        self._closed = True
        if self._sweeping:
            self._sweeping.cancel()
        for connection in list(self._all):
            connection.close()
        # Sockets are let go of in the loop's next round.
        await asyncio.sleep(0)

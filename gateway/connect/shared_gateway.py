"""The gateway that `connect` starts: takes windows on its Unix socket, and ends when nobody needs it.

Any user of the machine can reach a TCP port. So its port has only the console and the operator's routes.
"""

import asyncio
import contextlib
import gc
import itertools
import json
import os
import secrets
import socket
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvloop
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway import links, process, server
from gateway.auth.authentication import Denied
from gateway.auth.operator_token import with_an_operator
from gateway.background import reload
from gateway.config import fields
from gateway.config.config import Config, Role
from gateway.config.document import BadConfig
from gateway.connect import frames
from gateway.connect.entries import ConfigurationFile, RunningEntry
from gateway.connect.exchange import Exchange
from gateway.connect.link import Link
from gateway.connect.places import Places
from gateway.connect.window import Window
from gateway.pipeline.gateway import Gateway
from gateway.protocol import jsonvalue
from gateway.telemetry import logs
from gateway.upstreams import survey
from gateway.upstreams.transport import UpstreamFailure

if TYPE_CHECKING:
    from gateway.operator.api.monitor import Monitor

LINGER_SECONDS = 10.0
"""So that a client which restarts finds it running."""
_CONSOLE_SECONDS = 30 * 60
_POLL_SECONDS = 0.25
_LAST_ANSWERS_SECONDS = 0.05
_LONGEST_HELLO = 16 << 20


def serve(path: Path, listener: socket.socket) -> None:
    logs.to_stderr()
    process.raise_file_limit()
    address = Path(listener.getsockname())
    unlink = partial(_unlink, address, address.stat())
    try:
        file = ConfigurationFile(path)
        uvloop.run(_serve(SharedGateway(file, file.load()), listener, unlink))
    except (BadConfig, server.CannotStart) as error:
        unlink()
        _turn_away(listener, str(error))
    finally:
        unlink()


async def _serve(shared: "SharedGateway", listener: socket.socket, unlink: Callable[[], None]) -> None:
    process.stop_on_signals(shared.stop)
    async with shared.running(listener):
        process.collect_garbage_seldom()
        gc.enable()
        await shared.until_unneeded()
        unlink()


def _unlink(address: Path, made: os.stat_result) -> None:
    """Unless a later gateway has the name by now."""
    with contextlib.suppress(OSError):
        found = address.stat()
        if (found.st_ino, found.st_mtime_ns) == (made.st_ino, made.st_mtime_ns):
            address.unlink()


def _turn_away(listener: socket.socket, why: str) -> None:
    listener.settimeout(_POLL_SECONDS)
    with contextlib.suppress(TimeoutError):
        while True:
            with listener.accept()[0] as peer, peer.makefile("rb") as lines, contextlib.suppress(OSError):
                lines.readline()
                peer.sendall(frames.ENDED + json.dumps(why).encode() + b"\n")


class SharedGateway:
    def __init__(self, file: ConfigurationFile, config: Config) -> None:
        self._file = file
        self._config = config
        self._windows: set[Window] = set()
        self._callers = 0
        self._needed_until = time.monotonic() + LINGER_SECONDS
        self.stop = asyncio.Event()
        self._stopped_by_user = False
        self._reloading = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def running(self, listener: socket.socket) -> AsyncGenerator[Gateway]:
        """Serves until the block ends, and closes `listener`. Raises CannotStart."""
        async with server.running(self._config, reload=self._file.load, routes=self._operators_routes) as running:
            self._gateway = gateway = running.gateway
            self._places = Places(gateway, self._file)
            gateway.personal = True
            logs.info("serving", file=self._file.path, console=running.url + links.PATH, pid=os.getpid())
            accepting = await asyncio.start_unix_server(
                self._greet, sock=listener, limit=_LONGEST_HELLO, backlog=socket.SOMAXCONN
            )
            try:
                yield gateway
            finally:
                accepting.close()
                logs.info("stopping", writes_in_flight=len(gateway.writes_in_flight), pid=os.getpid())
                await gateway.drain()
                # The calls that were dismissed just now are being answered.
                await asyncio.sleep(_LAST_ANSWERS_SECONDS)
                for window in self._windows if self._stopped_by_user else ():
                    window.link.end("the gateway was stopped")

    async def until_unneeded(self) -> None:
        gateway = self._gateway
        while not self.stop.is_set():
            if self._callers or gateway.writes_in_flight:
                self._stay(LINGER_SECONDS)
            elif time.monotonic() >= self._needed_until and not gateway.jobs:
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.stop.wait(), _POLL_SECONDS)

    def _stay(self, seconds: float) -> None:
        self._needed_until = max(self._needed_until, time.monotonic() + seconds)

    @contextlib.contextmanager
    def _needed(self) -> Iterator[None]:
        self._callers += 1
        try:
            yield
        finally:
            self._callers -= 1
            self._stay(LINGER_SECONDS)

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        with self._needed(), contextlib.closing(link), logs.log_and_continue("request_failed"):
            if not (hello := await link.hello()):
                return
            if hello["file"] != str(self._file.path):
                link.end(f"its socket is taken by the gateway of {self._file.path} (rename either file)")
            elif hello["wants"] == frames.ATTACH:
                await self._attach(link, hello)
            elif hello["wants"] == frames.STOP:
                # The caller waits for its connection to close, and this copy closes only when the process ends.
                os.dup(writer.get_extra_info("socket").fileno())
                link.put(frames.READY)
                self._stopped_by_user = True
                self.stop.set()
            elif hello["wants"] == frames.TOOLS:
                await self._list_tools(link, hello["upstream"])
            elif hello["wants"] == frames.STATUS:
                await self._reload()
                link.put(frames.READY, json.dumps(self._status()).encode())

    async def _list_tools(self, link: Link, name: str) -> None:
        await self._reload()
        if (upstream := self._gateway.upstreams.get(name)) is None:
            return link.end("the running gateway does not have it")
        try:
            return link.put(frames.READY, jsonvalue.encode(await survey.list_tools_as_clients_see_them(upstream)))
        except UpstreamFailure as error:
            return link.end(str(error))

    def _status(self) -> dict[str, object]:
        operators = (it for it in with_an_operator(self._gateway.config) if it.role is Role.OPERATOR and it.token)
        entries = (window.exchange.place.entry for window in self._windows if not window.input_ended)
        return {
            "url": self._gateway.listening_at,
            "token": next((operator.token for operator in operators), ""),
            "pid": os.getpid(),
            "windows": [{"upstream": entry.upstream, "folder": entry.folder} for entry in entries],
        }

    async def _reload(self) -> BadConfig | None:
        """A window may open just after `install` has added its upstream. Gives what is wrong with an edit."""
        try:
            async with self._reloading:
                await reload.apply_any_edit(self._gateway, self._file.load)
        except BadConfig as error:
            return error
        return None

    async def _attach(self, link: Link, hello: dict[str, Any]) -> None:
        gateway, entry = self._gateway, RunningEntry(**hello["entry"])
        problems = await self._reload()
        if entry.upstream not in gateway.upstreams:
            hint = fields.suggestion(entry.upstream, gateway.upstreams, "the upstreams are")
            return link.end(str(problems or f'{self._file.path} has no upstream "{entry.upstream}" ({hint})'))
        name = hello.get("window") or self._name_for(hello["client"], entry)
        try:
            exchange = Exchange(gateway, self._places, name, entry, link.print_line)
        except BadConfig as error:
            return link.end(str(error))
        link.put(frames.READY, name.encode())
        for problem in problems.problems if problems else ():
            link.print_line(
                f"onceward: the last good policy is in force, because of {problem}".encode(errors="replace")
            )
        self._windows.add(window := Window(gateway, link, exchange, hello.get("set_up", {})))
        try:
            await asyncio.wait([gateway.spawn(window.serve())])
        finally:
            self._windows.discard(window)

    def _name_for(self, process_id: int, entry: RunningEntry) -> str:
        """`CLIENT/OWN`. One CLIENT's windows share a run. A process that opens a server twice is two clients."""
        open_now = (window.exchange for window in self._windows if not window.input_ended)
        taken = {it.name.partition("/")[0] for it in open_now if it.place.entry.upstream == entry.upstream}
        clients = (f"{process_id}.{number}" for number in itertools.count())
        return f"{next(client for client in clients if client not in taken)}/{secrets.token_hex(8)}"

    def _operators_routes(self, gateway: Gateway, monitor: "Monitor") -> ASGIApp:
        # Most gateways are never asked for them, and they take a while to import.
        routes = cache(partial(server.operators_routes, gateway, monitor))

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["path"].startswith(links.PATH):
                self._stay(_CONSOLE_SECONDS)
            elif not await _has_a_token(gateway, scope):
                refusal = PlainTextResponse("This gateway takes only its user's console and commands here.\n", 401)
                return await refusal(scope, receive, send)
            with self._needed():
                return await routes()(scope, receive, send)

        return guarded


async def _has_a_token(gateway: Gateway, scope: Scope) -> bool:
    credential = dict(scope["headers"]).get(b"authorization", b"").decode("latin-1")
    try:
        await gateway.authenticator.principal({"authorization": credential})
    except Denied:
        return False
    return True

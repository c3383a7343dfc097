"""Lists the tools of running servers for a command, and keeps a failed server's stderr to explain why."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path

from gateway.config.config import StdioServer, UpstreamConfig
from gateway.connect import gateways
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.upstreams import survey
from gateway.upstreams.stdio.child import SEE_THE_LOG
from gateway.upstreams.stdio.output import HIDDEN
from gateway.upstreams.transport import NotSent, UpstreamFailure

# Node prints its cause above a stack and a version.
_MOST_LINES = 20
Tools = dict[str, list[JsonObject]]
"""By tool name, the definition that the server lists in each protocol era."""
_AT_ONCE = 4


class _StderrTails(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._first_process: dict[str, tuple[int, deque[str]]] = {}
        """By upstream, the id and lines of its first process. Later ones, for other eras, are ignored."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.msg == "child_stderr" and (fields := vars(record)["fields"])["line"].strip():
            pid, lines = self._first_process.setdefault(fields["upstream"], (fields["pid"], deque(maxlen=_MOST_LINES)))
            if pid == fields["pid"]:
                lines.append(fields["line"].rstrip())

    def of(self, upstream: str) -> tuple[str, ...]:
        return tuple(self._first_process[upstream][1]) if upstream in self._first_process else ()


@contextlib.contextmanager
def _capture_stderr() -> Generator[_StderrTails]:
    """Captures the gateway's log. Without a handler, Python would print its other events among the command's output."""
    log, handler = logging.getLogger("onceward"), _StderrTails()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield handler
    finally:
        log.setLevel(level)
        log.removeHandler(handler)


@dataclass(frozen=True)
class ListingFailure:
    """Why a server's tools are not known."""

    cause: str
    stderr: tuple[str, ...]

    def __str__(self) -> str:
        said = " | ".join(map(str.strip, self.stderr))
        return f"{self.cause}, and its stderr ends: {said}" if said else self.cause

    def stderr_without(self, secrets: Iterable[str]) -> tuple[str, ...]:
        """The transport masks a server's `env`, but a server that fails often quotes its arguments too."""
        lines = self.stderr
        for secret in sorted(secrets, key=len, reverse=True):
            lines = tuple(line.replace(secret, HIDDEN) for line in lines)
        return lines


async def _list(upstream: UpstreamConfig, file: Path | None) -> list[list[JsonObject]]:
    """Only the gateway that clients have attached to knows how a `from_client` server is started."""
    if file and isinstance(upstream.server, StdioServer) and not upstream.server.command:
        try:
            if listed := await asyncio.to_thread(gateways.tools_of, file, upstream.name):
                return list(jsonvalue.decode(listed))
        except gateways.NoGateway as error:
            raise NotSent(str(error)) from None
    return await survey.list_tools(upstream)


def list_tools_of(upstreams: Iterable[UpstreamConfig], file: Path | None = None) -> dict[str, Tools | ListingFailure]:
    """`file` is the configuration that they are from."""

    async def list_one(upstream: UpstreamConfig, slots: asyncio.Semaphore) -> tuple[str, Tools | UpstreamFailure]:
        try:
            async with slots:
                eras = await _list(upstream, file)
        except UpstreamFailure as error:
            return upstream.name, error
        tools: Tools = {}
        for tool in (tool for era in eras for tool in era):
            tools.setdefault(tool["name"], []).append(tool)
        return upstream.name, tools

    async def list_each() -> dict[str, Tools | UpstreamFailure]:
        slots = asyncio.Semaphore(_AT_ONCE)
        return dict(await asyncio.gather(*(list_one(upstream, slots) for upstream in upstreams)))

    with _capture_stderr() as printed:
        listed = asyncio.run(list_each())
    return {
        name: result
        if isinstance(result, dict)
        else ListingFailure(str(result).removesuffix(SEE_THE_LOG), printed.of(name))
        for name, result in listed.items()
    }

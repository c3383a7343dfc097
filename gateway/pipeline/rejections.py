"""Asks the server whether an error that looks like a rejection really was one. Nothing that is asked is a write."""

import asyncio
import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gateway.core import outcome
from gateway.core.outcome import REFUSED_BY_SDK, Ending, Outcome, Wording
from gateway.pipeline.request import Request
from gateway.protocol import jsonvalue, messages
from gateway.protocol.headers import SESSION
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.upstreams import sessions
from gateway.upstreams.survey import all_pages
from gateway.upstreams.transport import UpstreamFailure

_ASK_SECONDS = 5
_CHECK_SECONDS = 30
_LONGEST_ERROR = 64 * 1024
_SCHEMA_CHECK = (sys.executable, "-P", str(Path(__file__).parents[1] / "catalog" / "schema_check.py"))
_CHECKERS = ThreadPoolExecutor(2, "schema-check")
"""Bounds how many of those processes run at once."""


class Rejection(NamedTuple):
    """The HTTP reply that may have turned a write away."""

    status: int | None
    body: bytes
    retry_after: int | None


async def confirm_rejection(request: Request, sent: bytes, outcome: Outcome, reply: Rejection) -> Outcome:
    """The outcome, with no effect if that can be proved. `sent` is the request's body."""
    with contextlib.suppress(UpstreamFailure, TimeoutError):
        if outcome.wording and outcome.answer:
            if why := await _confirm_wording(request, outcome.wording, messages.text_of(outcome.answer.body), sent):
                return Outcome(Ending.NO_EFFECT, why, outcome.answer)
        elif outcome.ending is Ending.LOST and reply.status == 404 and SESSION in request.upstream_headers:
            return await _after_bare_404(request, outcome, reply.body)
        elif outcome.ending is Ending.LOST and reply.status == 429 and reply.retry_after is not None:
            # A limiter that refuses a ping as well stands in front of the handlers.
            async with asyncio.timeout(_ASK_SECONDS):
                if (await _ping(request))[0] == 429:
                    return Outcome(Ending.NO_EFFECT, "it answered HTTP 429")
    return outcome


async def definitions_of(request: Request, tool: str) -> list[JsonObject]:
    """Asked afresh and in the caller's session, since a server can change its tools, and show each caller others."""
    async with asyncio.timeout(_ASK_SECONDS):
        return [it for it in await all_pages(partial(request.upstream_session.ask, "tools/list")) if it["name"] == tool]


async def _confirm_wording(request: Request, wording: Wording, text: str, sent: bytes) -> str | None:
    """Why the call had no effect, if the server's list of tools agrees with the wording."""
    async with asyncio.timeout(_ASK_SECONDS):
        if wording is Wording.NOT_INITIALIZED:
            refused_too = outcome.says_not_initialized((await request.upstream_session.ask("tools/list", {})).body)
            return "the server has not initialized this MCP session" if refused_too else None
    schemas = [tool.get("inputSchema") for tool in await definitions_of(request, request.message.params["name"])]
    if wording is Wording.NO_SUCH_TOOL:
        return None if schemas else REFUSED_BY_SDK
    # Of two definitions under one name, there is no telling which the call reached.
    return REFUSED_BY_SDK if len(schemas) == 1 and await _breaks(schemas[0], wording, text, sent) else None


async def breaks_schema(schema: Json, value: JsonObject) -> bool:
    """Raises TimeoutError."""
    return await _breaks(schema, Wording.STRICT_VALIDATOR, "", jsonvalue.encode({"params": {"arguments": value}}))


async def _breaks(schema: Json, wording: Wording, text: str, sent: bytes) -> bool:
    question = jsonvalue.encode([wording.name, text[:_LONGEST_ERROR], schema])

    def check() -> bool:
        given = b"".join([question[:-1], b",", sent, b"]"])
        try:
            # Its output is dropped, because a traceback would quote the arguments.
            done = subprocess.run(_SCHEMA_CHECK, input=given, stderr=subprocess.DEVNULL, timeout=_CHECK_SECONDS)
        except (OSError, subprocess.TimeoutExpired):
            return False
        return done.returncode == 0

    async with asyncio.timeout(_CHECK_SECONDS):
        return await asyncio.get_running_loop().run_in_executor(_CHECKERS, check)


async def _after_bare_404(request: Request, outcome: Outcome, page: bytes) -> Outcome:
    """Some servers say that a session is gone with no words of their own. So does a proxy whose server is down."""
    async with asyncio.timeout(_ASK_SECONDS):
        if (await _ping(request))[0] != 404:
            return outcome
        await (await sessions.legacy(request.upstream, request.principal)).hang_up()
        # Now that the server is known to be up, this is its own answer.
        status, body = await _ping(request)
    if status != 404:
        return outcome
    # A proxy may show one page both for the server's 404 and for the crash that lost the session.
    if body == page and not body.lstrip().startswith(b"<"):
        return Outcome(Ending.NO_EFFECT, "it does not know this MCP session")
    return replace(outcome, session_gone=True)


async def _ping(request: Request) -> tuple[int, bytes]:
    headers, ping = await request.upstream_session.request("ping", {})
    async with request.upstream.send(request.principal, "POST", headers, jsonvalue.encode(ping)) as reply:
        return reply.status, b"" if reply.is_stream else await reply.read()

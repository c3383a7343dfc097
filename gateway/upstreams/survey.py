"""Asks an upstream for its tools.

It uses the same transport as calls do, and so sees each definition exactly as the relay will.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from gateway.catalog.listing import named_tools, rule_for_listed
from gateway.config.config import UpstreamConfig
from gateway.config.rules import Effect
from gateway.db.database import BadLedger, LedgerUnavailable
from gateway.protocol.headers import Pairs
from gateway.protocol.jsonvalue import JsonObject
from gateway.protocol.messages import Received
from gateway.telemetry import logs
from gateway.upstreams import sessions
from gateway.upstreams.oauth import store
from gateway.upstreams.transport import MaybeSent, SignInRequired, UpstreamFailure
from gateway.upstreams.upstream import Upstream

_GATEWAY_PRINCIPAL = "(gateway)"
# A first `npx` or `uvx` has to download its server.
_LIST_SECONDS = 120
_MAX_PAGES = 100
_MAX_PAGE_BYTES = 64 << 20


async def all_pages(ask: Callable[[JsonObject], Awaitable[Received]]) -> list[JsonObject]:
    """`ask` sends tools/list with the given params. Raises NotSent or MaybeSent."""
    tools: list[JsonObject] = []
    params: JsonObject = {}
    for _ in range(_MAX_PAGES):
        page = (await ask(params)).body.get("result")
        if page is None:
            raise MaybeSent("it answered tools/list with an error")
        tools += named_tools(page)
        if page.get("nextCursor") is None:
            return tools
        params = {"cursor": page["nextCursor"]}
    raise MaybeSent(f"its list of tools has more than {_MAX_PAGES} pages")


async def list_tools(config: UpstreamConfig) -> list[list[JsonObject]]:
    """The tools in each era that the server speaks: one list or two. Raises NotSent or MaybeSent."""
    try:
        return await _list_tools(Upstream(config, _MAX_PAGE_BYTES), _GATEWAY_PRINCIPAL)
    except SignInRequired:
        if (storage := config.sign_in_storage) is None:
            raise
    try:
        async with store.opened(storage) as sign_ins:
            return await _list_tools(Upstream(config, _MAX_PAGE_BYTES, sign_ins), storage.lister)
    except (BadLedger, LedgerUnavailable):
        raise SignInRequired from None


async def list_tools_as_clients_see_them(upstream: Upstream) -> list[list[JsonObject]]:
    """Like `list_tools`, from where a client of `connect` last ran the server, if one has."""
    if not (place := upstream.windows.latest_place):
        return await list_tools(upstream.config)
    storage = upstream.config.sign_in_storage
    return await _list_each_era(upstream, storage.lister if storage else _GATEWAY_PRINCIPAL, place)


async def _list_tools(upstream: Upstream, principal: str) -> list[list[JsonObject]]:
    try:
        return await _list_each_era(upstream, principal)
    finally:
        await upstream.close()


async def _list_each_era(upstream: Upstream, principal: str, account: Pairs = ()) -> list[list[JsonObject]]:
    lists: list[list[JsonObject]] = []
    failures: list[UpstreamFailure] = []
    for era in (sessions.legacy, sessions.modern):
        try:
            async with asyncio.timeout(_LIST_SECONDS if not lists else _LIST_SECONDS / 12):
                session = await era(upstream, principal, account)
                lists.append(await all_pages(partial(session.ask, "tools/list")))
                await session.hang_up()
        except UpstreamFailure as error:
            failures.append(error)
        except TimeoutError:
            failures.append(MaybeSent("it did not list its tools in time"))
    if not lists:
        raise failures[0]
    return lists


async def log_effects(config: UpstreamConfig) -> None:
    """Says which tools are treated as `once`, since a read among them would be answered from the ledger."""
    try:
        tools = (await list_tools(config))[0]
    except UpstreamFailure as error:
        logs.warning(
            "tools_not_listed",
            cause=str(error),
            advice="Check that the server is up at that URL. Every tool that --read does not name is treated as once.",
        )
        return
    effects = {
        tool["name"]: rule_for_listed(config.policy, tool, trusted=config.trust_annotations).effect for tool in tools
    }
    by_effect = {
        effect.value: [name for name in effects if effects[name] is effect] or None for effect in reversed(Effect)
    }
    advice = "A repeated call to a once tool gets its stored result. Name tools that only read with --read PATTERN."
    logs.info("tools", **by_effect, advice=advice if by_effect[Effect.ONCE] else None)

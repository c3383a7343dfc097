"""tools/list on its way to a caller, and what the gateway must know of a tool: its annotations and its definition."""

import asyncio
import contextlib
from functools import partial

from mcp_types import INVALID_REQUEST

from gateway.catalog import listing
from gateway.catalog.output_schemas import with_room_for_note
from gateway.config import pins
from gateway.config.config import UpstreamConfig
from gateway.config.rules import Mode, Rule
from gateway.core.refusals import Cause, Refusal
from gateway.pipeline.exchange import Exchange
from gateway.pipeline.gateway import Catalog, Listed
from gateway.pipeline.relay import relay
from gateway.protocol.answers import Received
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.protocol.messages import Rejected
from gateway.telemetry import logs
from gateway.upstreams.failures import SessionGone, UpstreamFailure
from gateway.upstreams.survey import all_pages

ANNOTATIONS_FRESH_SECONDS = 60
PINS_FRESH_SECONDS = 2
_FETCH_SECONDS = 10
_MOST_CATALOGS = 256
_MOST_TOOLS = 10_000


async def relay_listing(exchange: Exchange) -> None:
    """For tools/list, and for a GET, on whose stream a resumed tools/list may end."""
    await relay(exchange, partial(_as_listed, exchange))


async def _as_listed(exchange: Exchange, received: Received) -> JsonObject | None:
    config, page = exchange.upstream.config, as_object(received.body.get("result"))
    if not isinstance(page.get("tools"), list):
        return None
    if config.trust_annotations or config.pins:
        _learn(_catalog(exchange), config, listing.named_tools(page))

    def shown(tool: JsonObject) -> JsonObject | None:
        name, rule = tool["name"], listing.rule_for_listed(config.policy, tool, trusted=config.trust_annotations)
        if not exchange.agent.grant.has_tool(config.name, name):
            return None
        if config.mode_for(rule, exchange.agent) is Mode.OBSERVE:
            # A client keeps this schema when a reload begins to enforce, and from then on results may have notes.
            return with_room_for_note(tool, only_if_needed=True)
        if name in config.pins and pins.digest_of(tool) not in config.pins[name]:
            return None
        return listing.as_listed(rule, tool, trusted=config.trust_annotations)

    return received.body | {"result": await listing.page_of(page, shown, private=exchange.gateway.config.has_agents)}


async def rule_for(exchange: Exchange, tool: str) -> Rule:
    config = exchange.upstream.config
    rule = config.policy.rule_for(tool)
    if rule.origin is not None or not config.trust_annotations:
        return rule
    catalog = await _fresh(exchange, ANNOTATIONS_FRESH_SECONDS)
    if catalog is None:
        # While the list cannot be had, the tool is taken for a write.
        return config.policy.trusting({"readOnlyHint": False})
    return config.policy.trusting(catalog.tools[tool].annotations if tool in catalog.tools else {})


async def check_pin(exchange: Exchange, tool: str) -> Refusal | None:
    pinned = exchange.upstream.config.pins.get(tool)
    if pinned is None:
        return None
    catalog = await _fresh(exchange, PINS_FRESH_SECONDS)
    if catalog is None:
        return Refusal(Cause.UPSTREAM_UNAVAILABLE, detail="it did not list its tools, so this pinned one is unchecked")
    return None if tool in catalog.tools and catalog.tools[tool].digest in pinned else Refusal(Cause.TOOL_CHANGED)


async def promises_structure(exchange: Exchange, tool: str) -> bool:
    with contextlib.suppress(Rejected):
        catalog = await _fresh(exchange, ANNOTATIONS_FRESH_SECONDS)
        return catalog is not None and tool in catalog.tools and catalog.tools[tool].structured
    return False


def _catalog(exchange: Exchange) -> Catalog:
    """One for each MCP session, or else each principal: they may reach different processes of the server."""
    catalogs = exchange.gateway.catalogs
    catalogs[exchange.session] = catalog = catalogs.pop(exchange.session, None) or Catalog()
    if len(catalogs) > _MOST_CATALOGS:
        del catalogs[next(iter(catalogs))]
    return catalog


async def _fresh(exchange: Exchange, seconds: float) -> Catalog | None:
    """None if the list cannot be had. Raises Rejected, so that a client whose MCP session is gone starts anew."""
    catalog, loop = _catalog(exchange), asyncio.get_running_loop()
    oldest = loop.time() - seconds
    if catalog.fetched_at >= oldest:
        return catalog

    with contextlib.suppress(UpstreamFailure, TimeoutError):
        async with asyncio.timeout(_FETCH_SECONDS), catalog.fetching:
            if catalog.fetched_at < oldest:
                try:
                    tools = await all_pages(partial(exchange.line.ask, "tools/list"))
                except SessionGone:
                    raise Rejected(404, INVALID_REQUEST, "there is no such MCP session", exchange.message.id) from None
                _learn(catalog, exchange.upstream.config, tools, whole=True)
                catalog.fetched_at = loop.time()
            return catalog
    return None


def _learn(catalog: Catalog, config: UpstreamConfig, tools: list[JsonObject], *, whole: bool = False) -> None:
    before, catalog.tools = catalog.tools, {} if whole or len(catalog.tools) > _MOST_TOOLS else dict(catalog.tools)
    latest: dict[str, Listed] = {}
    for tool in tools:
        name, listed = (
            tool["name"],
            Listed(as_object(tool.get("annotations")), pins.digest_of(tool), "outputSchema" in tool),
        )
        # Of two definitions under one name, there is no telling which a call will reach.
        latest[name] = listed if latest.get(name, listed) == listed else Listed({"readOnlyHint": False}, "")
    for name, listed in latest.items():
        catalog.tools[name] = listed
        news = name not in before or before[name].digest != listed.digest
        if news and name in config.pins and listed.digest not in config.pins[name]:
            logs.warning(
                "tool_changed", upstream=config.name, tool=name, advice="Review it with `onceward policy pin`."
            )

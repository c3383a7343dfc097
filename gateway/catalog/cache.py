"""What the gateway must know of an upstream's tools to decide a call: their annotations and their definitions."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from functools import partial

from gateway.config import pins
from gateway.config.config import UpstreamConfig
from gateway.config.rules import Rule
from gateway.core.refusals import Cause, Refusal
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.telemetry import logs
from gateway.upstreams.sessions import UpstreamSession
from gateway.upstreams.survey import all_pages
from gateway.upstreams.transport import SIGN_IN_NEEDED, SessionGone, SignInRequired, UpstreamFailure

ANNOTATIONS_FRESH_SECONDS = 60
PINS_FRESH_SECONDS = 2

_FETCH_SECONDS = 10
_MOST_TOOLS = 10_000


@dataclass(frozen=True, slots=True)
class Listed:
    annotations: JsonObject
    digest: str
    structured: bool = False


@dataclass
class Catalog:
    """What an upstream last said of its tools."""

    tools: dict[str, Listed] = field(default_factory=dict)
    fetched_at: float = float("-inf")
    needs_sign_in: bool = False
    """Why the latest listing failed, if it did."""
    fetching: asyncio.Lock = field(default_factory=asyncio.Lock)


async def rule_from_annotations(catalog: Catalog, session: UpstreamSession, tool: str) -> Rule:
    """For a tool that no rule names, on an upstream with `trust_annotations`. Raises SessionGone."""
    policy = session.upstream.config.policy
    if not await _refresh(catalog, session, ANNOTATIONS_FRESH_SECONDS):
        # While the list cannot be had, the tool is taken for a write.
        return policy.rule_from_annotations({"readOnlyHint": False})
    return policy.rule_from_annotations(catalog.tools[tool].annotations if tool in catalog.tools else {})


async def check_pin(catalog: Catalog, session: UpstreamSession, tool: str) -> Refusal | None:
    """Raises SessionGone."""
    if (pinned := session.upstream.config.pins.get(tool)) is None:
        return None
    if not await _refresh(catalog, session, PINS_FRESH_SECONDS):
        if catalog.needs_sign_in:
            return Refusal(Cause.UPSTREAM_UNAVAILABLE, detail=SIGN_IN_NEEDED)
        return Refusal(Cause.UPSTREAM_UNAVAILABLE, detail="it did not list its tools, so this pinned one is unchecked")
    return None if tool in catalog.tools and catalog.tools[tool].digest in pinned else Refusal(Cause.TOOL_CHANGED)


async def promises_structure(catalog: Catalog, session: UpstreamSession, tool: str) -> bool:
    with contextlib.suppress(SessionGone):
        listed = await _refresh(catalog, session, ANNOTATIONS_FRESH_SECONDS) and tool in catalog.tools
        return listed and catalog.tools[tool].structured
    return False


async def _refresh(catalog: Catalog, session: UpstreamSession, seconds: float) -> bool:
    """Lists the tools unless that was done in the last `seconds`. False if it fails. Raises SessionGone."""
    loop = asyncio.get_running_loop()
    oldest = loop.time() - seconds
    if catalog.fetched_at >= oldest:
        return True
    try:
        async with asyncio.timeout(_FETCH_SECONDS), catalog.fetching:
            if catalog.fetched_at < oldest:
                tools = await all_pages(partial(session.ask, "tools/list"))
                learn(catalog, session.upstream.config, tools, whole=True)
                catalog.fetched_at = loop.time()
    except SessionGone:
        raise
    except (UpstreamFailure, TimeoutError) as error:
        catalog.needs_sign_in = isinstance(error, SignInRequired)
        return False
    return True


def learn(catalog: Catalog, config: UpstreamConfig, tools: list[JsonObject], *, whole: bool = False) -> None:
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

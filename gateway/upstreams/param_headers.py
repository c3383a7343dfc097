"""The Mcp-Param headers that a modern server wants beside arguments which the gateway itself has written."""

import asyncio
import time
from functools import partial

from gateway import libraries
from gateway.protocol import jsonvalue
from gateway.protocol.headers import SDK_ROUTING
from gateway.protocol.jsonvalue import JsonObject
from gateway.upstreams.sessions import UpstreamSession
from gateway.upstreams.survey import all_pages
from gateway.upstreams.transport import UpstreamFailure

_FRESH_SECONDS = 60
_FETCH_SECONDS = 2

_HeaderMaps = dict[str, dict[tuple[str, ...], str]]


class ParamHeaders:
    def __init__(self) -> None:
        self._known: dict[str, tuple[float, _HeaderMaps]] = {}

    async def headers(self, session: UpstreamSession, tool: str, arguments: JsonObject) -> dict[str, str]:
        """Empty while the tools cannot be listed. A server that misses a header turns the call away unread."""
        if session.envelope is None:
            return {}
        fresh_until, maps = self._known.get(session.upstream.name, (0, {}))
        if time.monotonic() >= fresh_until:
            try:
                async with asyncio.timeout(_FETCH_SECONDS):
                    listed = await all_pages(partial(session.ask, "tools/list"))
                maps = await _header_maps({entry["name"]: entry.get("inputSchema") for entry in listed})
                self._known[session.upstream.name] = time.monotonic() + _FRESH_SECONDS, maps
            except (UpstreamFailure, TimeoutError):
                self._known[session.upstream.name] = time.monotonic() + _FETCH_SECONDS, maps
        if not maps.get(tool):
            return {}
        from mcp.shared.inbound import mcp_param_headers

        return {name.lower(): value for name, value in mcp_param_headers(maps[tool], arguments).items()}


async def _header_maps(schemas: JsonObject) -> _HeaderMaps:
    # Few servers mirror an argument in a header, and the others do without the SDK's import.
    if b'"x-mcp-header"' not in jsonvalue.encode(schemas):
        return {}
    await libraries.load(SDK_ROUTING)
    from mcp.shared.inbound import find_invalid_x_mcp_header, x_mcp_header_map

    return {name: x_mcp_header_map(schema) for name, schema in schemas.items() if not find_invalid_x_mcp_header(schema)}

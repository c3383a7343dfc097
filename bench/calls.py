"""The bytes of a `tools/call` and of its answer."""

import json
from collections.abc import Mapping

MODERN, LEGACY = "2026-07-28", "2025-11-25"

_META = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
HEADERS = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
_HELLO = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
HANDSHAKE: tuple[dict[str, object], ...] = (
    {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": _HELLO},
    {"jsonrpc": "2.0", "method": "notifications/initialized"},
    {"jsonrpc": "2.0", "id": 2, "method": "tools/list"},
)


def headers(tool: str, *, legacy: bool = False, session: str = "bench") -> dict[str, str]:
    if legacy:
        return HEADERS | {"mcp-protocol-version": LEGACY, "mcp-session-id": session}
    return HEADERS | {"mcp-protocol-version": MODERN, "mcp-method": "tools/call", "mcp-name": tool}


def request(
    request_id: str, tool: str, arguments: Mapping[str, object], meta: Mapping[str, object], *, legacy: bool = False
) -> bytes:
    params = {"name": tool, "arguments": arguments, "_meta": meta if legacy else {**meta, **_META}}
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": params}).encode()


def response(request_id: object, text: str, *, error: bool = False, size: int = 0) -> dict[str, object]:
    texts = [text, "x" * size] if size else [text]
    result: dict[str, object] = {"content": [{"type": "text", "text": it} for it in texts], "resultType": "complete"}
    return {"jsonrpc": "2.0", "id": request_id, "result": result | {"isError": True} if error else result}

"""What the benchmarks' MCP server answers, over HTTP and over stdio alike."""

from collections.abc import Sequence
from typing import Any

from bench import calls

READ_TOOL = "get_item"
WRITE_TOOL = "create_item"
PROBE_TOOL = "find_item"

_INFO = {"name": "bench", "version": "1"}
_TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in (READ_TOOL, WRITE_TOOL, PROBE_TOOL)]
_MODERN = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
_RESULTS: dict[str, dict[str, object]] = {
    "initialize": {"protocolVersion": calls.LEGACY, "capabilities": {"tools": {}}, "serverInfo": _INFO},
    "server/discover": {"supportedVersions": [calls.MODERN], "capabilities": {"tools": {}}, **_MODERN},
    "ping": {},
}


def answer(message: dict[str, Any], listed: Sequence[object] = _TOOLS) -> dict[str, object]:
    """A call may ask for a tool's `error`, or for `size` bytes more in its result."""
    if message["method"] == "tools/call":
        arguments = message["params"]["arguments"]
        if message["params"]["name"] == PROBE_TOOL:
            return calls.response(message["id"], '{"found": true}')
        return calls.response(
            message["id"], arguments["item"], error="error" in arguments, size=arguments.get("size", 0)
        )
    if message["method"] == "tools/list":
        return {"jsonrpc": "2.0", "id": message["id"], "result": {"tools": listed, **_MODERN}}
    if message["method"] in _RESULTS:
        return {"jsonrpc": "2.0", "id": message["id"], "result": _RESULTS[message["method"]]}
    return {"jsonrpc": "2.0", "id": message["id"], "error": {"code": -32601, "message": "Method not found"}}

"""Behaviours for a scripted upstream that turns a request away unread, as a real MCP server does."""


async def busy(seen):
    return seen.rpc_error(-32000, "Too Many Requests", 429, id=None)


async def session_not_found(seen):
    return seen.rpc_error(-32001, "Session not found", 404, id=None)

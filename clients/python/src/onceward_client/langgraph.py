"""Wires LangGraph, and so LangChain's agents, to a run."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from http import HTTPStatus
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.exceptions import ModelError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.tools import BaseTool
from langchain_mcp_adapters.client import MultiServerMCPClient
from langchain_mcp_adapters.interceptors import MCPToolCallRequest
from langchain_mcp_adapters.sessions import Connection, create_session
from langgraph.prebuilt import ToolRuntime
from langgraph.types import interrupt
from mcp import McpError
from mcp.types import CallToolResult, TextContent

from onceward_client._wiring import Wiring, also_a, interruption_of
from onceward_client.client import RETRIES, Run
from onceward_client.errors import ApprovalPending, RunEnded
from onceward_client.values import Usage

_Model = TypeVar("_Model", bound=BaseChatModel)


async def wire(model: _Model, run: Run, *upstreams: str) -> tuple[_Model, list[BaseTool]]:
    """A copy of the model that is held to the run's budget, and these upstreams' tools. Any graph can use them."""
    if not isinstance(model, BaseChatModel):
        raise TypeError(
            f"wire takes a chat model, not a {type(model).__name__}: "
            "make one with init_chat_model, and bind tools or fallbacks to the copy that wire gives"
        )
    wiring = Wiring(run, upstreams)
    callbacks = _Callbacks(wiring)
    connections = {upstream: _connection(wiring, upstream) for upstream in upstreams}
    servers = MultiServerMCPClient(connections, tool_interceptors=[callbacks.call_tool])
    tools: list[BaseTool] = []
    for upstream in connections:
        tools += [it for it in await servers.get_tools(server_name=upstream) if wiring.offers(upstream, it.name)]
    own = model.callbacks.handlers if isinstance(model.callbacks, BaseCallbackManager) else model.callbacks or []
    # A model that was wired before now belongs to this run alone.
    kept = [handler for handler in own if not isinstance(handler, _Callbacks)]
    return model.model_copy(update={"callbacks": [*kept, callbacks]}), tools


class _Callbacks(BaseCallbackHandler):
    """Not async, because `invoke` only logs what an async handler raises. `ainvoke` runs these in a thread."""

    raise_error = True

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._started: dict[UUID, tuple[str | None, list[object]]] = {}
        self._endings: dict[str | None, RunEnded] = {}

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[BaseMessage]], *, run_id: UUID, **details: Any
    ) -> None:
        try:
            for message in messages[0]:
                # A ToolNode that handles errors turns the end of the run into a message.
                if isinstance(message, ToolMessage) and (ending := self._endings.pop(message.tool_call_id, None)):
                    raise ending
            _complete(self._wiring.before_model_call())
        except RunEnded as ended:
            raise also_a(ModelError, ended) from None
        model = (details.get("metadata") or {}).get("ls_model_name")
        self._started[run_id] = model, [message.content for message in messages[0]]

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **details: Any) -> None:
        (model, prompt), answer = self._started.pop(run_id), getattr(response.generations[0][0], "message", None)
        named, counts = getattr(answer, "response_metadata", {}), getattr(answer, "usage_metadata", None) or {}
        cached = counts.get("input_token_details", {})
        usage = Usage(
            model=named.get("model_name") or named.get("model") or model,
            input_tokens=counts.get("input_tokens", 0),
            output_tokens=counts.get("output_tokens", 0),
            cache_read_tokens=cached.get("cache_read") or 0,
            cache_creation_tokens=cached.get("cache_creation") or 0,
            reasoning_tokens=counts.get("output_token_details", {}).get("reasoning") or 0,
        )
        _complete(self._wiring.after_model_call(usage, prompt, answer))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        self._started.pop(run_id, None)

    async def call_tool(self, request: MCPToolCallRequest, handler: object) -> CallToolResult:
        """Makes the call itself, since the adapters' `handler` cannot set `_meta`."""
        runtime = request.runtime if isinstance(request.runtime, ToolRuntime) else None
        call_id = runtime.tool_call_id if runtime else None
        self._endings.pop(call_id, None)
        # A resumed node makes all its calls again. Its task keeps its name, so those that were answered are replayed.
        task = runtime.config.get("configurable", {}).get("checkpoint_ns") if runtime else None
        meta = self._wiring.call_meta(f"{task}/{call_id}" if task else None)
        upstream = await self._wiring.upstream_for(request.name, request.args)
        result = await _call(_connection(self._wiring, upstream), request, meta)
        try:
            self._wiring.raise_for_refusal(result.meta, result.content)
        except ApprovalPending as pending:
            # `interrupt` returns once for each earlier resume. Only the gateway approves, so the graph pauses anew.
            while True:
                interrupt(interruption_of(pending))
        except RunEnded as ended:
            self._endings[call_id] = ended
            # LangChain's retry middleware lets a ModelError through.
            raise also_a(ModelError, ended) from None
        return result


def _complete(work: Coroutine[Any, Any, None]) -> None:
    """In a thread of its own, since this one may be running an event loop."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, work).result()


def _connection(wiring: Wiring, upstream: str) -> Connection:
    gateway = wiring.run.gateway
    return {
        "transport": "streamable_http",
        "url": gateway.mcp_url(upstream),
        "headers": gateway.headers,
        "sse_read_timeout": timedelta(seconds=wiring.http_timeout),
        "session_kwargs": {"read_timeout_seconds": timedelta(seconds=gateway.timeout)},
    }


async def _call(connection: Connection, request: MCPToolCallRequest, meta: dict[str, Any]) -> CallToolResult:
    """Sends the call again after a timeout. The last timeout, or a server's error, is for the model to read."""
    async with create_session(connection) as session:
        await session.initialize()
        retries = RETRIES
        while True:
            try:
                return await session.call_tool(request.name, request.args, meta=meta)
            except McpError as error:
                if error.error.code != HTTPStatus.REQUEST_TIMEOUT or not retries:
                    return CallToolResult(content=[TextContent(type="text", text=str(error))], isError=True)
                retries -= 1

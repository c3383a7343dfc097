"""Wires Pydantic AI to a run."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from fastmcp import Client
from fastmcp.client.transports import StreamableHttpTransport
from pydantic_ai import ApprovalRequired, ModelResponse, RunContext, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, CombinedCapability, Hooks, Toolset
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models import ModelRequestContext

from onceward_client._wiring import Wiring, interruption_of
from onceward_client.client import RETRIES, Run
from onceward_client.errors import ApprovalPending
from onceward_client.values import Usage


def wire(run: Run, *upstreams: str) -> AbstractCapability[Any]:
    """A capability that gives an agent these upstreams' tools, and holds its model calls to the run's budget."""
    wiring = Wiring(run, upstreams)

    async def before(context: RunContext[Any], request_context: ModelRequestContext) -> ModelRequestContext:
        await wiring.before_model_call()
        return request_context

    async def after(
        context: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        usage = Usage(
            model=response.model_name or request_context.model.model_name,
            input_tokens=response.usage.input_tokens,
            output_tokens=response.usage.output_tokens,
            cache_read_tokens=response.usage.cache_read_tokens,
            cache_creation_tokens=response.usage.cache_write_tokens,
            reasoning_tokens=response.usage.details.get("reasoning_tokens", 0),
        )
        await wiring.after_model_call(usage, request_context.messages, response.parts)
        return response

    # Innermost, so that an answer which another capability rejects has been counted.
    innermost = CapabilityOrdering(position="innermost")
    hooks: Hooks[Any] = Hooks(prepare_model_request=before, after_model_request=after, ordering=innermost)
    servers: dict[str, MCPToolset[Any]] = {}
    servers |= {upstream: _toolset(wiring, upstream, servers) for upstream in upstreams}
    offered = (server.filtered(partial(_is_offered, wiring, upstream)) for upstream, server in servers.items())
    return CombinedCapability([*map(Toolset, offered), hooks])


def _is_offered(wiring: Wiring, upstream: str, context: RunContext[Any], tool: ToolDefinition) -> bool:
    return wiring.offers(upstream, tool.name)


def _saved_id(context: RunContext[Any]) -> str | None:
    """For a resumed call. Some models number their calls afresh, so the time of the model's answer is part of it."""
    answers = (message for message in reversed(context.messages) if isinstance(message, ModelResponse))
    asked = next(answers, None) if context.tool_call_approved else None
    return f"{context.tool_call_id}/{asked.timestamp.timestamp()}" if asked else None


def _toolset(wiring: Wiring, upstream: str, servers: Mapping[str, MCPToolset[Any]]) -> MCPToolset[Any]:
    async def name_call(context: RunContext[Any], call_tool: Any, name: str, arguments: dict[str, Any]) -> Any:
        if (owner := await wiring.upstream_for(name, arguments)) != upstream:
            call_tool = servers[owner].direct_call_tool
        try:
            return await call_tool(name, arguments, metadata=wiring.call_meta(_saved_id(context)))
        except ApprovalPending as pending:
            raise ApprovalRequired(interruption_of(pending)) from None

    gateway = wiring.run.gateway
    transport = StreamableHttpTransport(gateway.mcp_url(upstream), headers=gateway.headers)
    client = _ReceiptReader(transport, timeout=wiring.http_timeout, init_timeout=gateway.timeout)
    client.wiring = wiring
    # With "failed", a refusal or a tool's error uses up no retry. The gateway ends a run that keeps getting them.
    return MCPToolset(client, process_tool_call=name_call, tool_error_behavior="failed", max_retries=RETRIES)


class _ReceiptReader(Client[StreamableHttpTransport]):
    """The toolset drops a result's `_meta`, so the receipt is read beneath it."""

    wiring: Wiring

    async def call_tool(self, *arguments: Any, **options: Any) -> Any:
        options["timeout"] = self.wiring.run.gateway.timeout
        result = await super().call_tool(*arguments, **options)
        self.wiring.raise_for_refusal(result.meta, result.content)
        return result

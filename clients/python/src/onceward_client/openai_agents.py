"""Wires the OpenAI Agents SDK to a run."""

import contextlib
import json
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any, TypeAlias

from agents import (
    Agent,
    AgentsException,
    FunctionTool,
    ModelResponse,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    RunResult,
    RunResultStreaming,
    RunState,
    Tool,
    ToolApprovalItem,
    TResponseInputItem,
    UserError,
    default_tool_error_function,
)
from agents.mcp import MCPServer, MCPServerStreamableHttp, MCPToolCustomDataContext, MCPUtil
from agents.models import get_default_model
from agents.tool_context import ToolContext

from onceward_client._wiring import Wiring, also_a
from onceward_client.client import RETRIES, Run
from onceward_client.errors import ApprovalPending, OncewardError
from onceward_client.values import Usage

_Input: TypeAlias = str | list[TResponseInputItem] | RunState[Any]


@contextlib.asynccontextmanager
async def wire(run: Run, *upstreams: str) -> AsyncIterator["WiredRunner"]:
    """Connects to these upstreams, and gives a runner that has their tools."""
    wiring, gateway = Wiring(run, upstreams), run.gateway
    async with contextlib.AsyncExitStack() as connections:
        runner = WiredRunner(wiring)
        servers: dict[str, MCPServer] = {}
        for upstream in upstreams:
            server = MCPServerStreamableHttp(
                {
                    "url": gateway.mcp_url(upstream),
                    "headers": gateway.headers,
                    "timeout": gateway.timeout,
                    "sse_read_timeout": wiring.http_timeout,
                },
                name=upstream,
                client_session_timeout_seconds=gateway.timeout,
                max_retry_attempts=RETRIES,
                custom_data_extractor=partial(_read_receipt, wiring),
                # A run outlives its MCP session if it waits for a person, or if the server restarts.
                renew_expired_session=True,
            )
            servers[upstream] = await connections.enter_async_context(server)
            offered = [listed for listed in await server.list_tools() if wiring.offers(upstream, listed.name)]
            runner.tools += [_function_tool(runner, wiring, servers, upstream, listed) for listed in offered]
        yield runner


class WiredRunner:
    """The SDK's Runner, with every model call held to the run's budget, after a handoff too."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._has_given_hooks = False
        self.tools: list[Tool] = []
        """For `Agent(tools=...)`."""

    async def run(self, agent: Agent[Any], input: _Input, **options: Any) -> RunResult:
        """Takes the options of `Runner.run`."""
        return await Runner.run(agent, input, **self._with_hooks(options))

    def run_streamed(self, agent: Agent[Any], input: _Input, **options: Any) -> RunResultStreaming:
        return Runner.run_streamed(agent, input, **self._with_hooks(options))

    def hooks(self, own: RunHooks[Any] | None = None, run_config: RunConfig | None = None) -> RunHooks[Any]:
        """For a run that the SDK starts itself, as in `agent.as_tool(hooks=...)`."""
        self._has_given_hooks = True
        return _Hooks(self._wiring, self.tools, own or RunHooks(), run_config.model if run_config else None)

    def call_meta(self, saved_id: str | None) -> dict[str, Any]:
        if not self._has_given_hooks:
            raise UserError("these tools need `runner.run`: with the SDK's own Runner, no budget would bind the model")
        return self._wiring.call_meta(saved_id)

    def _with_hooks(self, options: dict[str, Any]) -> dict[str, Any]:
        config = options.get("run_config")
        config = RunConfig(model=config.get("model")) if isinstance(config, dict) else config
        return options | {"hooks": self.hooks(options.get("hooks"), config)}


class _Hooks(RunHooks[Any]):
    def __init__(self, wiring: Wiring, tools: list[Tool], own: RunHooks[Any], model: object) -> None:
        self._wiring, self._tools, self._own, self._model = wiring, tools, own, model
        self._prompt: object = None
        for name in dir(RunHooks):
            if name.startswith("on_") and name not in vars(_Hooks):
                setattr(self, name, getattr(own, name))

    async def on_llm_start(
        self,
        context: RunContextWrapper[Any],
        agent: Agent[Any],
        system_prompt: str | None,
        input_items: list[TResponseInputItem],
    ) -> None:
        await self._wiring.before_model_call()
        self._prompt = system_prompt, input_items
        await self._own.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse) -> None:
        # The SDK's responses name no model.
        counts, model = response.usage, self._model or agent.model or get_default_model()
        usage = Usage(
            model=model if isinstance(model, str) else getattr(model, "model", None),
            input_tokens=counts.input_tokens,
            output_tokens=counts.output_tokens,
            cache_read_tokens=counts.input_tokens_details.cached_tokens,
            cache_creation_tokens=counts.input_tokens_details.cache_write_tokens,
            reasoning_tokens=counts.output_tokens_details.reasoning_tokens,
        )
        await self._wiring.after_model_call(usage, self._prompt, response.output)
        self._pass_unreadable_calls(context, agent, response)
        await self._own.on_llm_end(context, agent, response)

    def _pass_unreadable_calls(
        self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse
    ) -> None:
        """The SDK would pause for arguments that are not a JSON object, although nobody has been asked to approve."""
        ours = {tool.name for tool in agent.tools if any(tool is it for it in self._tools)}
        for call in response.output:
            if call.type == "function_call" and call.name in ours and not _is_json_object(call.arguments):
                context.approve_tool(ToolApprovalItem(agent=agent, raw_item=call))


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def _read_receipt(wiring: Wiring, call: MCPToolCustomDataContext) -> None:
    output = call.tool_output
    wiring.raise_for_refusal(call.result_meta, output if isinstance(output, list) else [output])


def _function_tool(
    runner: WiredRunner, wiring: Wiring, servers: Mapping[str, MCPServer], upstream: str, listed: Any
) -> FunctionTool:
    """The SDK can pause only before it invokes a tool, and only the gateway knows whether a call is held.

    So the call is made when the SDK asks whether it needs approval, and invoking the tool hands over that answer.
    """
    # Runs can share a tool, and their models can choose the same call id. Each run has its own `usage`.
    answers: dict[tuple[int, str], object] = {}

    async def call(context: RunContextWrapper[Any], arguments: str, call_id: str) -> object:
        parsed = json.loads(arguments) if _is_json_object(arguments) else None
        # Some models number their calls afresh, so a resumed call is also known by how far its run had got.
        is_resumed = parsed is not None and context.is_tool_approved(tool.name, call_id)
        saved_id = f"{call_id}/{context.usage.requests}/{context.usage.total_tokens}" if is_resumed else None
        meta, server = runner.call_meta(saved_id), servers[await wiring.upstream_for(listed.name, parsed or {})]
        try:
            return await MCPUtil.invoke_mcp_tool(server, listed, context, arguments, meta=meta)
        except OncewardError as error:
            raise also_a(AgentsException, error) from None
        except Exception as error:
            return default_tool_error_function(context, error)

    async def needs_approval(context: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str) -> bool:
        if tool.tool_input_guardrails:
            # They run after this, and no call may go before them.
            return False
        try:
            answers[id(context.usage), call_id] = await call(context, json.dumps(arguments), call_id)
        except ApprovalPending:
            return True
        return False

    async def invoke(context: ToolContext[Any], arguments: str) -> object:
        key = id(context.usage), context.tool_call_id
        return answers.pop(key) if key in answers else await call(context, arguments, context.tool_call_id)

    described = MCPUtil.to_function_tool(listed, servers[upstream], convert_schemas_to_strict=False)
    tool = FunctionTool(
        described.name,
        described.description,
        described.params_json_schema,
        invoke,
        strict_json_schema=False,
        needs_approval=needs_approval,
    )
    return tool

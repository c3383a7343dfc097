"""Agents that are built or run otherwise than in the recipes. Each takes the arguments of a recipe's `run_step`."""


async def openai_streamed(model, step, prompt):
    from agents import Agent
    from onceward_client.openai_agents import wire

    async with wire(step, "shop") as runner:
        for _ in range(2):
            async for _ in runner.run_streamed(Agent(name="clerk", model=model), prompt).stream_events():
                pass


async def openai_after_a_handoff(model, step, prompt):
    from agents import Agent, RunConfig
    from onceward_client.openai_agents import wire

    async with wire(step, "shop") as runner:
        desk = Agent(name="desk", handoffs=[Agent(name="clerk", tools=runner.tools)])
        await runner.run(desk, prompt, run_config=RunConfig(model=model))


async def openai_guarded(model, step, prompt):
    from agents import Agent, ToolGuardrailFunctionOutput, tool_input_guardrail
    from onceward_client.openai_agents import wire

    never = tool_input_guardrail(lambda call: ToolGuardrailFunctionOutput.reject_content("Not today."))
    async with wire(step, "shop") as runner:
        for tool in runner.tools:
            tool.tool_input_guardrails = [never]
        return (await runner.run(Agent(name="clerk", model=model, tools=runner.tools), prompt)).final_output


async def pydantic_streamed(model, step, prompt):
    from onceward_client.pydantic_ai import wire
    from pydantic_ai import Agent

    agent = Agent(model, capabilities=[wire(step, "shop")])
    for _ in range(2):
        async with agent.run_stream(prompt) as stream:
            await stream.get_output()


async def pydantic_rejecting_answers(model, step, prompt):
    from onceward_client.pydantic_ai import wire
    from pydantic_ai import Agent, ModelRetry
    from pydantic_ai.capabilities import Hooks

    async def reject(context, *, request_context, response):
        raise ModelRetry("Again.")

    await Agent(model, capabilities=[wire(step, "shop"), Hooks(after_model_request=reject)], retries=9).run(prompt)


async def langchain_without_async(model, step, prompt):
    from onceward_client.langgraph import wire

    model, _ = await wire(model, step)
    for _ in range(2):
        model.invoke(prompt)


async def langchain_retrying(model, step, prompt):
    from langchain.agents import create_agent
    from langchain.agents.middleware import ModelRetryMiddleware, ToolRetryMiddleware
    from onceward_client.langgraph import wire

    agent = create_agent(*await wire(model, step, "shop"), middleware=[ModelRetryMiddleware(), ToolRetryMiddleware()])
    for _ in range(2):
        await agent.ainvoke({"messages": [prompt]})


async def own_graph(model, step, prompt):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition
    from langgraph.types import Command
    from onceward_client import Receipt
    from onceward_client.langgraph import wire

    model, tools = await wire(model, step, "shop")

    async def think(state):
        return {"messages": [await model.bind_tools(tools).ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_node(ToolNode(tools, handle_tool_errors=True))
    graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    agent, thread = graph.compile(InMemorySaver()), {"configurable": {"thread_id": "1"}}
    result = await agent.ainvoke({"messages": [prompt]}, thread)
    for paused in result.get("__interrupt__", ()):
        await step.gateway.wait_for_decision(Receipt.of(paused.value).operation)
        result = await agent.ainvoke(Command(resume=True), thread)
    return result["messages"][-1].text

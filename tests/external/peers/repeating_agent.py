"""A Pydantic AI agent whose scripted model charges twice. It prints what the model was shown the second time."""

import asyncio
import sys

from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

url, tool = sys.argv[1:]


def respond(messages, info):
    if sum(isinstance(message, ModelResponse) for message in messages) < 2:
        return ModelResponse([ToolCallPart(tool, {"amount": 40})])
    return ModelResponse([TextPart(str(messages[-1].parts[-1].content))])


agent = Agent(FunctionModel(respond), toolsets=[MCPToolset(url)], retries=3)
print(asyncio.run(agent.run("Charge 40.")).output)

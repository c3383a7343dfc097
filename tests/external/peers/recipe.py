"""Runs a recipe's `run_step` with a scripted model, which charges 40 and then repeats what the tool told it.

Arguments: the recipe's file, the model's function here, and JSON that overrides the recipe's constants.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

ARGUMENTS = {"amount": 40}
USAGE = {"input_tokens": 1000, "output_tokens": 7}
MODEL = "house-model"
CACHE_READ, CACHE_WRITE = 600, 100
model_calls = []


def openai_agents():
    from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
    from agents.usage import Usage
    from openai.types.responses.response_usage import InputTokensDetails

    def charge(call):
        model_calls.append(call)
        return [function_call("charge", ARGUMENTS, call_id="call-1")]

    def conclude(call):
        model_calls.append(call)
        return [assistant_message(str(call.input[-1]["output"]))]

    steps = [ModelStep(responder=charge), ModelStep(responder=conclude)]
    cached = InputTokensDetails(cached_tokens=CACHE_READ, cache_write_tokens=CACHE_WRITE)
    scripted = ScriptedModel(steps, default_usage=Usage(requests=1, input_tokens_details=cached, **USAGE))
    # As the SDK's own models have it.
    scripted.model = MODEL
    return scripted


def pydantic_ai():
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    def respond(messages, info):
        model_calls.append(messages)
        last = messages[-1].parts[-1]
        # It calls again only when the framework asks it to.
        done = isinstance(last, ToolReturnPart) and last.outcome != "retried"
        part = TextPart(str(last.content)) if done else ToolCallPart("charge", ARGUMENTS)
        usage = RequestUsage(cache_read_tokens=CACHE_READ, cache_write_tokens=CACHE_WRITE, **USAGE)
        return ModelResponse([part], usage=usage)

    return FunctionModel(respond, model_name=MODEL)


def langchain():
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, ToolMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    class Scripted(BaseChatModel):
        @property
        def _llm_type(self):
            return "scripted"

        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, stop=None, run_manager=None, **options):
            model_calls.append(messages)
            cached = {"cache_read": CACHE_READ, "cache_creation": CACHE_WRITE}
            usage = USAGE | {"total_tokens": sum(USAGE.values()), "input_token_details": cached}
            if isinstance(messages[-1], ToolMessage):
                message = AIMessage(str(messages[-1].content), usage_metadata=usage)
            else:
                call = {"name": "charge", "args": ARGUMENTS, "id": "call-1"}
                message = AIMessage("", tool_calls=[call], usage_metadata=usage)
            message.response_metadata["model_name"] = MODEL
            return ChatResult(generations=[ChatGeneration(message=message)])

    return Scripted()


def stay_on_loopback(event, arguments):
    """Exits, since a library's telemetry would swallow an exception."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        print(f"the framework tried to reach {host!r}", file=sys.stderr, flush=True)
        os._exit(1)


sys.addaudithook(stay_on_loopback)
file, model, constants = sys.argv[1:]
recipe = {"__name__": "recipe"}
exec(compile(Path(file).read_text(), file, "exec"), recipe)
recipe.update(json.loads(constants))
said = asyncio.run(recipe["run_step"](globals()[model](), run="order 1042", step="pay", prompt="Charge 40."))
print(json.dumps({"said": said, "model_calls": len(model_calls), "tokens": len(model_calls) * sum(USAGE.values())}))

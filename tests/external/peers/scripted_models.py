"""Each framework's model, which follows a script whatever it is told."""

import json
import uuid

MODEL = "house-model"
# A run that nothing ends must fail its test, and not hang.
MOST_CALLS = 20


class Script:
    """Each turn is a list of [tool, arguments], or null to say what the last tool answered. The last turn repeats."""

    def __init__(self, turns, reports_usage=True):
        self.turns, self.calls = turns, 0
        self.input, self.output, self.cache_read, self.cache_write = (1000, 7, 600, 100) if reports_usage else (0,) * 4

    def next_calls(self):
        self.calls += 1
        assert self.calls <= MOST_CALLS, "nothing ended the run"
        turn = self.turns[min(self.calls, len(self.turns)) - 1]
        return [(tool, arguments, uuid.uuid4().hex) for tool, arguments in turn or ()]


def openai_agents(script):
    from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
    from agents.usage import Usage
    from openai.types.responses.response_usage import InputTokensDetails

    def respond(request):
        calls = [function_call(tool, arguments, call_id=name) for tool, arguments, name in script.next_calls()]
        return calls or [assistant_message(json.dumps(request.input[-1].get("output")))]

    cached = InputTokensDetails(cached_tokens=script.cache_read, cache_write_tokens=script.cache_write)
    usage = Usage(requests=1, input_tokens=script.input, output_tokens=script.output, input_tokens_details=cached)
    model = ScriptedModel([ModelStep(responder=respond) for _ in range(MOST_CALLS + 1)], default_usage=usage)
    # As the SDK's own models have it.
    model.model = MODEL
    return model


def pydantic_ai(script):
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    def respond(messages, info):
        calls = [ToolCallPart(*call) for call in script.next_calls()]
        cached = {"cache_read_tokens": script.cache_read, "cache_write_tokens": script.cache_write}
        usage = RequestUsage(input_tokens=script.input, output_tokens=script.output, **cached)
        return ModelResponse(calls or [TextPart(str(messages[-1].parts[-1].content))], usage=usage)

    async def stream(messages, info):
        script.next_calls()
        yield "Done."

    return FunctionModel(respond, stream_function=stream, model_name=MODEL)


def langgraph(script):
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    class Scripted(BaseChatModel):
        @property
        def _llm_type(self):
            return "scripted"

        def bind_tools(self, tools, **options):
            return self.bind()

        def _generate(self, messages, stop=None, run_manager=None, **options):
            calls = [{"name": tool, "args": arguments, "id": name} for tool, arguments, name in script.next_calls()]
            usage = {
                "input_tokens": script.input,
                "output_tokens": script.output,
                "total_tokens": script.input + script.output,
                "input_token_details": {"cache_read": script.cache_read, "cache_creation": script.cache_write},
            }
            message = AIMessage(
                "" if calls else str(messages[-1].content),
                tool_calls=calls,
                usage_metadata=usage if script.input else None,
                response_metadata={"model_name": MODEL},
            )
            return ChatResult(generations=[ChatGeneration(message=message)])

    return Scripted()

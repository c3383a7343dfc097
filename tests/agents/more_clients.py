"""Gemini CLI and opencode, each with its vendor's API for the scripted model."""

import json

from tests.agents.clients import PROMPT, Client, node_modules


def _stream(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


class GenerateContent:
    def is_completion(self, path):
        return path.endswith(":streamGenerateContent")

    def tools(self, body):
        return {tool["name"]: tool for group in body.get("tools", []) for tool in group["functionDeclarations"]}

    def shown(self, body, call_id):
        parts = [part for content in body["contents"] for part in content["parts"] if "functionResponse" in part]
        return json.dumps(parts[-1]["functionResponse"]["response"])

    def calling(self, call_id, name, tool, arguments):
        return self._candidate({"functionCall": {"id": call_id, "name": name, "args": arguments}})

    def saying(self, text):
        return self._candidate({"text": text})

    def _candidate(self, part):
        return _stream({"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]})


class ChatCompletions:
    def is_completion(self, path):
        return path == "/v1/chat/completions"

    def tools(self, body):
        return {tool["function"]["name"]: tool for tool in body.get("tools", [])}

    def shown(self, body, call_id):
        (result,) = [message["content"] for message in body["messages"] if message.get("tool_call_id") == call_id]
        return result

    def calling(self, call_id, name, tool, arguments):
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"index": 0, "id": call_id, "type": "function", "function": function}
        return self._choice({"tool_calls": [call]}, "tool_calls")

    def saying(self, text):
        return self._choice({"content": text}, "stop")

    def _choice(self, delta, reason):
        chunks = ({"delta": {"role": "assistant"} | delta}, {"delta": {}, "finish_reason": reason})
        return _stream(*({"choices": [{"index": 0} | chunk]} for chunk in chunks)) + "data: [DONE]\n\n"


class Gemini(Client):
    """Its timeout is the `timeout` of the server's entry, and its settings must choose an API key."""

    api = GenerateContent()

    def command(self, model_url):
        return [node_modules() / ".bin/gemini", "--model", "gemini-2.5-pro", "--yolo", "--prompt", PROMPT]

    def environment(self, model_url):
        return {
            "GOOGLE_GEMINI_BASE_URL": model_url,
            "GEMINI_API_KEY": "dummy",
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
        }


class Opencode(Client):
    """Its timeout is the `timeout` of the server's entry, which also bounds the server's start."""

    api = ChatCompletions()

    def command(self, model_url):
        (program,) = node_modules().glob("opencode-*-*64/bin/opencode")
        return [program, "run", "--model", "scripted/scripted", PROMPT]

    def environment(self, model_url):
        options = {"baseURL": f"{model_url}/v1", "apiKey": "dummy"}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"scripted": {}}}
        return {
            "OPENCODE_CONFIG_CONTENT": json.dumps({"provider": {"scripted": provider}}),
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
            "OPENCODE_DISABLE_AUTOUPDATE": "1",
        }

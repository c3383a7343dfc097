"""How each vendor's API offers tools, calls one, ends a turn, and shows the model a result."""

import json
import uuid


def _stream(*events):
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def _text_of(content):
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


class AnthropicMessages:
    def is_completion(self, path):
        return path == "/v1/messages"

    def tools(self, body):
        return {tool["name"]: tool for tool in body.get("tools", [])}

    def shown(self, body, call_id):
        blocks = [block for it in body["messages"] if isinstance(it["content"], list) for block in it["content"]]
        (result,) = [block for block in blocks if block.get("tool_use_id") == call_id]
        return _text_of(result.get("content", ""))

    def calling(self, call_id, name, tool, arguments):
        block = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
        return self._message(block, {"type": "input_json_delta", "partial_json": json.dumps(arguments)}, "tool_use")

    def saying(self, text):
        return self._message({"type": "text", "text": ""}, {"type": "text_delta", "text": text}, "end_turn")

    def _message(self, block, delta, stop_reason):
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": "scripted"}
        return _stream(
            {"type": "message_start", "message": message | {"content": [], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage},
            {"type": "message_stop"},
        )


class OpenAIResponses:
    def is_completion(self, path):
        return path == "/v1/responses"

    def tools(self, body):
        """An MCP server's tools are inside a namespace."""
        found = {}
        for outer in body.get("tools", []):
            for tool in outer.get("tools", []):
                found[f"{outer['name']}__{tool['name']}"] = tool | {"namespace": outer["name"]}
            if outer["type"] == "function":
                found[outer["name"]] = outer
        return found

    def shown(self, body, call_id):
        (output,) = [item["output"] for item in body["input"] if item.get("call_id") == call_id and "output" in item]
        return _text_of(output)

    def calling(self, call_id, name, tool, arguments):
        call = {"type": "function_call", "call_id": call_id, "arguments": json.dumps(arguments)}
        return self._response(call | {field: tool[field] for field in ("name", "namespace") if field in tool})

    def saying(self, text):
        return self._response(
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        )

    def _response(self, item):
        response = {"id": f"resp_{uuid.uuid4().hex}"}
        return _stream(
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": response},
        )

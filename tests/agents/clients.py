"""The real clients, at the versions in package.json, each run headless against a scripted model.

A client finds its MCP servers in the home's own config files. All that the tests need besides is passed as flags and
variables, so those files stay as a user has them.
"""

import asyncio
import contextlib
import json
from pathlib import Path

from tests.agents.model import Model
from tests.agents.model_apis import AnthropicMessages, OpenAIResponses
from tests.external.conftest import npm_install

PROMPT = "Do the task."


def node_modules():
    return npm_install("npm-agents", Path(__file__).with_name("package.json").read_text())


class Client:
    """Subclasses have an `api`, and give a `command` and its `environment`.

    The client may use the tools of `server` without asking, and gives up on a call after `timeout` seconds.
    """

    def __init__(self, home, server="shop", timeout=120):
        self.home = home
        self.server = server
        self.timeout = timeout

    @contextlib.asynccontextmanager
    async def window(self, folder=None):
        """Starts the client, and gives its Model. At the end the model says that it is done, and the client exits."""
        async with Model(self.api).serving() as model:
            command, environment = self.command(model.url), self.environment(model.url)
            model.process = await self.home.start(*command, environment=environment, folder=folder)
            yield model
            await model.say("Done.")
            assert await model.process.wait() == 0, model.process.printed()

    @contextlib.asynccontextmanager
    async def attended_window(self, person):
        """The client as an editor drives it, over stdio. `person` gets each question and its schema, and replies."""
        async with Model(self.api).serving() as model:
            command, environment = self.attended_command(model.url), self.environment(model.url)
            process = model.process = await self.home.start(*command, environment=environment, piped=True)

            def send(messages):
                process.stdin.writelines(json.dumps(message).encode() + b"\n" for message in messages)

            async def attend():
                send(self.opening)
                async for line in process.stdout:
                    send(self.replies_to(json.loads(line), person))

            async with asyncio.TaskGroup() as tasks:
                attending = tasks.create_task(attend())
                yield model
                attending.cancel()


class ClaudeCode(Client):
    api = AnthropicMessages()
    opening = (
        {"type": "control_request", "request_id": "hello", "request": {"subtype": "initialize"}},
        {"type": "user", "message": {"role": "user", "content": PROMPT}},
    )

    def add_server(self, url):
        self.home.write(".claude.json", json.dumps({"mcpServers": {self.server: {"type": "http", "url": url}}}))

    def command(self, model_url):
        return [*self._claude(), PROMPT]

    def attended_command(self, model_url):
        return [*self._claude(), "--input-format=stream-json", "--output-format=stream-json", "--verbose"]

    def replies_to(self, message, person):
        if message["type"] == "control_request" and (asked := message["request"])["subtype"] == "elicitation":
            reply = person(asked["message"], asked["requested_schema"])
            response = {"subtype": "success", "request_id": message["request_id"], "response": reply}
            yield {"type": "control_response", "response": response}

    def _claude(self):
        # The package's own launcher, for an install that has run no scripts.
        claude = node_modules() / "@anthropic-ai/claude-code/cli-wrapper.cjs"
        return ["node", claude, "--allowedTools", f"mcp__{self.server}", "--print"]

    def environment(self, model_url):
        return {
            "ANTHROPIC_BASE_URL": model_url,
            "ANTHROPIC_API_KEY": "dummy",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "ENABLE_TOOL_SEARCH": "false",
            "MCP_CONNECTION_NONBLOCKING": "false",
            "MCP_CONNECT_TIMEOUT_MS": "120000",
            "MCP_TIMEOUT": "120000",
            "MCP_TOOL_TIMEOUT": str(self.timeout * 1000),
        }


class Codex(Client):
    api = OpenAIResponses()
    opening = ({"id": "hello", "method": "initialize", "params": {"clientInfo": {"name": "test", "version": "1"}}},)

    def add_server(self, url):
        self.home.write(".codex/config.toml", f'[mcp_servers.{self.server}]\nurl = "{url}"\n')

    def command(self, model_url):
        return [*self._codex(model_url), "exec", "--skip-git-repo-check", PROMPT]

    def attended_command(self, model_url):
        return [*self._codex(model_url), "app-server"]

    def replies_to(self, message, person):
        if message.get("method") == "mcpServer/elicitation/request":
            asked = message["params"]
            yield {"id": message["id"], "result": person(asked["message"], asked["requestedSchema"])}
        elif message.get("id") == "hello":
            yield {"method": "initialized"}
            yield {"id": "thread", "method": "thread/start", "params": {}}
        elif message.get("id") == "thread":
            turn = {"threadId": message["result"]["thread"]["id"], "input": [{"type": "text", "text": PROMPT}]}
            yield {"id": "turn", "method": "turn/start", "params": turn}

    def environment(self, model_url):
        return {"MODEL_KEY": "dummy"}

    def _codex(self, model_url):
        provider = {"name": "scripted", "base_url": f"{model_url}/v1", "wire_api": "responses", "env_key": "MODEL_KEY"}
        server = {
            "required": True,
            "default_tools_approval_mode": "approve",
            "startup_timeout_sec": 120,
            "tool_timeout_sec": self.timeout,
        }
        settings = {"model": "scripted", "model_provider": "scripted"}
        settings |= {f"model_providers.scripted.{name}": value for name, value in provider.items()}
        settings |= {f"mcp_servers.{self.server}.{name}": value for name, value in server.items()}
        flags = [f"--config={name}={json.dumps(value)}" for name, value in settings.items()]
        return [node_modules() / ".bin/codex", *flags]

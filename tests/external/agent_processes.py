"""Processes of peers/scripted_agent.py, each of which runs one framework."""

import asyncio
import contextlib
import json
import subprocess

from tests.external.programs import CHECKOUT, PEERS
from tests.external.recipes import code_under
from tests.support.client import until

HEADINGS = {"openai_agents": "OpenAI Agents SDK", "pydantic_ai": "Pydantic AI", "langgraph": "LangGraph"}
# The whole environment, so that no key, proxy or tracing setting is inherited.
ENVIRONMENT = {
    "PYTHONPATH": str(CHECKOUT / "clients/python/src"),
    "ONCEWARD_TOKEN": "clerk-token",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
}


class AgentProcess:
    def __init__(self, process, framework):
        self.process, self.framework, self.heading, self.is_busy = process, framework, HEADINGS[framework], False
        self.recipe = code_under(self.heading)
        self.pausing_recipe = code_under(f"Pausing (?:the )?{self.heading}")

    def start(self, gateway, turns, code=None, **order):
        """Gives the task that ends with the agent's report, or with None if the agent is killed."""
        order |= {"url": gateway.url, "turns": turns}
        order["code"] = code or (self.pausing_recipe if "saved" in order else self.recipe)
        print(json.dumps(order), file=self.process.stdin, flush=True)
        self.is_busy = True
        return asyncio.create_task(self._report())

    def kill(self):
        self.process.kill()
        return self.process.wait()

    async def _report(self):
        line = await asyncio.to_thread(self.process.stdout.readline)
        report, self.is_busy = json.loads(line) if line else None, False
        assert "failed" not in (report or {}), report["failed"]
        return report


class AgentProcesses(contextlib.ExitStack):
    def __init__(self, python, home):
        super().__init__()
        self._python, self._home, self._latest = python, home, {}

    def of(self, framework):
        """The framework's process, or a new one if that has been killed."""
        if framework not in self._latest or self._latest[framework].process.poll() is not None:
            command, pipe = [self._python, PEERS / "scripted_agent.py", framework], subprocess.PIPE
            environment = ENVIRONMENT | {"HOME": str(self._home)}
            process = subprocess.Popen(command, env=environment, cwd=self._home, stdin=pipe, stdout=pipe, text=True)
            self.enter_context(process)
            self.callback(process.kill)
            self._latest[framework] = AgentProcess(process, framework)
        return self._latest[framework]


async def meanwhile(report, condition):
    """Waits for the condition, and fails if the agent ends first."""

    async def holds():
        assert not report.done(), report.result()
        return await condition()

    return await until(holds, 240)

"""A server on the official SDK with the kinds of tool that a coding agent meets. It keeps its own books."""

import asyncio
import sqlite3

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import PlainTextResponse


class Workshop:
    def __init__(self):
        self.files = {"app.py": "answer = 41"}
        self.test_runs = 0
        self.database = sqlite3.connect(":memory:", isolation_level=None)
        self.rate_limited = False
        self.messages = []
        self.job_done = False
        self.polls = 0
        self.switches = []
        self.charges = []
        self.may_answer = asyncio.Event()
        """A charge is booked at once, and answered when this is set."""
        self.baked = []
        self.legacy = False
        """It knows no revision after 2025-11-25, so a client that tries a later one falls back."""

    def app(self):
        server = MCPServer("shop", log_level="WARNING")

        @server.tool()
        async def run_tests() -> str:
            """Run the project's test suite and report the results."""
            self.test_runs += 1
            return "1 passed" if self.files["app.py"] == "answer = 42" else "1 failed: the answer is not 42"

        @server.tool()
        async def write_file(path: str, content: str) -> str:
            """Write a file, replacing what was in it."""
            self.files[path] = content
            return f"Wrote {path}"

        @server.tool()
        async def execute_sql(sql: str) -> str:
            """Execute a SQL statement on the database."""
            try:
                cursor = self.database.execute(sql)
            except sqlite3.Error as error:
                raise ToolError(str(error)) from None
            return f"Rows changed: {max(cursor.rowcount, 0)}. Rows: {cursor.fetchall()}"

        @server.tool()
        async def send_message(channel: str, text: str) -> str:
            """Send a message to a channel."""
            if self.rate_limited:
                raise ToolError("429 Too Many Requests")
            self.messages.append(text)
            return f"Sent message {len(self.messages)}"

        @server.tool()
        async def get_job_status(job: str) -> str:
            """Get the status of a background job."""
            self.polls += 1
            return "done" if self.job_done else "running"

        @server.tool()
        async def set_light(on: bool) -> str:
            """Turn the light on or off."""
            self.switches.append(on)
            return f"The light is {'on' if on else 'off'}"

        @server.tool()
        async def charge(order: str, dollars: int) -> str:
            """Charge the customer's card for an order."""
            self.charges.append((order, dollars))
            number = len(self.charges)
            await self.may_answer.wait()
            return f"Charged as payment {number}"

        @server.tool()
        async def kiln(tray: str) -> str:
            """The kiln."""
            self.baked.append(tray)
            return f"Firing {len(self.baked)}"

        app = server.streamable_http_app()

        async def in_its_revisions(scope, receive, send):
            too_new = self.legacy and (b"mcp-method", b"server/discover") in scope.get("headers", ())
            await (PlainTextResponse("Bad Request", 400) if too_new else app)(scope, receive, send)

        return in_its_revisions

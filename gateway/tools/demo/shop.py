"""A shop on the official SDK. It knows nothing of the gateway, keeps its own books, and fails when told to."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.fronts import web_server

_DISCONNECT = "shop.cut_reply"
_Entry = TypeVar("_Entry")


@dataclass(frozen=True)
class Charge:
    id: str
    order: str
    dollars: int
    traceparent: str


@dataclass(frozen=True)
class Stall:
    """The write is made, and its reply is held until `over` is set."""

    committed: asyncio.Event = field(default_factory=asyncio.Event)
    over: asyncio.Event = field(default_factory=asyncio.Event)


class Disconnect:
    """The write is made, and the connection breaks before its reply is through."""


class Forget:
    """The shop reports success, and keeps no record of the write."""


@dataclass
class Shop:
    all_charges: list[Charge] = field(default_factory=list)
    refunds: list[str] = field(default_factory=list)
    receipts: list[str] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)
    faults: dict[str, Stall | Disconnect | Forget] = field(default_factory=dict)
    """What goes wrong with an order's next write."""

    def charges(self, *orders: str) -> list[Charge]:
        return [charge for charge in self.all_charges if charge.order in orders]

    def state_of(self, order: str) -> dict[str, Any]:
        charges = self.charges(order)
        return {
            "status": "refunded" if order in self.refunds else "paid" if charges else "open",
            "dollars": sum(charge.dollars for charge in charges),
        }

    async def write(self, order: str, records: list[_Entry], entry: _Entry, context: Context[Any, Any]) -> None:
        fault, request = self.faults.pop(order, None), context.request_context.request
        if not isinstance(fault, Forget):
            records.append(entry)
        match fault:
            case Stall(committed, over):
                committed.set()
                await over.wait()
            case Disconnect() if request is not None:
                request.scope[_DISCONNECT] = True


def _tools(shop: Shop) -> MCPServer:
    tools = MCPServer("shop", log_level=None)

    @tools.tool(structured_output=False)
    async def charge(order: str, dollars: int, context: Context[Any, Any]) -> str:
        """Charge the customer's card for an order."""
        traceparent = str((context.request_context.meta or {}).get("traceparent", ""))
        entry = Charge(f"ch_{order}_{len(shop.charges(order)) + 1}", order, dollars, traceparent)
        await shop.write(order, shop.all_charges, entry, context)
        return f"Charged ${dollars} for order {order} ({entry.id})."

    @tools.tool(structured_output=False)
    async def refund(order: str, context: Context[Any, Any]) -> str:
        """Pay back all that was charged for an order."""
        await shop.write(order, shop.refunds, order, context)
        return f"Refunded ${shop.state_of(order)['dollars']} for order {order}."

    @tools.tool(structured_output=False)
    async def send_receipt(order: str, context: Context[Any, Any]) -> str:
        """Mail the customer a receipt."""
        await shop.write(order, shop.receipts, order, context)
        return f"Sent the receipt for order {order}."

    @tools.tool(structured_output=False)
    async def add_note(order: str, text: str, context: Context[Any, Any]) -> str:
        """Add a note to an order, for the shop's staff."""
        await shop.write(order, shop.notes, (order, text), context)
        return f"Added a note to order {order}."

    @tools.tool()
    async def get_order(order: str) -> dict[str, Any]:
        """Give an order's status, and the dollars that were charged for it."""
        return shop.state_of(order)

    @tools.tool(structured_output=False)
    async def list_charges(order: str) -> str:
        """List the charges that were made for an order."""
        return "\n".join(f"{entry.id}: ${entry.dollars}" for entry in shop.charges(order)) or "No charges."

    return tools


def _with_disconnects(app: ASGIApp) -> ASGIApp:
    async def cutting(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unless_cut(message: Message) -> None:
            # uvicorn closes the connection of a response that was begun and never finished.
            if not (scope.get(_DISCONNECT) and message["type"] == "http.response.body"):
                await send(message)

        await app(scope, receive, send_unless_cut)

    return cutting


@contextlib.asynccontextmanager
async def serving(shop: Shop) -> AsyncGenerator[str]:
    """Serves the shop on a free loopback port, and yields the URL of its MCP endpoint."""
    app = _with_disconnects(_tools(shop).streamable_http_app(json_response=True, stateless_http=True))
    options = uvicorn.Config(app, ws="none", workers=1, log_config=None, access_log=False, timeout_graceful_shutdown=1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with web_server.running(options, listener):
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"

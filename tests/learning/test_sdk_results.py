"""Whatever type a tool on the official SDK returns, a write that a learned probe finds gets a result of that type."""

import itertools
from typing import Any

import pytest
from mcp import Client
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

from tests.support.asgi import serving
from tests.support.commands import onceward

pytestmark = pytest.mark.external


class Refund(BaseModel):
    refund_id: int
    amount: float


class Done(BaseModel):
    ok: bool
    message: str


class Shop:
    def __init__(self):
        self.rows, self.times_out, self._ids = [], False, itertools.count(100)

    def find(self, kind, key):
        return [row for it, row in self.rows if it == (kind, key)]

    def add(self, kind, key, **row):
        self.rows.append(((kind, key), row := {"id": next(self._ids)} | row))
        if self.times_out:
            raise ToolError("timed out")
        return row

    def app(self):
        server, find, add = MCPServer("shop"), self.find, self.add

        @server.tool()
        def get_order(order_id: str) -> dict[str, Any]:
            refunded = sum(it["amount"] for it in find("refund", order_id))
            return {"shipped": bool(find("shipment", order_id)), "refunded": refunded}

        @server.tool()
        def list_refunds(order_id: str) -> list[Refund]:
            return [Refund(refund_id=it["id"], amount=it["amount"]) for it in find("refund", order_id)]

        @server.tool()
        def list_notes(order_id: str) -> dict[str, Any]:
            return {"notes": find("note", order_id)}

        @server.tool()
        def list_tickets(user_id: str):
            return find("ticket", user_id)

        @server.tool()
        def list_payments(card_id: str) -> list[dict[str, Any]]:
            return find("payment", card_id)

        @server.tool()
        def get_wallet(wallet_id: str) -> dict[str, Any]:
            return {"credit": sum(it["amount"] for it in find("credit", wallet_id)) + 10}

        @server.tool()
        def get_voucher(code: str) -> dict[str, Any]:
            if not find("voucher", code):
                raise ToolError(f"Voucher {code} not found")
            return find("voucher", code)[0]

        @server.tool()
        def refund_order(order_id: str, amount: float) -> Refund:
            return Refund(refund_id=add("refund", order_id, amount=amount)["id"], amount=amount)

        @server.tool()
        def ship_order(order_id: str) -> Done:
            add("shipment", order_id)
            return Done(ok=True, message="Shipped")

        @server.tool()
        def add_note(order_id: str, text: str) -> dict[str, Any]:
            return add("note", order_id, text=text)

        @server.tool()
        def create_ticket(user_id: str, subject: str) -> int:
            return add("ticket", user_id, subject=subject)["id"]

        @server.tool()
        def create_payment(card_id: str, amount: int) -> bool:
            return bool(add("payment", card_id, amount=amount))

        @server.tool()
        def add_credit(wallet_id: str, amount: int) -> int:
            add("credit", wallet_id, amount=amount)
            return get_wallet(wallet_id)["credit"]

        @server.tool()
        def issue_voucher(code: str) -> None:
            add("voucher", code)

        return server.streamable_http_app()


def each_write(n):
    return [
        ("refund_order", {"order_id": f"A{n}", "amount": n + 0.5}),
        ("ship_order", {"order_id": f"B{n}"}),
        ("add_note", {"order_id": f"C{n}", "text": "Ring twice"}),
        ("create_ticket", {"user_id": "ann", "subject": f"Parcel {n} is late"}),
        ("create_payment", {"card_id": f"D{n}", "amount": 7}),
        ("add_credit", {"wallet_id": f"E{n}", "amount": n + 3}),
        ("issue_voucher", {"code": f"F{n}"}),
    ]


async def test_error_after_the_commit_gets_the_result_that_the_server_would_have_given(trial):
    shop = Shop()
    async with serving(shop.app()) as url:
        await onceward("init", url, "-o", trial.file)
        async with trial.gateway() as agent, Client(f"{agent.url}/mcp") as client:
            for call in each_write(0):
                await client.call_tool(*call)
        await trial.suggest("--write")

        shop.times_out = True
        async with trial.gateway() as agent:
            for n, mode in enumerate(("auto", "legacy"), 1):
                async with Client(f"{agent.url}/mcp", mode=mode) as client:
                    answers = [await client.call_tool(*call) for call in each_write(n)]

                results = [it.structured_content or {} for it in answers]
                first = 100 + 7 * n
                assert [{k: v for k, v in it.items() if k not in ("onceward_note", "message")} for it in results] == [
                    {"refund_id": first, "amount": n + 0.5},
                    {"ok": True},
                    {"id": first + 2, "text": "Ring twice"},
                    {"result": first + 3},
                    {"result": True},
                    {"result": n + 13},
                    {"result": None},
                ]
                assert (any(it.is_error for it in answers), len(shop.rows)) == (False, 7 * n + 7)

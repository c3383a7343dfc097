"""The recipes that put Python functions and a REST API behind the gateway, run as printed."""

import asyncio
import json
import os

import mcp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.external.conftest import fastmcp_python
from tests.external.recipes import code_under

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

ACCOUNTS = '''
def get_balance(customer: str) -> int:
    """What the customer owes."""
    return 7


def refund(order: str, dollars: int) -> str:
    """Pays an order back."""
    with open("books", "a") as books:
        print(order, file=books)
    if order == "bad":
        raise ConnectionError("the bank hung up")
    return f"refunded {dollars}"
'''
ITEM = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
DONE = {"200": {"description": "Done."}}
ID = {"name": "id", "in": "path", "required": True, "schema": {"type": "integer"}}
OPENAPI = {
    "openapi": "3.1.0",
    "info": {"title": "Orders", "version": "1"},
    "paths": {
        "/orders": {
            "post": {
                "operationId": "createOrder",
                "requestBody": {"content": {"application/json": {"schema": ITEM}}},
                "responses": DONE,
            }
        },
        "/orders/{id}": {"get": {"operationId": "getOrder", "parameters": [ID], "responses": DONE}},
    },
}


@pytest.fixture
async def orders():
    made = []

    async def create(request):
        made.append(((await request.json())["item"], request.headers["authorization"]))
        return web.json_response({"id": len(made)}, status=504 if made[-1][0] == "bad" else 200)

    async def show(request):
        return web.json_response({"item": made[int(request.match_info["id"]) - 1][0]})

    app = web.Application()
    app.add_routes([web.post("/orders", create), web.get("/orders/{id}", show)])
    async with TestServer(app, host="127.0.0.1") as server:
        server.made = made
        yield server


@pytest.fixture
async def gateway(gateways, orders, monkeypatch):
    files = {
        "accounts.py": ACCOUNTS,
        "openapi.yaml": json.dumps(OPENAPI),
        "billing.py": code_under("Python functions"),
        "orders.py": code_under("A REST API"),
        "onceward.yaml": f"listen: 127.0.0.1:0\nledger: {gateways.ledger_url}\n{code_under('Their upstreams')}",
    }
    for name, text in files.items():
        (gateways.folder / name).write_text(text)
    python = await asyncio.to_thread(fastmcp_python, "4.2.12")
    monkeypatch.setenv("PATH", f"{python.parent}{os.pathsep}{os.environ['PATH']}")
    environment = {"ORDERS_URL": str(orders.make_url("")), "ORDERS_TOKEN": "orders-secret"}
    return await gateways.start(file=gateways.folder / "onceward.yaml", environment=environment)


async def twice(client, tool, arguments, step):
    meta = {"onceward/run": "order-1042", "onceward/step": step}
    receipts = [(await client.call_tool(tool, arguments, meta=meta)).meta["onceward/receipt"] for _ in range(2)]
    return [(receipt["decision"], receipt["state"]) for receipt in receipts]


async def test_python_function_runs_once_even_if_it_raises(gateway, gateways):
    async with mcp.Client(f"{gateway.url}/mcp/billing") as client:
        good = await twice(client, "refund", {"order": "1042", "dollars": 40}, "good")
        bad = await twice(client, "refund", {"order": "bad", "dollars": 40}, "bad")
        balance = await client.call_tool("get_balance", {"customer": "ann"})

    assert good == [("executed", "succeeded"), ("replayed", "succeeded")]
    assert bad == [("executed", "errored"), ("replayed", "errored")]
    assert balance.content[0].text == "7"
    assert (gateways.folder / "books").read_text().split() == ["1042", "bad"]


async def test_rest_api_gets_one_request_even_if_it_answers_with_an_error(gateway, orders):
    async with mcp.Client(f"{gateway.url}/mcp/orders") as client:
        good = await twice(client, "createOrder", {"item": "tea"}, "good")
        bad = await twice(client, "createOrder", {"item": "bad"}, "bad")
        shown = await client.call_tool("getOrder", {"id": 1})

    assert good == [("executed", "succeeded"), ("replayed", "succeeded")]
    assert bad == [("executed", "errored"), ("replayed", "errored")]
    assert shown.structured_content == {"item": "tea"}
    assert orders.made == [("tea", "Bearer orders-secret"), ("bad", "Bearer orders-secret")]

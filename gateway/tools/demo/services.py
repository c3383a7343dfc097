"""Starts the demo's shop and gateway, and calls them as an agent (on the official SDK) or as an operator."""

import contextlib
import secrets
import tempfile
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import RequestParamsMeta, TextContent

from gateway import server
from gateway.config.build import Overrides
from gateway.config.fields import OPERATOR_TOKEN_VARIABLE, SQLITE_PREFIX
from gateway.config.load import load_values
from gateway.db.sqlite import Sqlite
from gateway.fronts import http
from gateway.pipeline.answers import RECEIPT
from gateway.tools.demo.shop import Shop, serving

WRITES_PER_RUN = 10
POLICY = Path(__file__).with_name("shop.yaml")
# Made-up models, so that what the demo shows does not follow a real price list.
_PRICES = {
    "large-model": {"input": "3", "output": "15", "cache_read": "0.3"},
    "small-model": {"input": "0.25", "output": "1.25", "cache_read": "0.03"},
}
_Json = dict[str, Any]


@dataclass(frozen=True)
class DemoServices:
    shop: Shop
    shop_url: str
    gateway_url: str
    operator_token: str

    @property
    def proxied_url(self) -> str:
        return self.gateway_url + http.PATH


@contextlib.asynccontextmanager
async def start_services() -> AsyncGenerator[DemoServices]:
    """Starts the shop and a gateway. Reads no environment, and leaves no file. Raises CannotStart or OSError."""
    shop, token = Shop(), secrets.token_hex(16)
    with tempfile.TemporaryDirectory(prefix="onceward-demo-") as folder:
        async with serving(shop) as shop_url:
            values = {
                "listen": "127.0.0.1:0",
                "stop_grace": "1s",
                "budgets": {"run": {"writes": str(WRITES_PER_RUN), "calls": "40", "cost": "0.50"}},
                "prices": _PRICES,
                "upstreams": {"shop": {"url": shop_url, "policy": str(POLICY)}},
            }
            Sqlite(file := Path(folder) / "onceward.db").mark_as_scratch()
            ledger = Overrides(ledger=f"{SQLITE_PREFIX}{file}")
            config = load_values(values, ledger, environment={OPERATOR_TOKEN_VARIABLE: token})
            # The demo's spans do not belong in the user's collector.
            async with server.running(config, exporting=False) as gateway:
                yield DemoServices(shop, shop_url, gateway.url, token)


@dataclass(frozen=True)
class ToolAnswer:
    texts: list[str]
    receipt: _Json

    @property
    def verdict(self) -> str | None:
        """`executed`, `replayed`, or the reason for a refusal."""
        return self.receipt.get("reason") or self.receipt.get("decision")

    def first_sentences(self, sentences: int = 1) -> str:
        parts = " ".join(self.texts).split(". ")
        return ". ".join(parts[:sentences]) + ("." if len(parts) > sentences else "")


def _http() -> httpx2.AsyncClient:
    # Loopback only: no proxy from the environment, and no certificates to load.
    return httpx2.AsyncClient(trust_env=False, verify=False, timeout=None)


@contextlib.asynccontextmanager
async def connected(url: str) -> AsyncGenerator[Client]:
    async with _http() as http, Client(streamable_http_client(url, http_client=http)) as client:
        yield client


async def call_tool(client: Client, run: str, tool: str, arguments: _Json, meta: _Json | None = None) -> ToolAnswer:
    result = await client.call_tool(tool, arguments, meta=cast(RequestParamsMeta, {"onceward/run": run} | (meta or {})))
    texts = [block.text for block in result.content if isinstance(block, TextContent)]
    return ToolAnswer(texts, (result.meta or {}).get(RECEIPT, {}))


async def operator_request(services: DemoServices, method: str, path: str, body: _Json | None = None) -> _Json:
    """Sends an operator's request, which must succeed."""
    async with _http() as http:
        headers = {"authorization": f"Bearer {services.operator_token}"}
        response = await http.request(method, services.gateway_url + path, json=body, headers=headers)
        return cast(_Json, response.raise_for_status().json())

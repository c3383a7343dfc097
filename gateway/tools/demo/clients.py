"""The demo's agent, on the official SDK, and its operator."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, cast

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import RequestParamsMeta, TextContent

from gateway.pipeline.answers import RECEIPT
from gateway.tools.demo.stage import Stage

_Json = dict[str, Any]


@dataclass(frozen=True)
class Answer:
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


async def call(client: Client, run: str, tool: str, arguments: _Json, meta: _Json | None = None) -> Answer:
    result = await client.call_tool(tool, arguments, meta=cast(RequestParamsMeta, {"onceward/run": run} | (meta or {})))
    texts = [block.text for block in result.content if isinstance(block, TextContent)]
    return Answer(texts, (result.meta or {}).get(RECEIPT, {}))


async def api(services: Stage, method: str, path: str, body: _Json | None = None) -> _Json:
    """Sends an operator's request, which must succeed."""
    async with _http() as http:
        headers = {"authorization": f"Bearer {services.operator_token}"}
        response = await http.request(method, services.gateway_url + path, json=body, headers=headers)
        return cast(_Json, response.raise_for_status().json())

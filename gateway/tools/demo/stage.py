"""Starts the shop, and a gateway in front of it."""

import contextlib
import secrets
import tempfile
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path

from gateway import server
from gateway.config.config import OPERATOR_TOKEN_VARIABLE, SQLITE_PREFIX
from gateway.config.load import Overrides, load_values
from gateway.db.sqlite import Sqlite
from gateway.fronts import http
from gateway.tools.demo.shop import Shop, serving

WRITES_PER_RUN = 10
POLICY = Path(__file__).with_name("shop.yaml")
# Made-up models, so that what the demo shows does not follow a real price list.
_PRICES = {
    "large-model": {"input": "3", "output": "15", "cache_read": "0.3"},
    "small-model": {"input": "0.25", "output": "1.25", "cache_read": "0.03"},
}


@dataclass(frozen=True)
class Stage:
    shop: Shop
    shop_url: str
    gateway_url: str
    operator_token: str

    @property
    def proxied_url(self) -> str:
        return self.gateway_url + http.PATH


@contextlib.asynccontextmanager
async def staged() -> AsyncGenerator[Stage]:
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
                yield Stage(shop, shop_url, gateway.url, token)

"""Serves /metrics, and keeps the gauges that are read from the ledger up to date."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from opentelemetry.metrics import Observation
from prometheus_client import CollectorRegistry, generate_latest
from sqlalchemy import func, select
from starlette.requests import Request
from starlette.responses import Response

from gateway import __version__
from gateway.core.operation import State
from gateway.db.database import LedgerUnavailable
from gateway.db.sql import Statement, Transaction
from gateway.db.tables.operations import operations
from gateway.features.costs import span_store
from gateway.features.costs.store import OTHERS, Total
from gateway.ledger import duplicates, stops
from gateway.pipeline.gateway import Gateway
from gateway.telemetry import export, logs
from gateway.telemetry.metrics import MOST_NAMES, OTHER, Metrics

# The index on `state` spares this query from reading settled operations.
_UNKNOWN = Statement(
    select(operations.c.upstream, func.count(), func.min(operations.c.changed_at))
    .where(operations.c.state == State.UNKNOWN.value)
    .group_by(operations.c.upstream)
)


@dataclass(frozen=True, slots=True)
class Unknowns:
    count: int = 0
    oldest_seconds: float = 0


def unknowns(tx: Transaction) -> dict[str, Unknowns]:
    """How many operations are unknown, and the age of the oldest, by upstream."""
    return {name: Unknowns(count, max(0, tx.now - since) / 1000) for name, count, since in tx.rows(_UNKNOWN)}


_READ_TIMEOUT_SECONDS = 2
_REFRESH_SECONDS = 30
_TOKEN_KINDS = ("input", "output", "cache_read", "cache_creation", "reasoning")


class Monitor:
    def __init__(self, gateway: Gateway, *, exporting: bool) -> None:
        self._gateway = gateway
        self._registry = CollectorRegistry()
        self._up = self._in_doubt = False
        self._unknowns: dict[str, Unknowns] = {}
        self._duplicated: dict[str, int] = {}
        self._spent: dict[str, Counter[str]] = {}
        self._summed_at = float("-inf")
        self._reading, self._rendering = asyncio.Lock(), asyncio.Lock()
        exporting = exporting and export.wanted("METRICS")
        self.provider = export.meter_provider(self._registry, exporting=exporting)
        if exporting:
            gateway.spawn(self._keep_fresh())
        meter = self.provider.get_meter("onceward", __version__)
        self.metrics = Metrics(meter, None if exporting or export.is_disabled() else self._registry)

        def gauge(name: str, text: str, observe: Callable[[], Iterable[Observation]], unit: str = "") -> None:
            meter.create_observable_gauge(name, [lambda _: observe()], unit, text)

        gauge("onceward.ledger.up", "1 if the ledger answered.", lambda: [Observation(int(self._up))])
        gauge(
            "onceward.ledger.in_doubt",
            "1 if writes are refused until an operator accepts the ledger.",
            lambda: [Observation(int(self._in_doubt))],
        )
        gauge("onceward.unknown.operations", "Writes whose outcome is unknown.", lambda: self._by_upstream("count"))
        gauge("onceward.unknown.oldest_age", "The age of the oldest.", lambda: self._by_upstream("oldest_seconds"), "s")
        gauge("onceward.duplicated.operations", "Writes that took effect twice, until a person looks.", self._doubled)
        gauge("onceward.tokens", "Tokens that runs reported.", self._tokens)
        gauge("onceward.cost.usd", "What the priced model calls cost.", lambda: self._by_model("cost"))
        gauge("onceward.cache.saved.usd", "What caching saved.", lambda: self._by_model("saved"))
        gauge("onceward.unpriced.calls", "Model calls with no price.", lambda: self._by_model("unpriced"))

    async def scrape(self, _: Request) -> Response:
        await self._refresh()
        async with self._rendering:
            text = await asyncio.to_thread(generate_latest, self._registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def _keep_fresh(self) -> None:
        while True:
            with logs.log_and_continue("refresh_failed"):
                await self._refresh()
            await asyncio.sleep(_REFRESH_SECONDS)

    async def _refresh(self) -> None:
        """While the ledger is down the gauges keep their last values, so that an alert does not resolve itself."""
        self.metrics.start_at_zero(self._gateway.upstreams)
        up, ledger = False, self._gateway.ledger
        with contextlib.suppress(LedgerUnavailable, TimeoutError):
            async with asyncio.timeout(_READ_TIMEOUT_SECONDS), self._reading:
                found = await ledger.read(unknowns)
                self._unknowns, up = dict.fromkeys(self._gateway.upstreams, Unknowns()) | found, True
                doubled = await ledger.read(duplicates.open_by_upstream)
                self._duplicated = dict.fromkeys(self._gateway.upstreams, 0) | doubled
                self._in_doubt = await ledger.read(stops.ledger_doubt) is not None
                # These sums are costly and anyone may scrape, so they are read less often.
                if time.monotonic() - self._summed_at >= _REFRESH_SECONDS:
                    self._summed_at = time.monotonic()
                    self._spent = await ledger.read(lambda tx: _sums_by_label(span_store.totals_by_model(tx)))
        self._up = up

    def _by_upstream(self, figure: str) -> list[Observation]:
        return [Observation(getattr(row, figure), {"upstream": name}) for name, row in self._unknowns.items()]

    def _doubled(self) -> list[Observation]:
        return [Observation(count, {"upstream": name}) for name, count in self._duplicated.items()]

    def _by_model(self, figure: str) -> list[Observation]:
        return [Observation(float(sums[figure]), {"model": model}) for model, sums in self._spent.items()]

    def _tokens(self) -> Iterator[Observation]:
        for model, sums in self._spent.items():
            yield from (
                Observation(float(sums[f"{kind}_tokens"]), {"model": model, "type": kind}) for kind in _TOKEN_KINDS
            )


def _sums_by_label(totals: list[Total]) -> dict[str, Counter[str]]:
    """Only the costliest models keep their names. An unpriced one never does, since a caller may have invented it."""
    figures = ("cost", "saved", "unpriced", *(f"{kind}_tokens" for kind in _TOKEN_KINDS))
    spent: dict[str, Counter[str]] = {}
    for rank, total in enumerate(sorted(totals, key=lambda total: total.cost or 0, reverse=True)):
        model = total.model if total.model and total.model != OTHERS and total.cost and rank < MOST_NAMES else OTHER
        spent.setdefault(model, Counter()).update({name: getattr(total, name) or 0 for name in figures})
    return spent

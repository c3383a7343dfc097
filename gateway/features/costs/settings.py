"""The token usage that callers report, and its price: from `prices`, or else from the bundled price list."""

import decimal
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gateway import amounts
from gateway.config import fields
from gateway.config.fields import GivenName, Section
from gateway.protocol.jsonvalue import Json, Number

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider, TieredPrices


def _as_int(value: object) -> object:
    return int(value.canonical()) if isinstance(value, Number) and value.canonical().isdigit() else value


_Count = Annotated[int, Field(strict=True, ge=0, le=10**12), BeforeValidator(_as_int)]


class Usage(BaseModel):
    """Cached tokens are part of input, and reasoning is part of output."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: GivenName | None = None
    model: GivenName | None = None
    input_tokens: _Count = 0
    output_tokens: _Count = 0
    cache_read_tokens: _Count = 0
    cache_creation_tokens: _Count = 0
    reasoning_tokens: _Count = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def consistent(self) -> "Usage":
        """Some providers count cached or reasoning tokens apart. If a part exceeds its total, add it to the total."""
        cached, totals = self.cache_read_tokens + self.cache_creation_tokens, {}
        if cached > self.input_tokens:
            totals["input_tokens"] = self.input_tokens + cached
        if self.reasoning_tokens > self.output_tokens:
            totals["output_tokens"] = self.output_tokens + self.reasoning_tokens
        return self.model_copy(update=totals) if totals else self


COUNTS = tuple(name for name in Usage.model_fields if name.endswith("_tokens"))


def parse_usage(value: Json) -> Usage:
    """Raises ValueError, naming each bad field."""
    if not isinstance(value, dict):
        raise ValueError("usage must be an object with input_tokens and output_tokens")
    if len(value) > 10 * len(Usage.model_fields):
        raise ValueError(f"usage has too many fields (its fields are {', '.join(Usage.model_fields)})")
    try:
        return Usage.model_validate({key: item for key, item in value.items() if item is not None})
    except ValidationError as error:
        raise ValueError("; ".join(_explain(str(item["loc"][0]), item["msg"]) for item in error.errors())) from None


def _explain(field: str, problem: str) -> str:
    if field not in Usage.model_fields:
        return f"usage has no field {field[:80]!r} (its fields are {', '.join(Usage.model_fields)})"
    if field.endswith("_tokens"):
        return f"usage.{field} must be a whole number from 0 to 10^12"
    return f"usage.{field}: {problem.removeprefix('Value error, ')}"


_PREFIXED = re.compile(r"([\w.-]+)[:/](.+)")
_RATES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cache_read": "cache_read_mtok",
    "cache_creation": "cache_write_mtok",
    "reasoning": "output_reasoning_mtok",
    "thousand_requests": "requests_kcount",
}


def load_price_list() -> list["Provider"]:
    """The first call is slow, so make it before any transaction."""
    from genai_prices.data import providers

    return providers


def without_prefix(model: str) -> str:
    prefixed = _PREFIXED.fullmatch(model)
    return prefixed[2] if prefixed else model


# The library's own lookup remembers every name that it is ever asked for, and callers choose these names.
@functools.lru_cache(1024)
def find_model(model: str, provider: str | None) -> "ModelInfo | None":
    """Looks at the given provider, then at the one in the name's prefix, then at the model's maker."""
    from genai_prices.data_snapshot import find_provider_by_id

    providers, model = load_price_list(), model.lower()
    places = [(find_provider_by_id(providers, provider), model)] if provider else []
    if prefixed := _PREFIXED.fullmatch(model):
        places.append((find_provider_by_id(providers, prefixed[1]), prefixed[2]))
    places += [(maker, model) for maker in providers if maker.model_match and maker.model_match.is_match(model)]
    found = (seller.find_model(name, all_providers=providers) for seller, name in places if seller)
    return next(filter(None, found), None)


# The spans of one transaction ask for the same few models, at the same time.
@functools.lru_cache(64)
def _listed_rates(model: str, provider: str | None, at: int) -> "dict[str, Decimal | TieredPrices] | None":
    """The model's rates at that time, named as in Price."""
    if (found := find_model(model, provider)) is None:
        return None
    listed = found.get_prices(datetime.fromtimestamp(at / 1000, UTC))
    # A missing rate may mean free, or sold by the seat or the minute. Only the name can say that it is free.
    free = {"input": amounts.ZERO, "output": amounts.ZERO} if found.id.endswith(":free") else {}
    return free | {name: rate for name, key in _RATES.items() if (rate := getattr(listed, key)) is not None}


def _in_tier(rate: "Decimal | TieredPrices", input_tokens: int) -> Decimal:
    """The size of the input picks the tier for every rate."""
    if isinstance(rate, Decimal):
        return rate
    return next((tier.price for tier in reversed(rate.tiers) if input_tokens > tier.start), rate.base)


FALLBACK = "*"
"""The key in `prices` for a model that has no other price."""
_TOKENS_PER_PRICE = 1_000_000


@dataclass(frozen=True, slots=True)
class Bill:
    cost: Decimal
    saved: Decimal
    """What caching saved. Negative where writing to the cache cost more than reading from it saved."""


class PriceSection(Section):
    """The rates of a Price that can be set under `prices`."""

    input: fields.Amount
    output: fields.Amount
    cache_read: fields.Amount | None = None
    cache_creation: fields.Amount | None = None


@dataclass(frozen=True, slots=True)
class Price:
    """Dollars for a million tokens. Cached tokens with no price of their own cost what input does."""

    input: Decimal
    output: Decimal
    cache_read: Decimal | None = None
    cache_creation: Decimal | None = None
    reasoning: Decimal | None = None
    thousand_requests: Decimal = amounts.ZERO

    def bill(self, usage: Usage) -> Bill:
        with decimal.localcontext(amounts.EXACT):
            saved = _discount(usage.cache_read_tokens, self.input, self.cache_read)
            saved += _discount(usage.cache_creation_tokens, self.input, self.cache_creation)
            uncached = usage.input_tokens * self.input + usage.output_tokens * self.output
            uncached -= _discount(usage.reasoning_tokens, self.output, self.reasoning)
            return Bill(
                (uncached - saved) / _TOKENS_PER_PRICE + self.thousand_requests / 1000, saved / _TOKENS_PER_PRICE
            )


def _discount(tokens: int, usual: Decimal, special: Decimal | None) -> Decimal:
    return amounts.ZERO if special is None else tokens * (usual - special)


@dataclass(frozen=True)
class Prices:
    configured: Mapping[str, Price] = field(default_factory=dict)

    def bill(self, usage: Usage, at: int, provider: str | None = None) -> Bill | None:
        """None if the model has no price."""
        usage = usage.consistent()
        price = (
            self._configured_price(usage.model, provider)
            or _listed_price(usage, at, provider)
            or self.configured.get(FALLBACK)
        )
        return price.bill(usage) if price else None

    def model_to_bill(self, answered: str | None, requested: str | None, provider: str | None) -> str | None:
        """Prefers a name with a configured price, then one with a listed price, then the model that answered."""
        names = [name for name in (answered, requested) if name]
        known = [name for name in names if self._configured_price(name, provider)]
        known = known or [name for name in names if find_model(name, provider)]
        return next(iter(known or names), None)

    def _configured_price(self, model: str | None, provider: str | None) -> Price | None:
        if model is None or not self.configured:
            return None
        if price := self.configured.get(model) or self.configured.get(without_prefix(model)):
            return price
        # A price for gpt-4o is meant for gpt-4o-2024-08-06 too, which is how the provider names it in an answer.
        listed = find_model(model, provider)
        return self.configured.get(listed.id) if listed else None


def _listed_price(usage: Usage, at: int, provider: str | None) -> Price | None:
    listed = _listed_rates(usage.model, provider, at) if usage.model else None
    if listed is None:
        return None
    rates = {name: _in_tier(rate, usage.input_tokens) for name, rate in listed.items()}
    if not usage.output_tokens:
        rates.setdefault("output", amounts.ZERO)
    return Price(**rates) if "input" in rates and "output" in rates else None

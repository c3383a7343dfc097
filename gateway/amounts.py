"""Exact decimal amounts: of money, and of whatever `sums` adds up."""

import decimal
import functools
from collections.abc import Iterable
from decimal import Decimal

from gateway.protocol.jsonvalue import Json, Number

ZERO = Decimal(0)
# Wide enough that real amounts are never rounded. Absurd ones are rounded up, so rounding never evades a cap.
EXACT = decimal.Context(prec=80, rounding=decimal.ROUND_UP)

_LARGEST, _SMALLEST = Decimal("1e40"), Decimal("1e-30")


def parse_amount(value: Json) -> Decimal | None:
    """None for anything but a finite number of 0 or more."""
    if isinstance(value, bool) or not isinstance(value, int | float | Number):
        return None
    try:
        amount = Decimal(value) if isinstance(value, int) else Decimal(repr(value))
    except decimal.InvalidOperation:
        return None
    if not amount.is_finite() or not 0 <= amount <= _LARGEST:
        return None
    return max(amount, _SMALLEST) if amount else ZERO


def total(amounts: Iterable[Decimal]) -> Decimal:
    return functools.reduce(EXACT.add, amounts, ZERO)


def as_text(amount: Decimal | int) -> str:
    """The amount as text, with no exponent and no trailing zero."""
    return f"{EXACT.normalize(amount):f}"


def as_json(amount: Decimal) -> Number:
    return Number(as_text(amount))

"""What a write adds to each total that its rule caps."""

import dataclasses
import re
from decimal import Decimal

from gateway import amounts
from gateway.config.conditions import Expression
from gateway.config.fields import ArgumentPath
from gateway.config.rules import Rule, key_part_text
from gateway.core import identity
from gateway.core.identity import Intent, MissingKeyPart
from gateway.core.refusals import Cause, Refusal
from gateway.features.budgets.settings import Sum
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.protocol.messages import lookalike
from gateway.times import format_duration

_PATH_IN_CEL = re.compile(r"\bargs\.(\w+(?:\.\w+)*)")


@dataclasses.dataclass(frozen=True, slots=True)
class Addend:
    cap: Sum
    scope: bytes
    """Names the total. For a cap on each run, `scope_in` adds the run."""
    amount: Decimal

    def scope_in(self, run: str) -> bytes:
        return self.scope if self.cap.per else identity.digest(self.scope.hex(), run)

    def refusal(self, used: Decimal) -> Refusal | None:
        cap = self.cap
        if amounts.EXACT.add(used, self.amount) <= cap.max:
            return None
        whose = "in this run" if cap.per is None else f"per {format_duration(cap.per)}"
        each = f" for each `{key_part_text(cap.by)}`" if cap.by else ""
        left = amounts.as_text(max(amounts.EXACT.subtract(cap.max, used), amounts.ZERO))
        limit = f"{amounts.as_text(cap.max)} {whose}{each}, and {left} is left"
        detail = f"The total of `{key_part_text(cap.of)}` is limited to {limit}"
        return Refusal(Cause.BUDGET, detail=detail, limit=f"sums.{cap.name}={cap.max}")


def addends(intent: Intent, rule: Rule) -> tuple[Addend, ...] | Refusal:
    if not rule.sums:
        return ()
    found = []
    for cap in rule.sums:
        if problem := _misspelt(cap.of, intent.arguments) or (cap.by and _misspelt(cap.by, intent.arguments)):
            return Refusal(Cause.NO_AMOUNT, detail=problem)
        amount = amounts.parse_amount(identity.value_of(cap.of, intent))
        if amount is None:
            return Refusal(Cause.NO_AMOUNT, detail=f"`{key_part_text(cap.of)}` must be a number of 0 or more")
        try:
            by = identity.key_value(cap.by, intent) if cap.by else None
        except MissingKeyPart as part:
            return Refusal(Cause.NO_AMOUNT, detail=f"`{part}` is missing")
        scope = identity.digest(intent.digest_prefix("sum"), intent.principal, intent.server_id, cap.name, cap.per, by)
        found.append(Addend(cap, scope, amount))
    return tuple(dataclasses.replace(addend, amount=_added_to(addend.scope, found)) for addend in found)


def shared_totals(intent: Intent, rule: Rule) -> list[bytes]:
    """The scopes of the totals that other runs add to as well, each of which is the name of a lock."""
    found = addends(intent, rule)
    return [] if isinstance(found, Refusal) else [addend.scope for addend in found if addend.cap.per]


def _added_to(scope: bytes, found: list[Addend]) -> Decimal:
    """Entries that share a total add up, but for those that only cap the same value again."""
    return amounts.total({key_part_text(it.cap.of): it.amount for it in found if it.scope == scope}.values())


def _misspelt(part: ArgumentPath | Expression, arguments: JsonObject) -> str | None:
    """A server that matches keys loosely would act on `Amount`, while `amount` is counted."""
    paths = [part] if isinstance(part, tuple) else [path.split(".") for path in _PATH_IN_CEL.findall(part.source)]
    for path in paths:
        inner = arguments
        for name in path:
            if problem := lookalike(inner, (name,)):
                return problem
            inner = as_object(inner.get(name))
    return None

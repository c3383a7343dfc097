"""The relay's own account of the writes that came to it. Effects are counted here, and never from a ledger."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from gateway.config.config import Config
from gateway.config.rules import Effect, Rule
from gateway.core.identity import differing_fields, value_at, without
from gateway.protocol import answers, jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.telemetry.masking import Mask

Content = tuple[str, str, bytes]

_LONGEST_CALL = 300


class Fate(StrEnum):
    PENDING = "pending"
    APPLIED = "applied"
    NO_EFFECT = "no_effect"
    IN_DOUBT = "in_doubt"
    """The upstream answered with an error, or not at all."""


@dataclass(eq=False)
class Write:
    upstream: str
    tool: str
    arguments: JsonObject
    rule: Rule
    forwarded_key: Json = None
    during_stop: bool = False
    status: Fate = Fate.PENDING
    answer: JsonObject | None = None

    @property
    def content(self) -> Content:
        return content_of(self.upstream, self.tool, self.arguments, self.rule)

    def shown_arguments(self, config: Config) -> Json:
        return Mask(config.sensitive_in(self.upstream, self.tool), self.arguments)(self.arguments)

    def shown(self, config: Config) -> str:
        text = jsonvalue.encode(self.shown_arguments(config)).decode()
        return f"{self.tool} {text if len(text) <= _LONGEST_CALL else text[:_LONGEST_CALL] + '...'}"


def content_of(upstream: str, tool: str, arguments: JsonObject, rule: Rule) -> Content:
    return upstream, tool, jsonvalue.canonical(without(arguments, rule.ignore))


def effects(writes: Iterable[Write]) -> list[Write]:
    """The writes that changed something upstream, in order of arrival. Effects are never counted from a ledger."""
    found: list[Write] = []
    alike: dict[Content, list[Write]] = {}
    for write in (write for write in writes if write.status is Fate.APPLIED):
        earlier = alike.setdefault(write.content, [])
        if not any(_adds_nothing(write, other) for other in earlier):
            found.append(write)
            earlier.append(write)
    return found


def _adds_nothing(write: Write, earlier: Write) -> bool:
    if write.rule.effect is Effect.IDEMPOTENT:
        return True
    return write.forwarded_key is not None and write.forwarded_key == earlier.forwarded_key and _echoes(write, earlier)


def _echoes(write: Write, earlier: Write) -> bool:
    """Whether the answer repeats the earlier one. A server that honours a key may add to it, or flip a flag."""
    first, second = (answers.value_of(side.answer or {}) for side in (earlier, write))
    if isinstance(first, dict) and isinstance(second, dict):
        changed = (value_at(first, tuple(name.split("."))) for name in differing_fields(first, second))
        return all(isinstance(value, bool | None) for value in changed)
    if isinstance(first, str) and isinstance(second, str) and first:
        # "charge 12" is no echo of "charge 1".
        return re.search(rf"(?<!\w){re.escape(first)}(?!\w)", second) is not None
    return bool(first == second)

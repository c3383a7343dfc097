"""The writes that pass the relay: which calls are writes, and which of those took effect upstream."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from gateway.catalog.listing import named_tools
from gateway.config.config import ANONYMOUS, Config, Role
from gateway.config.rules import Effect, Rule
from gateway.core.identity import Intent, case_for, differing_fields, value_at, without
from gateway.protocol import jsonvalue, messages
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.telemetry.masking import Mask

Content = tuple[str, str, bytes]

_LONGEST_CALL = 300


class WriteStatus(StrEnum):
    PENDING = "pending"
    APPLIED = "applied"
    NO_EFFECT = "no_effect"
    IN_DOUBT = "in_doubt"
    """The upstream answered with an error, or not at all."""


@dataclass(eq=False)
class RelayedWrite:
    upstream: str
    tool: str
    arguments: JsonObject
    rule: Rule
    forwarded_key: Json = None
    during_stop: bool = False
    status: WriteStatus = WriteStatus.PENDING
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


def effects_of(writes: Iterable[RelayedWrite]) -> list[RelayedWrite]:
    """The writes that changed something upstream, in order of arrival. Effects are never counted from a ledger."""
    found: list[RelayedWrite] = []
    alike: dict[Content, list[RelayedWrite]] = {}
    for write in (write for write in writes if write.status is WriteStatus.APPLIED):
        earlier = alike.setdefault(write.content, [])
        if not any(_is_harmless_repeat(write, other) for other in earlier):
            found.append(write)
            earlier.append(write)
    return found


def _is_harmless_repeat(write: RelayedWrite, earlier: RelayedWrite) -> bool:
    if write.rule.effect is Effect.IDEMPOTENT:
        return True
    same_key = write.forwarded_key is not None and write.forwarded_key == earlier.forwarded_key
    return same_key and _repeats_answer(write, earlier)


def _repeats_answer(write: RelayedWrite, earlier: RelayedWrite) -> bool:
    """Whether the answer repeats the earlier one. A server that honours a key may add to it, or flip a flag."""
    first, second = (messages.value_of(side.answer or {}) for side in (earlier, write))
    if isinstance(first, dict) and isinstance(second, dict):
        changed = (value_at(first, tuple(name.split("."))) for name in differing_fields(first, second))
        return all(isinstance(value, bool | None) for value in changed)
    if isinstance(first, str) and isinstance(second, str) and first:
        # "charge 12" is no echo of "charge 1".
        return re.search(rf"(?<!\w){re.escape(first)}(?!\w)", second) is not None
    return bool(first == second)


class WriteClassifier:
    def __init__(self, config: Config, run: str) -> None:
        self._config = config
        self._run = run
        self._annotations: dict[tuple[str, str], JsonObject] = {}

    def learn(self, upstream: str, response: JsonObject) -> None:
        """Remembers the annotations in a list of tools. A gateway that trusts them lists tools before any call."""
        page = as_object(response.get("result"))
        for tool in named_tools(page) if isinstance(page.get("tools"), list) else ():
            self._annotations[upstream, tool["name"]] = as_object(tool.get("annotations"))

    def rule_for(self, upstream: str, tool: str, arguments: JsonObject) -> Rule:
        section = self._config.upstreams[upstream]
        named = section.policy.rule_for(tool)
        if named.origin is None and section.trust_annotations:
            return section.policy.rule_from_annotations(self._annotations.get((upstream, tool), {}))
        # A request does not say whose it is, so a case that asks is tried for each agent.
        agents = [agent.name for agent in self._config.principals if agent.role is Role.AGENT] or [ANONYMOUS]
        rules = [case_for(named, Intent(agent, upstream, tool, arguments, self._run))[0] for agent in agents]
        return next((rule for rule in rules if rule.effect is not Effect.DENY), rules[0])

    def write_in(self, upstream: str, params: JsonObject, headers: Mapping[str, str]) -> RelayedWrite | None:
        """The write that a tools/call request makes, or None for a read."""
        tool, arguments = params["name"], as_object(params.get("arguments"))
        rule = self.rule_for(upstream, tool, arguments)
        if rule.effect is Effect.READ:
            return None
        if rule.forward_key is None:
            return RelayedWrite(upstream, tool, arguments, rule)
        if path := rule.forward_key.arg:
            return RelayedWrite(upstream, tool, without(arguments, (path,)), rule, value_at(arguments, path))
        return RelayedWrite(upstream, tool, arguments, rule, headers.get(rule.forward_key.header or ""))

"""Finds an operation again after an edit of its rule's shape: the effect, `ignore` and `key`."""

import dataclasses
import functools
import json

from gateway.config.conditions import ON_CALL, CannotEvaluate, compile_expression
from gateway.config.rules import BusinessKey, Effect, Rule
from gateway.core import identity
from gateway.core.identity import Alias, Intent, MissingKeyPart
from gateway.core.operation import Operation
from gateway.protocol.jsonvalue import JsonObject


@functools.lru_cache(4096)
def _rule_of(shape: str) -> Rule:
    effect, ignore, key = json.loads(shape)
    rule = Rule(Effect(effect), ignore=tuple(map(tuple, ignore)))
    if key is None:
        return rule
    name, parts = key
    compiled = [
        compile_expression(part, ON_CALL, condition=False) if isinstance(part, str) else tuple(part) for part in parts
    ]
    return dataclasses.replace(rule, key=BusinessKey(tuple(compiled), name))


def rule_changed(named: Rule, earlier: Operation, arguments: JsonObject, run: str | None) -> bool:
    """Whether today's rule would identify the earlier call differently than its own rule did."""
    try:
        return identity.matching_case(named, arguments, earlier.principal, run).shape != earlier.shape
    except CannotEvaluate:
        return True


def may_meet(intent: Intent, rule: Rule, earlier: Operation) -> bool:
    return earlier.principal == intent.owner or rule.key is not None or earlier.has_business_key


def same_content(intent: Intent, rule: Rule, earlier: Operation, arguments: JsonObject) -> bool:
    then = _as_made(intent, earlier, arguments, None)
    return any(
        identity.content_of(then, each) == identity.content_of(intent, each) for each in (rule, _rule_of(earlier.shape))
    )


def same_business_key(intent: Intent, rule: Rule, earlier: Operation, arguments: JsonObject, run: str | None) -> bool:
    then = _as_made(intent, earlier, arguments, run)
    return any(_meet(then, intent, each) for each in (rule, _rule_of(earlier.shape)))


def under_its_rule(intent: Intent, earlier: Operation) -> tuple[bytes, bytes | None]:
    """The digests of the call's content and business key, as the earlier operation's rule would have made them."""
    rule = _rule_of(earlier.shape)
    try:
        key = identity.business(intent, rule, rule.key).digest if rule.key else None
    except MissingKeyPart:
        key = None
    return identity.content_of(intent, rule), key


def _as_made(intent: Intent, earlier: Operation, arguments: JsonObject, run: str | None) -> Intent:
    """The earlier call's intent, in this call's account. The table compares their headers separately."""
    alias = Alias(earlier.principal, earlier.server, intent.account, run)
    return Intent(earlier.principal, earlier.upstream, earlier.tool, arguments, run, alias=alias)


def _meet(one: Intent, other: Intent, rule: Rule) -> bool:
    if rule.key is None:
        return False
    try:
        return identity.business(one, rule, rule.key).digest == identity.business(other, rule, rule.key).digest
    except MissingKeyPart:
        return False

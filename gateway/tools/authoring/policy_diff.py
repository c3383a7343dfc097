"""Finds the settings by which two configurations would treat a call differently, however each is written."""

import difflib
import hashlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from gateway.config import tool_patterns
from gateway.config.config import Config, Policy, Principal, UpstreamConfig
from gateway.config.rules import Rule, key_part_text
from gateway.features.budgets.settings import Allowance
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.times import format_duration
from gateway.tools.authoring.explain import as_written, settings_of
from gateway.tools.authoring.explain import section_as_json as section_as_json

# Each field of Config is in one of these two, and a test checks that.
PLAIN_SETTINGS = ("allow_anonymous", "run_per_session", "elicit", "loops", "limits")
"""They can change how a call is treated, hold no secret, and are shown as they are."""
OTHER_FIELDS = (
    # Compared, each in its own way.
    *("upstreams", "principals", "allowance", "allowances", "jwt", "sensitive", "retention"),
    *("allowed_origins", "allowed_hosts", "sso", "slack"),
    # They say where the gateway runs and whom it tells, and not what it does with a call.
    *("folder", "listen", "ledger", "ledger_is_default", "source", "token_file", "ledger_keys", "webhooks"),
    *("stop_grace", "tls", "public_url", "pins_file", "files", "former_names"),
)

OTHER_TOOLS = "(any other tool)"
HIDDEN = "(not shown)"
_FEW_PATTERNS = 40
_ANY_TEXT = "\u2026"
"""Stands for whatever a pattern leaves open. No rule has it in its name."""


@dataclass(frozen=True, slots=True)
class SettingChange:
    setting: str
    old: Json
    new: Json


@dataclass(frozen=True, slots=True)
class ToolChange:
    upstream: str
    tool: str
    """A name, a pattern, two patterns for the tools that match both, or OTHER_TOOLS."""
    old_rule: str | None
    new_rule: str | None
    changes: list[SettingChange]


def _changes(old: Json, new: Json, path: str = "") -> Iterator[SettingChange]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _changes(old.get(name), new.get(name), f"{path}.{name}" if path else name)
    elif _are_sections(old) and _are_sections(new) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _changes(*pair, f"{path}[{index}]")
    elif not jsonvalue.same(old, new):
        yield SettingChange(path, _without_blanks(old), _without_blanks(new))


def _are_sections(value: Json) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _without_blanks(value: Json) -> Json:
    if isinstance(value, dict):
        return {name: _without_blanks(item) for name, item in value.items() if item not in (None, [], {})}
    return [_without_blanks(item) for item in value] if isinstance(value, list) else value


def changed_settings(old: Config, new: Config) -> list[SettingChange]:
    """The changes that are not in a tool's rule."""
    found = list(_changes(_settings(old), _settings(new)))
    for name in (name for name in old.upstreams if name in new.upstreams):
        before, after = (_secret_parts(config.upstreams[name]) for config in (old, new))
        found += [
            SettingChange(f"upstreams.{name}.{part}", before.get(part) and HIDDEN, after.get(part) and HIDDEN)
            for part in before | after
            if before.get(part) != after.get(part)
        ]
    return found


def _settings(config: Config) -> JsonObject:
    jwt = config.jwt
    return section_as_json(config, PLAIN_SETTINGS) | {
        "retention": format_duration(config.retention),
        "sensitive": sorted(map(key_part_text, config.sensitive)),
        "allowed_origins": sorted(config.allowed_origins),
        "allowed_hosts": sorted(config.allowed_hosts),
        "budgets": _budgets(config.allowance),
        "prices": {model: section_as_json(price) for model, price in config.allowance.prices.configured.items()},
        "jwt": jwt and _fields_of(jwt, but=("ca", "jwks_url", "grant")) | section_as_json(jwt.grant),
        "sso": config.sso and _fields_of(config.sso, but=("ca",)),
        "slack": config.slack and {"channel": config.slack.app.channel, "people": dict(config.slack.people)},
        "principals": {
            principal.name: _principal(principal, config)
            for principal in config.principals
            if principal.name in config.allowances
        },
        "upstreams": {name: _upstream(upstream) for name, upstream in config.upstreams.items()},
    }


def _fields_of(section: Any, but: Collection[str]) -> JsonObject:
    """A field that is added later is compared too, unless it is a secret."""
    return section_as_json(section, [field.name for field in fields(section) if field.repr and field.name not in but])


def _budgets(allowance: Allowance) -> JsonObject:
    per = {"per": format_duration(allowance.per)} if allowance.principal.given else {}
    return {"run": section_as_json(allowance.run), "principal": section_as_json(allowance.principal) | per}


def _principal(principal: Principal, config: Config) -> JsonObject:
    return (
        _fields_of(principal, but=("name", "grant", "shadow"))
        | section_as_json(principal.grant)
        | {"mode": "shadow" if principal.shadow else None, "budgets": _budgets(config.allowance_of(principal.name))}
    )


def _upstream(upstream: UpstreamConfig) -> JsonObject:
    headers = upstream.caller_headers
    apart = ("name", "id", "caller_headers", "server", "policy", "pins", "former_ids", "sensitive", "sign_in_storage")
    return _fields_of(upstream, but=apart) | {
        "timeout": format_duration(upstream.timeout),
        "account_headers": sorted(headers.account),
        "ignore_headers": sorted(headers.ignored),
        "pass_headers": sorted(headers.credentials),
        "pins": {
            tool: hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()[:12]
            for tool, digests in upstream.pins.items()
        },
    }


def _secret_parts(upstream: UpstreamConfig) -> JsonObject:
    """What decides the server and the account that a call reaches."""
    return {
        name: getattr(upstream.server, name, None) or None for name in ("url", "headers", "oauth", "command", "env")
    }


def changed_tools(old: Config, new: Config) -> list[ToolChange]:
    found = []
    for upstream in (name for name in new.upstreams if name in old.upstreams):
        before, after = old.upstreams[upstream].policy, new.upstreams[upstream].policy
        for label, was, now in _rules_to_compare(before, after):
            if changes := rule_changes(was, now):
                found.append(ToolChange(upstream, label, was.origin, now.origin, changes))
    return found


def _rules_to_compare(old: Policy, new: Policy) -> Iterator[tuple[str, Rule, Rule]]:
    """The rules that each policy gives to a tool of each name, of each pattern, and of two patterns at once."""
    names = {name for policy in (old, new) for layer in policy.layers for name in layer.rules}
    patterns = sorted(filter(tool_patterns.is_pattern, names))
    yield from ((name, old.rule_for(name), new.rule_for(name)) for name in sorted(names.difference(patterns)))
    seen = set()
    for group in (*((pattern,) for pattern in patterns), (), *_pairs_to_compare(patterns, old, new)):
        if (tool := _name_matching(group, names)) is None:
            continue
        was, now = old.rule_for(tool), new.rule_for(tool)
        # A pattern that only overlaps or narrows another says nothing new, unless other rules meet there.
        if (pair := (was, was.origin, now, now.origin)) not in seen:
            seen.add(pair)
            yield " and ".join(group) or OTHER_TOOLS, was, now


def _pairs_to_compare(patterns: list[str], old: Policy, new: Policy) -> list[tuple[str, str]]:
    """The pairs that may share a name.

    Of two patterns that both stay as they were, the same one still wins. Such a pair can only show a third pattern's
    change once more, so it is left out where there are many.
    """

    def placing(pattern: str, policy: Policy) -> list[Rule | None]:
        return [layer.rules.get(pattern) for layer in policy.layers]

    many = len(patterns) > _FEW_PATTERNS
    kinds = {name: None if many and placing(name, old) == placing(name, new) else name for name in patterns}
    return sorted((first, second) for second, rivals in tool_patterns.possible_overlaps(kinds) for first in rivals)


def _name_matching(patterns: tuple[str, ...], taken: Collection[str]) -> str | None:
    """A name that matches these patterns, and as few other rules as can be."""
    if not patterns:
        return _ANY_TEXT
    first, second = patterns[0], patterns[-1]
    filled = [pattern.replace("*", f"*{_ANY_TEXT}*").replace("?", _ANY_TEXT) for pattern in (first, second)]
    names = (tool_patterns.common_name(*pair) for pair in itertools.product((filled[0], first), (filled[1], second)))
    fitting = (name for name in names if name and all(tool_patterns.matches(pattern, name) for pattern in patterns))
    return next((name for name in fitting if name not in taken), None)


def rule_changes(old: Rule, new: Rule) -> list[SettingChange]:
    if old == new:
        return []
    found = list(_changes(_rule(old), _rule(new)))
    inherited = [asdict(change) for change in found]
    was, now = ([when.source for when, _ in rule.cases] for rule in (old, new))
    for _, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, was, now).get_opcodes():
        for before, after in itertools.zip_longest(range(old_start, old_end), range(new_start, new_end)):
            path = f"cases[{before if after is None else after}]"
            if before is None or after is None:
                found.append(SettingChange(path, _case_in_short(old, before), _case_in_short(new, after)))
                continue
            found += [
                replace(change, setting=f"{path}.{change.setting}")
                for change in _changes(_case(old, before), _case(new, after))
                if not any(jsonvalue.same(asdict(change), other) for other in inherited)
            ]
    return found


def _rule(rule: Rule) -> JsonObject:
    return _fields_of(as_written(rule), but=("cases",))


def _case(rule: Rule, index: int) -> JsonObject:
    when, case = rule.cases[index]
    return {"when": when.source} | _rule(case)


def _case_in_short(rule: Rule, index: int | None) -> Json:
    """A case with only what it sets."""
    if index is None:
        return None
    own = ("when", "effect", *settings_of(rule.cases[index][1], rule))
    return {name: _without_blanks(value) for name, value in _case(rule, index).items() if name in own}


def report(old: Config, new: Config) -> JsonObject:
    return {
        "old_digest": old.digest,
        "new_digest": new.digest,
        "settings": [asdict(change) for change in changed_settings(old, new)],
        "tools": [asdict(change) for change in changed_tools(old, new)],
    }

"""Finds the rules that promise a protection which they cannot give. A gateway does not start with one."""

from collections.abc import Iterator

from gateway.config.config import Config, HttpServer, Role, StdioServer, UpstreamConfig
from gateway.config.document import Problem
from gateway.config.rules import Effect, Rule
from gateway.features.approvals.settings import Tier
from gateway.features.undo.settings import UndoKind

_NO_WRITE = (Effect.READ, Effect.DENY)
_FIELDS_NEEDED_BY_TIER = {Tier.REVERSIBLE: ("undo",), Tier.HIGH: ("verify", "allow", "approval")}
_Problems = Iterator[tuple[str, str]]
"""Each problem's field and message."""


def problems(config: Config, *, complete: bool) -> Iterator[Problem]:
    """`complete` is false if only the rules were loaded, without principals, servers and maybe other upstreams."""
    for upstream in config.upstreams.values():
        for name, named in (entry for layer in upstream.policy.layers for entry in layer.rules.items()):
            if upstream.policy.rule_for(name) is not named:
                continue
            origins: dict[tuple[str, str], str | None] = {}
            for rule in named.variants:
                is_write = rule.effect not in _NO_WRITE
                for problem in (
                    _write_problems(config, upstream, rule, complete=complete)
                    if is_write
                    else _read_problems(rule, named)
                ):
                    origins.setdefault(problem, rule.origin)
            for (field, text), origin in origins.items():
                yield Problem(origin or "", None, ("tools", name, field), text)


def _read_problems(rule: Rule, named: Rule) -> _Problems:
    if rule.effect is Effect.READ and rule.approval and all(case.effect in _NO_WRITE for case in named.variants):
        yield "approval", "a read is never held (give it the effect repeatable to have it approved)"


def _write_problems(config: Config, upstream: UpstreamConfig, rule: Rule, *, complete: bool) -> _Problems:
    if rule.tier is Tier.READ:
        yield "tier", f"tier read is for tools that change nothing, and the effect here is {rule.effect}"
    if rule.tier and (
        missing := [name for name in _FIELDS_NEEDED_BY_TIER.get(rule.tier, ()) if not getattr(rule, name)]
    ):
        yield "tier", f"tier {rule.tier} needs {' and '.join(missing)} (add what is missing, or lower the tier)"
    if rule.tier is Tier.REVERSIBLE and rule.undo and rule.undo.kind is not UndoKind.REVERSE:
        yield "tier", f"an undo of kind {rule.undo.kind} leaves the effect in place, so the tool is not reversible"
    if rule.expect and not (rule.before or rule.verify):
        yield "expect", "this is held against a probe's answer (add before or verify)"
    for field in ("before", "verify", "undo"):
        call = getattr(rule, field)
        if call and call.tool:
            target = call.upstream or upstream.name
            if target in config.upstreams:
                yield from _called_tool_problems(config.upstreams[target], field, call.tool)
            elif complete:
                yield field, f'there is no upstream "{target}"'
    if complete:
        yield from _server_and_principal_problems(config, upstream, rule)


def _called_tool_problems(upstream: UpstreamConfig, field: str, tool: str) -> _Problems:
    effects = {variant.effect for variant in upstream.policy.rule_for(tool).variants}
    if field != "undo" and Effect.READ not in effects:
        advice = f"if it changes nothing, add `{tool}: read` under tools"
        yield field, f"a probe must be a read, and {tool} is not ({advice})"
    if field == "undo" and effects.issubset(_NO_WRITE):
        yield field, f"an undo must be a write that the policy allows, and the effect of {tool} is {min(effects)}"


def _server_and_principal_problems(config: Config, upstream: UpstreamConfig, rule: Rule) -> _Problems:
    if rule.forward_key and (header := rule.forward_key.header):
        if isinstance(upstream.server, HttpServer) and header in upstream.server.headers:
            yield "forward_key", f"the upstream's headers give {header} a fixed value (remove it there)"
        elif isinstance(upstream.server, StdioServer) and upstream.server.command:
            yield "forward_key", "a server that speaks stdio gets no headers (use arg)"
    agents = {principal.name for principal in config.principals if principal.role is Role.AGENT}
    for name in agents.intersection(rule.approval.by if rule.approval else ()):
        yield "approval", f"by names {name}, and an agent cannot approve (name an approver or an operator)"

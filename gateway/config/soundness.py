"""Finds the rules that promise a protection which they cannot give. A gateway does not start with one."""

from collections.abc import Iterator

from gateway.config.checks import Tier, UndoKind
from gateway.config.config import Config, HttpServer, Role, UpstreamConfig
from gateway.config.document import Problem
from gateway.config.rules import Effect, Rule

_NO_WRITE = (Effect.READ, Effect.DENY)
_NEEDED_BY = {Tier.REVERSIBLE: ("undo",), Tier.HIGH: ("verify", "allow", "approval")}
_Found = Iterator[tuple[str, str]]


def problems(config: Config, *, whole: bool) -> Iterator[Problem]:
    """Unless it is `whole`, the configuration lacks its principals, its servers, and maybe other upstreams."""
    for upstream in config.upstreams.values():
        for name, named in (entry for layer in upstream.policy.layers for entry in layer.rules.items()):
            if upstream.policy.rule_for(name) is not named:
                continue
            said: set[tuple[str, str]] = set()
            for rule in named.variants:
                found = [*_of_a_write(config, upstream, rule, whole=whole)] if rule.effect not in _NO_WRITE else []
                for field, text in (it for it in (*found, *_of_a_read(rule, named)) if it not in said):
                    said.add((field, text))
                    yield Problem(rule.origin or "", None, ("tools", name, field), text)


def _of_a_read(rule: Rule, named: Rule) -> _Found:
    if rule.effect is Effect.READ and rule.approval and all(it.effect in _NO_WRITE for it in named.variants):
        yield "approval", "a read is never held (give it the effect repeatable to have it approved)"


def _of_a_write(config: Config, upstream: UpstreamConfig, rule: Rule, *, whole: bool) -> _Found:
    if rule.tier is Tier.READ:
        yield "tier", f"tier read is for tools that change nothing, and the effect here is {rule.effect}"
    if rule.tier and (missing := [name for name in _NEEDED_BY.get(rule.tier, ()) if not getattr(rule, name)]):
        yield "tier", f"tier {rule.tier} needs {' and '.join(missing)} (add what is missing, or lower the tier)"
    if rule.tier is Tier.REVERSIBLE and rule.undo and rule.undo.kind is not UndoKind.REVERSE:
        yield "tier", f"an undo of kind {rule.undo.kind} leaves the effect in place, so the tool is not reversible"
    if rule.expect and not (rule.before or rule.verify):
        yield "expect", "this is held against a probe's answer (add before or verify)"
    for field in ("before", "verify", "undo"):
        call = getattr(rule, field)
        if (
            call
            and call.tool
            and (text := _misfit(config, call.upstream or upstream.name, field, call.tool, whole=whole))
        ):
            yield field, text
    if whole:
        yield from _of_a_gateway(config, upstream, rule)


def _misfit(config: Config, upstream: str, field: str, tool: str, *, whole: bool) -> str | None:
    if upstream not in config.upstreams:
        return f'there is no upstream "{upstream}"' if whole else None
    effects = {it.effect for it in config.upstreams[upstream].policy.rule_for(tool).variants}
    if field != "undo" and Effect.READ not in effects:
        return f"a probe must be a read, and {tool} is not (if it changes nothing, add `{tool}: read` under tools)"
    if field == "undo" and effects.issubset(_NO_WRITE):
        return f"an undo must be a write that the policy allows, and the effect of {tool} is {min(effects)}"
    return None


def _of_a_gateway(config: Config, upstream: UpstreamConfig, rule: Rule) -> _Found:
    if rule.forward_key and (header := rule.forward_key.header):
        if not isinstance(upstream.server, HttpServer):
            yield "forward_key", "a server that speaks stdio gets no headers (use arg)"
        elif header in upstream.server.headers:
            yield "forward_key", f"the upstream's headers give {header} a fixed value (remove it there)"
    agents = {it.name for it in config.principals if it.role is Role.AGENT}
    for name in agents.intersection(rule.approval.by if rule.approval else ()):
        yield "approval", f"by names {name}, and an agent cannot approve (name an approver or an operator)"

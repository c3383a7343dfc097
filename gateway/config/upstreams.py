"""Compiles an upstream's section, and the policy files that it names."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gateway.config.caller_headers import HeaderRules
from gateway.config.checks import Tier
from gateway.config.config import ClientCredentials, HttpServer, StdioServer, UpstreamConfig
from gateway.config.document import Document, Location
from gateway.config.rules import BusinessKey, Capture, Effect, Layer, OnUnknown, Policy, Rule, Sum, spelled
from gateway.config.schema import checks, gateway, tools
from gateway.times import MINUTE, SECOND

PolicyFiles = dict[str, tuple[Document, tools.PolicyFile]]

_IDLE_CONNECTION = 4 * SECOND
_IDLE_CHILD = 10 * MINUTE


def compile_upstream(
    document: Document,
    folder: Path,
    file: gateway.ConfigFile,
    name: str,
    files: PolicyFiles,
    pins: Mapping[str, frozenset[str]],
) -> UpstreamConfig:
    section, location = file.upstreams[name], ("upstreams", name)
    return UpstreamConfig(
        name=name,
        id=name,
        caller_headers=_header_rules(document, section, location),
        server=_server(document, folder, section, location),
        timeout=section.timeout,
        mode=section.mode or file.mode,
        trust_annotations=section.trust_annotations,
        inject_trace=section.inject_trace,
        policy=compile_policy([*((*files[entry], ()) for entry in section.policy), (document, section, location)]),
        pins=pins,
        autonomy=section.autonomy,
        sensitive=file.sensitive,
    )


def _header_rules(document: Document, section: gateway.UpstreamSection, at: Location) -> HeaderRules:
    for name in set(section.account_headers) & set(section.ignore_headers):
        document.complain((*at, "ignore_headers"), f"{name} is under account_headers too (keep one)")
    configured = {name.lower() for name in section.headers} | ({"authorization"} if section.oauth else set())
    named = section.account_headers, section.ignore_headers, section.pass_headers
    return HeaderRules(*named, frozenset(configured), delivered=not section.command)


def _server(
    document: Document, folder: Path, section: gateway.UpstreamSection, at: Location
) -> HttpServer | StdioServer:
    if section.command:
        cwd = document.existing(folder, section.cwd, (*at, "cwd")) if section.cwd else folder
        return StdioServer(section.command, section.env, cwd, section.max_children, section.idle_timeout or _IDLE_CHILD)
    headers = {header.lower(): value for header, value in section.headers.items()}
    if section.oauth and "authorization" in headers:
        document.complain((*at, "oauth"), "this sets the Authorization header, and so does headers (keep one)")
    return HttpServer(
        url=str(section.url),
        headers=headers,
        oauth=ClientCredentials(**section.oauth.model_dump()) if section.oauth else None,
        ca=document.existing(folder, section.ca, (*at, "ca")) if section.ca else None,
        idle_timeout=section.idle_timeout or _IDLE_CONNECTION,
    )


def compile_policy(sources: list[tuple[Document, tools.PolicyFile, Location]]) -> Policy:
    """From each file, and where in it `default` and `tools` are. Later ones win."""
    layers = [
        Layer({tool: _rule(rule, source, (*at, "tools", tool)) for tool, rule in file.tools.items()})
        for source, file, at in sources
    ]
    return Policy(layers, next((file.default for _, file, _ in reversed(sources) if file.default), Effect.ONCE))


def _rule(section: tools.RuleSection, document: Document, location: Location) -> Rule:
    name = str(location[-1])
    rule = _overlaid(Rule(), name, section, document, location)
    cases = [
        (case.when, _with_implied(_overlaid(rule, name, case, document, (*location, "cases", index)), section, case))
        for index, case in enumerate(section.cases)
    ]
    return replace(_with_implied(rule, section), cases=tuple(cases))


def _with_implied(rule: Rule, *sections: tools.RuleFields) -> Rule:
    if rule.forward_key and rule.forward_key.arg:
        rule = replace(rule, ignore=(*rule.ignore, rule.forward_key.arg))
    if rule.tier is Tier.HIGH and not any("on_unknown" in section.model_fields_set for section in sections):
        rule = replace(rule, on_unknown=OnUnknown.HOLD_RUN)
    return rule


def _overlaid(rule: Rule, name: str, section: tools.RuleFields, document: Document, location: Location) -> Rule:
    changes = {name: getattr(section, name) for name in section.model_fields_set - {"when", "cases"}}
    if isinstance(section.key, tools.KeySection):
        changes["key"] = BusinessKey(section.key.of, section.key.name, section.key.compare)
    elif section.key is not None:
        changes["key"] = BusinessKey(section.key.of)
    for field, value in changes.items():
        if isinstance(value, checks.Compiled):
            changes[field] = value.compiled()
        elif isinstance(value, dict):
            changes[field] = tuple(value.items())
    if "sums" in changes:
        changes["sums"] = tuple(_sum(item, name) for item in section.sums)
    if section.capture:
        changes["capture"] = Capture(**dict(section.capture))
    line = document.line_of(location)
    return replace(rule, origin=f"{document.name}:{line}" if line else document.name, **changes)


def _sum(section: tools.SumSection, tools: str) -> Sum:
    """Unless it is named, it is shared by the tools that its rule covers."""
    name = section.name or " ".join([tools, *(spelled(part) for part in (section.of, section.by) if part)])
    return Sum(name, section.of, section.max, section.per, section.by)

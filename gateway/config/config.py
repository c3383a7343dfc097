"""The gateway's settings, checked and compiled."""

import fnmatch
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from gateway.config.caller_headers import HeaderRules
from gateway.config.checks import Tier
from gateway.config.rules import DIGEST_FORMATS, ArgumentPath, Mode, Policy, Rule, settings_digest
from gateway.config.webhooks import Webhook
from gateway.features.budgets.settings import Allowance, Budget
from gateway.features.loops.settings import LoopRule

ANONYMOUS = "anonymous"
OPERATOR = "operator"
OPERATOR_TOKEN_VARIABLE = "ONCEWARD_OPERATOR_TOKEN"
LEDGER_KEY_VARIABLE = "ONCEWARD_LEDGER_KEY"
JWT_PREFIX = "jwt:"
SQLITE_PREFIX = "sqlite:///"
COMMAND_LINE = "command line"
LONE_UPSTREAM = "default"
"""The name of the upstream that `serve --upstream` gives."""


class Role(StrEnum):
    AGENT = "agent"
    OPERATOR = "operator"
    APPROVER = "approver"


@dataclass(frozen=True)
class Grant:
    """What a principal may use. None is everything."""

    upstreams: tuple[str, ...] | None = None
    tools: tuple[str, ...] | None = None
    """Patterns, each for `TOOL` or for `UPSTREAM/TOOL`."""

    def has_upstream(self, upstream: str) -> bool:
        return self.upstreams is None or upstream in self.upstreams

    def has_tool(self, upstream: str, tool: str) -> bool:
        return self.tools is None or any(
            fnmatch.fnmatchcase(f"{upstream}/{tool}" if "/" in pattern else tool, pattern) for pattern in self.tools
        )


@dataclass(frozen=True)
class Principal:
    name: str
    role: Role
    token: str = field(default="", repr=False)
    """Empty for one that signs in with a JWT."""
    subject: str | None = None
    grant: Grant = Grant()
    run: str | None = None
    """The run that its JWT pins it to."""
    autonomy: Tier | None = None
    shadow: bool = False


class FormerName(NamedTuple):
    """A name under which an agent's or an upstream's operations were once made."""

    name: str
    until: int | None = None
    """Later operations under that name are another caller's."""


@dataclass(frozen=True)
class Jwt:
    issuer: str
    audience: str
    jwks_url: str | None
    ca: Path | None
    principal_claim: str
    run_claim: str
    grant: Grant
    """For subjects that no principal names."""


@dataclass(frozen=True)
class Tls:
    cert: Path
    key: Path


@lru_cache(64)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def url(self, scheme: str = "http") -> str:
        """How a program on this machine reaches it."""
        return f"{scheme}://{Address({'0.0.0.0': '127.0.0.1', '::': '::1'}.get(self.host, self.host), self.port)}"


@dataclass(frozen=True)
class Limits:
    request_size: int
    result_size: int
    nesting: int
    open_streams: int
    calls_in_flight: int
    calls_per_second: int


@dataclass(frozen=True)
class ClientCredentials:
    token_url: str
    client_id: str
    client_secret: str = field(repr=False)
    scope: str | None
    resource: str | None


@dataclass(frozen=True)
class HttpServer:
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    oauth: ClientCredentials | None
    ca: Path | None
    idle_timeout: int


@dataclass(frozen=True)
class StdioServer:
    command: tuple[str, ...] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    cwd: Path
    max_children: int
    idle_timeout: int


@dataclass(frozen=True)
class UpstreamConfig:
    name: str
    id: str
    """What the ledger keeps its operations under. It is the name until the configuration has been registered."""
    caller_headers: HeaderRules
    server: HttpServer | StdioServer
    timeout: int
    mode: Mode
    trust_annotations: bool
    inject_trace: bool
    policy: Policy
    pins: Mapping[str, frozenset[str]]
    """For each pinned tool, the digests of the definitions that it may have."""
    autonomy: Tier | None = None
    former_ids: tuple[FormerName, ...] = ()
    """Ids that it had before it moved, and that other upstreams still have."""
    sensitive: tuple[ArgumentPath, ...] = ()
    """The top level's, which hold for each of its tools."""

    def mode_for(self, rule: Rule, principal: Principal) -> Mode:
        return Mode.SHADOW if principal.shadow else rule.mode or self.mode

    def ceiling_for(self, principal: Principal) -> Tier | None:
        """The highest tier that goes through with no approval."""
        own, theirs = self.autonomy, principal.autonomy
        return min(own, theirs, key=lambda tier: tier.rank) if own and theirs else own or theirs


@dataclass(frozen=True)
class Config:
    folder: Path
    listen: Address
    ledger: str = field(repr=False)
    """A URL. A SQLite path in it is absolute."""
    ledger_is_default: bool
    """Nobody chose it, so unrelated configurations may share it."""
    source: str
    """Where an upstream's name holds: this file's path in a default ledger, "" for all of a chosen one's files, or
    COMMAND_LINE.
    """
    token_file: Path
    """Where the operator's token is kept when no operator is defined."""
    ledger_keys: tuple[str, ...] = field(repr=False)
    retention: int
    principals: tuple[Principal, ...]
    allow_anonymous: bool
    allowed_origins: frozenset[str]
    allowed_hosts: frozenset[str]
    allowance: Allowance
    allowances: Mapping[str, Allowance]
    """For the principals that have their own."""
    loops: LoopRule | None
    run_per_session: bool
    sensitive: tuple[ArgumentPath, ...]
    webhooks: tuple[Webhook, ...]
    stop_grace: int
    upstreams: Mapping[str, UpstreamConfig]
    limits: Limits
    jwt: Jwt | None
    tls: Tls | None
    public_url: str | None
    pins_file: Path
    files: Mapping[Path, bytes | None] = field(repr=False)
    """All that it was read from, as they were then. The pins file is among them even if there is none yet."""
    former_names: Mapping[str, tuple[FormerName, ...]] = field(default_factory=dict)
    """By agent, once the configuration has been registered. Those under ANONYMOUS are every agent's."""

    def former_names_of(self, principal: str) -> tuple[FormerName, ...]:
        if principal == ANONYMOUS:
            return ()
        return self.former_names.get(principal, ()) + self.former_names.get(ANONYMOUS, ())

    def upstream_for(self, server: str) -> UpstreamConfig | None:
        """The one that has this id. None if it has been removed, or is another gateway's."""
        moved = {former.name: upstream for upstream in self.upstreams.values() for former in upstream.former_ids}
        return next((upstream for upstream in self.upstreams.values() if upstream.id == server), moved.get(server))

    def allowance_of(self, principal: str) -> Allowance:
        return self.allowances.get(principal, self.allowance)

    def agent_named(self, name: str) -> Principal | None:
        """For work that is done on an agent's behalf while it is away. None if it may no longer call."""
        if name == ANONYMOUS:
            return Principal(name, Role.AGENT)
        if name.startswith(JWT_PREFIX):
            return Principal(name, Role.AGENT, grant=self.jwt.grant) if self.jwt else None
        return next((it for it in self.principals if it.name == name and it.role is Role.AGENT), None)

    @cached_property
    def digest(self) -> str:
        """Of all that decides calls. It holds no secret, and no path."""
        policies = [
            (
                name,
                it.mode,
                it.autonomy,
                it.trust_annotations,
                it.policy.default,
                [layer.rules for layer in it.policy.layers],
            )
            for name, it in sorted(self.upstreams.items())
        ]
        callers = [(it.name, it.grant, it.autonomy, it.shadow) for it in self.principals if it.role is Role.AGENT]
        budgets = [(it.run, it.principal, it.per) for it in (self.allowance, *self.allowances.values())]
        return settings_digest((policies, callers, budgets, self.loops), _DIGEST_FORMATS)

    def sensitive_in(self, upstream: str, tool: str) -> tuple[ArgumentPath, ...]:
        """What is masked wherever a call to this tool is shown, under any of its cases, with what its probes saw."""
        rules = self._variants(upstream, tool)
        probes = (probe for rule in rules for probe in (rule.before, rule.verify) if probe)
        rules += tuple(rule for probe in probes for rule in self._variants(probe.upstream or upstream, probe.tool))
        rules += self._undone_by.get((upstream, tool), ())
        return (*self.sensitive, *(path for rule in rules for path in rule.sensitive))

    def probes_are_open_to(self, principal: Principal, upstream: str, tool: str) -> bool:
        """What a tool's probes saw is shown only to a caller who could have asked them."""
        grant, rules = principal.grant, self._variants(upstream, tool)
        probes = (
            (probe.upstream or upstream, probe.tool) for rule in rules for probe in (rule.before, rule.verify) if probe
        )
        return all(grant.has_upstream(probe[0]) and grant.has_tool(*probe) for probe in probes)

    def _variants(self, upstream: str, tool: str) -> tuple[Rule, ...]:
        """On every upstream, where that one is not known."""
        known = [self.upstreams[upstream]] if upstream in self.upstreams else self.upstreams.values()
        return tuple(rule for it in known for rule in it.policy.rule_for(tool).variants)

    @cached_property
    def _undone_by(self) -> dict[tuple[str, str], tuple[Rule, ...]]:
        """An undo is given the values of the write that it undoes."""
        found: dict[tuple[str, str], tuple[Rule, ...]] = {}
        for name, upstream in self.upstreams.items():
            for rule in (
                it for layer in upstream.policy.layers for named in layer.rules.values() for it in named.variants
            ):
                if rule.undo and rule.undo.tool:
                    key = rule.undo.upstream or name, rule.undo.tool
                    found[key] = (*found.get(key, ()), rule)
        return found

    @property
    def scheme(self) -> str:
        return "https" if self.tls else "http"

    @property
    def has_agents(self) -> bool:
        return self.jwt is not None or any(principal.role is Role.AGENT for principal in self.principals)


_DIGEST_FORMATS = DIGEST_FORMATS | {
    Budget: "Budget(turns={turns}, calls={calls}, writes={writes}, tokens={tokens}, cost={cost}, duration={duration})",
    Grant: "Grant(upstreams={upstreams}, tools={tools})",
    LoopRule: "LoopRule(warn={warn}, block={block}, unnamed_runs={unnamed_runs})",
}

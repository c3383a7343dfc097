"""The gateway's configuration once it is loaded: its principals, upstreams and their policies, webhooks and limits."""

import hashlib
import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from gateway.config import fields
from gateway.config.conditions import Expression
from gateway.config.fields import Address, ArgumentPath, Choice, Section
from gateway.config.network import Network
from gateway.config.rules import DIGEST_FORMATS, Effect, OnRepeat, Rule, settings_digest
from gateway.config.sign_in import SignInSettings, SignInStorage
from gateway.config.team import Slack, Sso, WebhookFormat
from gateway.config.tool_patterns import PatternIndex
from gateway.features.approvals.settings import Tier
from gateway.features.budgets.settings import Allowance, Budget
from gateway.features.elicitation.settings import Matter
from gateway.features.loops.settings import LoopRule
from gateway.features.modes.settings import Mode
from gateway.protocol.headers import HeaderRules
from gateway.protocol.jsonvalue import JsonObject
from gateway.protocol.messages import DEEPEST


class Topic(Choice):
    UNKNOWN = "operation.unknown"
    SETTLED = "operation.settled"
    CONTRADICTED = "operation.contradicted"
    DUPLICATED = "operation.duplicated"
    APPROVAL_WAITING = "approval.waiting"
    APPROVAL_DECIDED = "approval.decided"
    OVERDUE = "compensation.overdue"
    RUN_STOPPED = "run.stopped"
    LOOP = "run.loop"
    WRITES_STOPPED = "writes.stopped"


@dataclass(frozen=True)
class Webhook:
    url: str = field(repr=False)
    key: bytes = field(repr=False)
    topics: frozenset[Topic]
    ca: Path | None = None
    format: WebhookFormat = WebhookFormat.STANDARD

    @property
    def id(self) -> str:
        """Names this endpoint in the ledger and the log, because its URL may be a secret."""
        return hashlib.sha256(self.url.encode()).hexdigest()[:16]


ANONYMOUS = "anonymous"
OPERATOR = "operator"
LEDGER_KEY_VARIABLE = "ONCEWARD_LEDGER_KEY"
JWT_PREFIX = "jwt:"
COMMAND_LINE = "command line"
LONE_UPSTREAM = "default"
"""The name of the upstream that `serve --upstream` gives."""


class Role(Choice):
    AGENT = "agent"
    OPERATOR = "operator"
    APPROVER = "approver"


@dataclass(frozen=True)
class Grant:
    """The upstreams and tools that a principal may use. None allows all."""

    upstreams: tuple[str, ...] | None = None
    tools: tuple[str, ...] | None = None
    """Patterns, each for `TOOL` or for `UPSTREAM/TOOL`."""

    def has_upstream(self, upstream: str) -> bool:
        return self.upstreams is None or upstream in self.upstreams

    def has_tool(self, upstream: str, tool: str) -> bool:
        return self.tools is None or fields.matches_tool(self.tools, upstream, tool)

    def allows(self, upstream: str, tool: str) -> bool:
        return self.has_upstream(upstream) and self.has_tool(upstream, tool)


@dataclass(frozen=True)
class Principal:
    name: str
    role: Role
    token: str = field(default="", repr=False)
    """Empty for a principal that signs in with a JWT."""
    subject: str | None = None
    grant: Grant = Grant()
    run: str | None = None
    """The only run that the principal's JWT lets it use."""
    autonomy: Tier | None = None
    shadow: bool = False
    elicit: tuple[Matter, ...] | None = None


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
    """The grant of a subject that no principal names."""
    agents: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By claim, the values of which such a subject's token must have one."""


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


def _nesting_in_range(nesting: int) -> int:
    if not 8 <= nesting <= DEEPEST:
        raise ValueError(f"must be between 8 and {DEEPEST}")
    return nesting


class Limits(Section):
    request_size: fields.Size = 16 << 20
    result_size: fields.Size = 64 << 20
    nesting: Annotated[fields.Positive, AfterValidator(_nesting_in_range)] = DEEPEST
    open_streams: fields.Positive = 10_000
    calls_in_flight: fields.Positive = 1000
    calls_per_second: fields.Positive = 10_000


class ClientCredentials(Section, kw_only=False):
    """An upstream's `oauth`."""

    token_url: fields.Url
    client_id: fields.HeaderValue
    client_secret: fields.HeaderValue = field(repr=False)
    scope: fields.HeaderValue | None = None
    resource: fields.HeaderValue | None = None
    audience: fields.HeaderValue | None = None


@dataclass(frozen=True)
class HttpServer:
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    oauth: ClientCredentials | None
    ca: Path | None
    idle_timeout: int
    network: Network = field(default_factory=Network)
    sign_in: SignInSettings = field(default_factory=SignInSettings)


@dataclass(frozen=True)
class StdioServer:
    command: tuple[str, ...] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    cwd: Path
    max_children: int
    idle_timeout: int


_MOST_CACHED_TOOLS = 4096


class Layer:
    """The `tools` of one file."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self.rules = rules
        self.patterns = PatternIndex(rules)

    def find(self, tool: str) -> Rule | None:
        """An exact name wins, and then the longest pattern. A tool for which different rules tie is denied."""
        if tool in self.rules:
            return self.rules[tool]
        matching = self.patterns.matching(tool)
        if not matching:
            return None
        length = max(map(len, matching))
        longest = tuple(name for name in matching if len(name) == length)
        rule = self.rules[longest[0]]
        if any(self.rules[name] != rule for name in longest):
            return Rule(Effect.DENY, origin=rule.origin, conflict=longest)
        return rule


class Policy:
    """The rules of one upstream. Later layers win."""

    def __init__(
        self, layers: Sequence[Layer] = (), default: Effect | None = None, error_when: Expression | None = None
    ) -> None:
        # A tool with no rule may be a read or a payment, so its repeat is neither replayed nor sent unasked.
        on_repeat = None if default else OnRepeat.CONFIRM
        self.default = Rule(default or Effect.ONCE, on_repeat=on_repeat, error_when=error_when)
        self.layers = tuple(layers)
        self._rule_cache: dict[str, Rule] = {}
        self.all_variants = [variant for layer in layers for rule in layer.rules.values() for variant in rule.variants]
        self.releasing_tools = frozenset(tool for rule in self.all_variants for tool, _ in rule.released_by)

    def rule_for(self, tool: str) -> Rule:
        if tool not in self._rule_cache:
            if len(self._rule_cache) >= _MOST_CACHED_TOOLS:
                self._rule_cache.clear()
            named = (layer.find(tool) for layer in reversed(self.layers))
            self._rule_cache[tool] = next((rule for rule in named if rule), self.default)
        return self._rule_cache[tool]

    def rule_from_annotations(self, annotations: JsonObject) -> Rule:
        """The rule for a tool that no rule names, where its server's annotations are believed."""
        if self.default.effect is Effect.DENY:
            return self.default
        if annotations.get("readOnlyHint") is True:
            return replace(self.default, effect=Effect.READ)
        if annotations.get("idempotentHint") is True:
            return replace(self.default, effect=Effect.IDEMPOTENT, on_repeat=None)
        if annotations.get("readOnlyHint") is False and self.default.effect is Effect.READ:
            return replace(self.default, effect=Effect.ONCE)
        return self.default


@dataclass(frozen=True)
class UpstreamConfig:
    name: str
    id: str
    """The key of this upstream's operations in the ledger. Equal to `name` until the configuration is registered."""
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
    """Ids that this upstream had before it moved, and that other upstreams still have."""
    sensitive: tuple[ArgumentPath, ...] = ()
    """The top-level `sensitive`, which applies to every tool."""
    sign_in_storage: SignInStorage | None = None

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
    """No ledger was named, so unrelated configurations may share this one."""
    source: str
    """The namespace of upstream names in the ledger: this file's path if the ledger is the default one, "" if the
    ledger was named, or COMMAND_LINE.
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
    """By principal, for those that the file defines."""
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
    """The contents of each file that was read, to detect changes. A pins file that does not exist yet has None."""
    elicit: tuple[Matter, ...] | None = None
    sso: Sso | None = None
    slack: Slack | None = None
    former_names: Mapping[str, tuple[FormerName, ...]] = field(default_factory=dict)
    """By agent, once the configuration is registered. The names under ANONYMOUS apply to every agent."""

    def former_names_of(self, principal: str) -> tuple[FormerName, ...]:
        if principal == ANONYMOUS:
            return ()
        return self.former_names.get(principal, ()) + self.former_names.get(ANONYMOUS, ())

    def upstream_for(self, server: str) -> UpstreamConfig | None:
        """The upstream with this id. None if it has been removed, or belongs to another gateway."""
        moved = {former.name: upstream for upstream in self.upstreams.values() for former in upstream.former_ids}
        return next((upstream for upstream in self.upstreams.values() if upstream.id == server), moved.get(server))

    def allowance_of(self, principal: str) -> Allowance:
        return self.allowances.get(principal, self.allowance)

    def agent_named(self, name: str) -> Principal | None:
        """The principal for a call made on an absent agent's behalf. None if that agent may no longer call."""
        if name == ANONYMOUS:
            return Principal(name, Role.AGENT)
        if name.startswith(JWT_PREFIX):
            return Principal(name, Role.AGENT, grant=self.jwt.grant) if self.jwt else None
        return next((agent for agent in self._agents if agent.name == name), None)

    @cached_property
    def digest(self) -> str:
        """Names this version of all the settings that decide calls. No secret and no path goes into it."""
        policies = [
            (
                name,
                upstream.mode,
                upstream.autonomy,
                upstream.trust_annotations,
                upstream.policy.default,
                [layer.rules for layer in upstream.policy.layers],
            )
            for name, upstream in sorted(self.upstreams.items())
        ]
        callers = [(agent.name, agent.grant, agent.autonomy, agent.shadow) for agent in self._agents]
        allowances = (self.allowance, *self.allowances.values())
        budgets = [(allowance.run, allowance.principal, allowance.per) for allowance in allowances]
        return settings_digest((policies, callers, budgets, self.loops), _DIGEST_FORMATS)

    def sensitive_in(self, upstream: str, tool: str) -> tuple[ArgumentPath, ...]:
        """The fields to mask wherever a call to this tool is shown, including in the answers of its probes."""
        rules = self._variants(upstream, tool)
        rules += tuple(rule for probe in self._probes(upstream, tool) for rule in self._variants(*probe))
        rules += self._undone_by.get((upstream, tool), ())
        return (*self.sensitive, *(path for rule in rules for path in rule.sensitive))

    def may_see_probe_answers(self, principal: Principal, upstream: str, tool: str) -> bool:
        """The answers of a tool's probes are shown only to a caller who could have made those calls."""
        grant = principal.grant
        return all(grant.allows(*probe) for probe in self._probes(upstream, tool))

    def _probes(self, upstream: str, tool: str) -> list[tuple[str, str]]:
        """The upstream and the tool of each probe that a call to this tool may make."""
        probes = (probe for rule in self._variants(upstream, tool) for probe in rule.probes)
        return [(probe.upstream or upstream, probe.tool) for probe in probes]

    def _variants(self, upstream: str, tool: str) -> tuple[Rule, ...]:
        """The tool's rule and its cases. If the upstream is unknown, those of every upstream."""
        candidates = [self.upstreams[upstream]] if upstream in self.upstreams else self.upstreams.values()
        return tuple(rule for candidate in candidates for rule in candidate.policy.rule_for(tool).variants)

    @cached_property
    def _undone_by(self) -> dict[tuple[str, str], tuple[Rule, ...]]:
        """By upstream and tool, the rules that name the tool as their undo, and so pass it their sensitive values."""
        found: dict[tuple[str, str], tuple[Rule, ...]] = {}
        for name, upstream in self.upstreams.items():
            for rule in upstream.policy.all_variants:
                if rule.undo and rule.undo.tool:
                    key = rule.undo.upstream or name, rule.undo.tool
                    found[key] = (*found.get(key, ()), rule)
        return found

    @cached_property
    def _agents(self) -> list[Principal]:
        return [principal for principal in self.principals if principal.role is Role.AGENT]

    @property
    def scheme(self) -> str:
        return "https" if self.tls else "http"

    @property
    def has_agents(self) -> bool:
        return self.jwt is not None or bool(self._agents)


_DIGEST_FORMATS = DIGEST_FORMATS | {
    Budget: "Budget(turns={turns}, calls={calls}, writes={writes}, tokens={tokens}, cost={cost}, duration={duration})",
    Grant: "Grant(upstreams={upstreams}, tools={tools})",
    LoopRule: "LoopRule(warn={warn}, block={block}, unnamed_runs={unnamed_runs})",
}

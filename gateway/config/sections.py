"""The sections of onceward.yaml and of a policy file, as they are written. A rule's fields are in rules.py."""

from collections.abc import Collection
from dataclasses import field
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, with_config

from gateway.config import fields
from gateway.config.config import ClientCredentials, Limits, Role, Topic
from gateway.config.fields import (
    Arguments,
    Duration,
    FieldProblems,
    MayBeEmpty,
    OneOrMany,
    Section,
    Switch,
    given_schema,
)
from gateway.config.rules import Effect, ErrorWhen, RuleFields
from gateway.config.sign_in import SignInSettings
from gateway.config.team import ClaimValues, SlackMemberId, SlackSection, Sso, WebhookFormat
from gateway.features.approvals.settings import Tier
from gateway.features.budgets.settings import BudgetsSection
from gateway.features.costs.settings import PriceSection
from gateway.features.elicitation.settings import Elicit
from gateway.features.loops.settings import LoopRule
from gateway.features.modes.settings import Mode, PrincipalMode
from gateway.times import DAY, MINUTE, SECOND

_HeaderPatterns = Annotated[tuple[Annotated[fields.HeaderName, AfterValidator(str.lower)], ...], OneOrMany]


class CaseSection(RuleFields):
    when: fields.CallCondition


class RuleSection(RuleFields):
    cases: tuple[CaseSection, ...] = ()


def long_rule(value: object) -> dict[str, object]:
    """`tool: read` is short for `tool: {effect: read}`."""
    return value if isinstance(value, dict) else {"effect": value}


_RuleOrEffect = Annotated[RuleSection, BeforeValidator(long_rule, Effect | RuleSection)]


class PolicyFile(Section):
    default: Effect | None = None
    error_when: ErrorWhen = None
    tools: Annotated[dict[str, _RuleOrEffect], MayBeEmpty] = field(default_factory=dict)


def _only_true(value: bool) -> bool:
    if not value:
        raise ValueError("this can only be true (or give url or command in its place)")
    return value


SERVER_FIELDS = ("url", "headers", "oauth", "sign_in", "ca", "command", "env", "cwd")
"""Those of an upstream that say how its server is reached, and not how its calls are treated."""


@with_config(json_schema_extra={"oneOf": [given_schema("url"), given_schema("command"), given_schema("from_client")]})
class UpstreamSection(PolicyFile):
    url: fields.Url | None = None
    headers: Annotated[dict[fields.HeaderName, fields.HeaderValue], MayBeEmpty] = field(default_factory=dict)
    account_headers: _HeaderPatterns = ()
    ignore_headers: _HeaderPatterns = ()
    pass_headers: _HeaderPatterns = ()
    oauth: ClientCredentials | None = None
    sign_in: SignInSettings | None = None
    ca: fields.Word | None = None
    command: fields.Command | None = None
    env: Annotated[dict[fields.VariableName, fields.Word], MayBeEmpty] = field(default_factory=dict)
    cwd: fields.Word | None = None
    from_client: Annotated[bool, AfterValidator(_only_true)] | None = None
    max_children: fields.Positive = 16
    timeout: Duration = 10 * MINUTE
    idle_timeout: Duration | None = None
    mode: Mode | None = None
    autonomy: Tier | None = None
    trust_annotations: bool = False
    inject_trace: bool = True
    policy: Annotated[tuple[str, ...], OneOrMany] = ()

    @classmethod
    def combination_problems(cls, given: Collection[str]) -> FieldProblems:
        if "from_client" in given:
            in_the_entry = (name for name in ("url", "command") if name in given)
            yield from (((name,), "with from_client, the client's entry gives this") for name in in_the_entry)
            return
        if ("url" in given) == ("command" in given):
            yield (), "needs either url, for a server that speaks HTTP, or command, for one that speaks stdio"
            return
        for_http = "headers pass_headers oauth sign_in ca"
        needed, misplaced = ("command", "env cwd max_children") if "url" in given else ("url", for_http)
        yield from (((name,), f"this goes with {needed}") for name in misplaced.split() if name in given)


class GrantFields(Section):
    upstreams: Annotated[tuple[fields.Name, ...], OneOrMany] | None = None
    tools: Annotated[tuple[fields.Word, ...], OneOrMany] | None = None


class PrincipalSection(GrantFields):
    token: fields.Token | None = None
    subject: fields.HeaderValue | None = None
    slack: SlackMemberId | None = None
    role: Role = Role.AGENT
    autonomy: Tier | None = None
    mode: PrincipalMode | None = None
    elicit: Elicit = None
    budgets: Annotated[BudgetsSection, MayBeEmpty] = BudgetsSection()

    @classmethod
    def combination_problems(cls, given: Collection[str]) -> FieldProblems:
        if not {"token", "subject", "slack"} & set(given):
            yield (), "needs a token, or the subject of its JWTs"


class JwtSection(GrantFields):
    issuer: fields.Url
    audience: fields.HeaderValue
    jwks_url: fields.Url | None = None
    ca: fields.Word | None = None
    principal_claim: fields.HeaderValue = "sub"
    run_claim: fields.HeaderValue = "onceward_run"
    agents: Annotated[dict[fields.HeaderValue, ClaimValues], Field(min_length=1)] = field(default_factory=dict)

    @classmethod
    def combination_problems(cls, given: Collection[str]) -> FieldProblems:
        if "agents" in given and "tools" not in given:
            yield ("agents",), 'this goes with tools, which says what these agents may call (for all, write "*")'


class TlsSection(Section):
    cert: fields.Word
    key: fields.Word


class WebhookSection(Section):
    url: fields.Url
    secret: fields.SigningKey | None = None
    format: WebhookFormat = WebhookFormat.STANDARD
    events: Annotated[tuple[Topic, ...], OneOrMany, Field(min_length=1)] = tuple(Topic)
    ca: fields.Word | None = None

    def finish(self, given: Collection[str]) -> Self:
        if self.secret is None and self.format is WebhookFormat.STANDARD:
            raise ValueError("needs a secret to sign with (or, for a chat's incoming hook, format: slack or teams)")
        return self


class ConfigFile(Section):
    listen: fields.Listen = fields.USUAL_ADDRESS
    ledger: fields.LedgerUrl | None = None
    retention: Duration = 30 * DAY
    mode: Mode = Mode.ENFORCE
    tls: TlsSection | None = None
    public_url: fields.Url | None = None
    jwt: JwtSection | None = None
    sso: Sso | None = None
    slack: SlackSection | None = None
    limits: Annotated[Limits, MayBeEmpty] = Limits()
    pins: fields.Word | None = None
    stop_grace: Duration = 25 * SECOND
    principals: Annotated[dict[fields.Name, PrincipalSection], MayBeEmpty] = field(default_factory=dict)
    allow_anonymous: bool = False
    elicit: Elicit = None
    allowed_origins: Annotated[tuple[fields.Origin, ...], OneOrMany] = ()
    allowed_hosts: Annotated[tuple[fields.Name, ...], OneOrMany] = ()
    budgets: Annotated[BudgetsSection, MayBeEmpty] = BudgetsSection()
    loops: Annotated[LoopRule | None, Switch] = LoopRule()
    run_per_session: bool = False
    prices: Annotated[dict[str, PriceSection], MayBeEmpty] = field(default_factory=dict)
    sensitive: Arguments = ()
    webhooks: tuple[WebhookSection, ...] = ()
    upstreams: Annotated[dict[fields.Name, UpstreamSection], Field(min_length=1)]

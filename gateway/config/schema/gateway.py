"""The fields of onceward.yaml."""

from collections.abc import Collection, Iterator
from typing import Annotated

from pydantic import (
    AfterValidator,
    Field,
)

from gateway.config import fields
from gateway.config.checks import Tier
from gateway.config.config import Address, Role
from gateway.config.fields import Duration, OneOrMany, one_of
from gateway.config.rules import Mode
from gateway.config.schema.sections import Arguments, MayBeEmpty, Section, Switch
from gateway.config.schema.spending import BudgetsSection, LoopsSection, PriceSection
from gateway.config.schema.tools import PolicyFile
from gateway.config.webhooks import Topic
from gateway.protocol.messages import DEEPEST
from gateway.times import DAY, MINUTE, SECOND


def _within_the_stack(nesting: int) -> int:
    if not 8 <= nesting <= DEEPEST:
        raise ValueError(f"must be between 8 and {DEEPEST}")
    return nesting


def _no_looser(mode: Mode) -> Mode:
    if mode is not Mode.SHADOW:
        raise ValueError("a principal's mode can only be shadow (set any other on the gateway, an upstream or a tool)")
    return mode


_HeaderPatterns = Annotated[tuple[Annotated[fields.HeaderName, AfterValidator(str.lower)], ...], OneOrMany]


class OAuthSection(Section):
    token_url: fields.Url
    client_id: fields.HeaderValue
    client_secret: fields.HeaderValue
    scope: fields.HeaderValue | None = None
    resource: fields.HeaderValue | None = None


class UpstreamSection(PolicyFile):
    url: fields.Url | None = None
    headers: Annotated[dict[fields.HeaderName, fields.HeaderValue], MayBeEmpty] = {}
    account_headers: _HeaderPatterns = ()
    ignore_headers: _HeaderPatterns = ()
    pass_headers: _HeaderPatterns = ()
    oauth: OAuthSection | None = None
    ca: fields.Word | None = None
    command: fields.Command | None = None
    env: Annotated[dict[fields.VariableName, fields.Word], MayBeEmpty] = {}
    cwd: fields.Word | None = None
    max_children: fields.Positive = 16
    timeout: Duration = 10 * MINUTE
    idle_timeout: Duration | None = None
    mode: fields.ModeName | None = None
    autonomy: Annotated[Tier, one_of(Tier)] | None = None
    trust_annotations: bool = False
    inject_trace: bool = True
    policy: Annotated[tuple[str, ...], OneOrMany] = ()

    @classmethod
    def problems(cls, given: Collection[str]) -> Iterator[tuple[tuple[str, ...], str]]:
        if ("url" in given) == ("command" in given):
            yield (), "needs either url, for a server that speaks HTTP, or command, for one that speaks stdio"
            return
        for_http = "headers account_headers ignore_headers pass_headers oauth ca"
        kind, others = ("command", "env cwd max_children") if "url" in given else ("url", for_http)
        yield from (((name,), f"this goes with {kind}") for name in others.split() if name in given)


class GrantFields(Section):
    upstreams: Annotated[tuple[fields.Name, ...], OneOrMany] | None = None
    tools: Annotated[tuple[fields.Word, ...], OneOrMany] | None = None


class PrincipalSection(GrantFields):
    token: fields.Token | None = None
    subject: fields.HeaderValue | None = None
    role: Annotated[Role, one_of(Role)] = Role.AGENT
    autonomy: Annotated[Tier, one_of(Tier)] | None = None
    mode: Annotated[fields.ModeName, AfterValidator(_no_looser)] | None = None
    budgets: Annotated[BudgetsSection, MayBeEmpty] = BudgetsSection()

    @classmethod
    def problems(cls, given: Collection[str]) -> Iterator[tuple[tuple[str, ...], str]]:
        if "token" not in given and "subject" not in given:
            yield (), "needs a token, or the subject of its JWTs"


class JwtSection(GrantFields):
    issuer: fields.Url
    audience: fields.HeaderValue
    jwks_url: fields.Url | None = None
    ca: fields.Word | None = None
    principal_claim: fields.HeaderValue = "sub"
    run_claim: fields.HeaderValue = "onceward_run"


class TlsSection(Section):
    cert: fields.Word
    key: fields.Word


class LimitsSection(Section):
    request_size: fields.Size = 16 << 20
    result_size: fields.Size = 64 << 20
    nesting: Annotated[fields.Positive, AfterValidator(_within_the_stack)] = DEEPEST
    open_streams: fields.Positive = 10_000
    calls_in_flight: fields.Positive = 1000
    calls_per_second: fields.Positive = 10_000


class WebhookSection(Section):
    url: fields.Url
    secret: fields.SigningKey
    events: Annotated[tuple[Annotated[Topic, one_of(Topic)], ...], OneOrMany, Field(min_length=1)] = tuple(Topic)
    ca: fields.Word | None = None


class ConfigFile(Section):
    listen: fields.Listen = Address("127.0.0.1", 8484)
    ledger: fields.LedgerUrl | None = None
    retention: Duration = 30 * DAY
    mode: fields.ModeName = Mode.ENFORCE
    tls: TlsSection | None = None
    public_url: fields.Url | None = None
    jwt: JwtSection | None = None
    limits: Annotated[LimitsSection, MayBeEmpty] = LimitsSection()
    pins: fields.Word | None = None
    stop_grace: Duration = 25 * SECOND
    principals: Annotated[dict[fields.Name, PrincipalSection], MayBeEmpty] = {}
    allow_anonymous: bool = False
    allowed_origins: Annotated[tuple[fields.Origin, ...], OneOrMany] = ()
    allowed_hosts: Annotated[tuple[fields.Name, ...], OneOrMany] = ()
    budgets: Annotated[BudgetsSection, MayBeEmpty] = BudgetsSection()
    loops: Annotated[LoopsSection | None, Switch] = LoopsSection()
    run_per_session: bool = False
    prices: Annotated[dict[str, PriceSection], MayBeEmpty] = {}
    sensitive: Arguments = ()
    webhooks: tuple[WebhookSection, ...] = ()
    upstreams: Annotated[dict[fields.Name, UpstreamSection], Field(min_length=1)]

"""Builds a Config from sections that are valid: resolves paths, lays cases over rules, and checks across sections.

Problems are added to the document, so that the loader can report them all at once.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from gateway.config import fields, locations
from gateway.config.access import absolute_ledger, token_file
from gateway.config.conditions import Expression
from gateway.config.config import (
    ANONYMOUS,
    COMMAND_LINE,
    LEDGER_KEY_VARIABLE,
    OPERATOR,
    Config,
    Grant,
    HttpServer,
    Jwt,
    Layer,
    Policy,
    Principal,
    Role,
    StdioServer,
    Tls,
    UpstreamConfig,
    Webhook,
    is_loopback,
)
from gateway.config.document import Document, Location, Problem, contents_of
from gateway.config.fields import OPERATOR_TOKEN_VARIABLE, Address
from gateway.config.network import Network
from gateway.config.pins import read_pins
from gateway.config.rules import OnUnknown, Rule, RuleFields, key_part_text
from gateway.config.sections import ConfigFile, GrantFields, PolicyFile, RuleSection, UpstreamSection, long_rule
from gateway.config.sign_in import SignInSettings, SignInStorage, key_file_beside
from gateway.config.team import Slack, Sso
from gateway.features.approvals.settings import Tier
from gateway.features.budgets.settings import Allowance, Sum
from gateway.features.costs.settings import Price, Prices
from gateway.protocol.headers import HeaderRules
from gateway.times import MINUTE, SECOND

PolicyFiles = dict[str, tuple[Document, PolicyFile]]
"""By the entry under an upstream's `policy` that names the file."""

_CONNECTION_IDLE_TIMEOUT = 4 * SECOND
_CHILD_IDLE_TIMEOUT = 10 * MINUTE
_SHORTEST_LEDGER_KEY = 32


@dataclass(frozen=True)
class Overrides:
    """What the command line sets over the file."""

    listen: Address | None = None
    ledger: str | None = None
    allow_anonymous: bool = False


def build_config(
    document: Document,
    folder: Path,
    file: ConfigFile,
    policies: PolicyFiles,
    overrides: Overrides,
    environment: Mapping[str, str],
) -> Config:
    pins_file = folder / (file.pins or f"{Path(document.name).stem if document.path else 'onceward'}.pins.json")
    pins_contents, documents = contents_of(pins_file), [document, *(policy for policy, _ in policies.values())]
    pinned = read_pins(pins_file, document.problems) if document.path else {}
    prices = Prices({model: Price(**asdict(price)) for model, price in file.prices.items()})
    allowance = Allowance(prices=prices).overlaid(file.budgets)
    network = Network.from_environment(environment)
    upstreams = {
        name: _upstream(document, folder, file, name, policies, pinned.get(name, {}), network)
        for name in file.upstreams
    }
    named_ledger = (
        absolute_ledger(overrides.ledger, Path.cwd()) if overrides.ledger else absolute_ledger(file.ledger, folder)
    )
    source = COMMAND_LINE
    if document.path:
        source = "" if named_ledger else str(folder.resolve() / document.path.name)
    config = Config(
        folder=folder,
        listen=overrides.listen or file.listen,
        ledger=named_ledger or locations.default_ledger(folder, upstreams.values()),
        ledger_is_default=named_ledger is None,
        source=source,
        token_file=token_file(folder, named_ledger),
        ledger_keys=_ledger_keys(document, environment),
        retention=file.retention,
        principals=_principals(document, file, environment),
        allow_anonymous=file.allow_anonymous or overrides.allow_anonymous,
        allowed_origins=frozenset(origin.lower() for origin in file.allowed_origins),
        allowed_hosts=frozenset(host.lower() for host in file.allowed_hosts),
        stop_grace=file.stop_grace,
        allowance=allowance,
        allowances={name: allowance.overlaid(principal.budgets) for name, principal in file.principals.items()},
        loops=file.loops,
        run_per_session=file.run_per_session,
        sensitive=file.sensitive,
        webhooks=_webhooks(document, folder, file),
        upstreams=upstreams,
        limits=file.limits,
        jwt=_jwt(document, folder, file),
        sso=_sso(document, folder, file),
        slack=_slack(document, file, network),
        tls=_tls(document, folder, file),
        public_url=file.public_url.rstrip("/") if file.public_url else None,
        pins_file=pins_file,
        elicit=file.elicit,
        files={read.path: read.contents for read in documents if read.path} | {pins_file: pins_contents},
    )
    _check_exposure(document, config)
    return _with_sign_in_storage(config)


def _with_sign_in_storage(config: Config) -> Config:
    lister = OPERATOR if config.has_agents and not config.allow_anonymous else ANONYMOUS
    storage = SignInStorage(config.ledger, config.ledger_keys, key_file_beside(config.token_file), lister)
    upstreams = {name: replace(upstream, sign_in_storage=storage) for name, upstream in config.upstreams.items()}
    return replace(config, upstreams=upstreams)


def _policy(sources: list[tuple[Document, PolicyFile, Location]]) -> Policy:
    """Each source is a file, and the location in it of `default` and `tools`. Later sources win."""
    latest_first = [file for _, file, _ in reversed(sources)]
    error_when = next((file.error_when for file in latest_first if file.error_when), None)
    layers = [
        Layer({tool: _rule(document, it, (*location, "tools", tool), error_when) for tool, it in file.tools.items()})
        for document, file, location in sources
    ]
    return Policy(layers, next((file.default for file in latest_first if file.default), None), error_when)


def _rule(document: Document, section: RuleSection, location: Location, error_when: Expression | None) -> Rule:
    tool = str(location[-1])
    values = {"error_when": error_when} | _written_values(document, section, location)
    cases = tuple(
        (case.when, _with_implied_values(tool, values | _written_values(document, case, (*location, "cases", index))))
        for index, case in enumerate(section.cases)
    )
    return replace(_with_implied_values(tool, values), cases=cases)


def _written_values(document: Document, section: RuleFields, location: Location) -> dict[str, Any]:
    """Only the fields that the file gives here, so that a case inherits the others from its rule."""
    names = long_rule(document.value_at(location)).keys() & RuleFields.field_names()
    line = document.line_of(location)
    origin = f"{document.name}:{line}" if line else document.name
    return {name: getattr(section, name) for name in names} | {"origin": origin}


def _with_implied_values(tool: str, values: dict[str, Any]) -> Rule:
    rule = Rule(**values)
    if rule.forward_key and rule.forward_key.arg:
        rule = replace(rule, ignore=(*rule.ignore, rule.forward_key.arg))
    if rule.tier is Tier.HIGH and "on_unknown" not in values:
        rule = replace(rule, on_unknown=OnUnknown.HOLD_RUN)
    return replace(rule, sums=tuple(replace(cap, name=cap.name or _sum_name(tool, cap)) for cap in rule.sums))


def _sum_name(tool: str, cap: Sum) -> str:
    """`tool` may be a pattern, and then all the tools that match it share the total."""
    return " ".join([tool, *(key_part_text(part) for part in (cap.of, cap.by) if part)])


def _upstream(
    document: Document,
    folder: Path,
    file: ConfigFile,
    name: str,
    policies: PolicyFiles,
    pins: Mapping[str, frozenset[str]],
    network: Network,
) -> UpstreamConfig:
    section, location = file.upstreams[name], ("upstreams", name)
    return UpstreamConfig(
        name=name,
        id=name,
        caller_headers=_header_rules(document, section, location),
        server=_server(document, folder, section, location, network),
        timeout=section.timeout,
        mode=section.mode or file.mode,
        trust_annotations=section.trust_annotations,
        inject_trace=section.inject_trace,
        policy=_policy([*((*policies[entry], ()) for entry in section.policy), (document, section, location)]),
        pins=pins,
        autonomy=section.autonomy,
        sensitive=file.sensitive,
    )


def _header_rules(document: Document, section: UpstreamSection, location: Location) -> HeaderRules:
    for name in set(section.account_headers) & set(section.ignore_headers):
        document.complain((*location, "ignore_headers"), f"{name} is under account_headers too (keep one)")
    configured = {name.lower() for name in section.headers} | ({"authorization"} if section.oauth else set())
    named = section.account_headers, section.ignore_headers, section.pass_headers
    return HeaderRules(*named, frozenset(configured), delivered=not section.command)


def _server(
    document: Document, folder: Path, section: UpstreamSection, location: Location, network: Network
) -> HttpServer | StdioServer:
    if section.command or section.from_client:
        cwd = document.existing_path(folder, section.cwd, (*location, "cwd")) if section.cwd else folder
        return StdioServer(
            section.command or (), section.env, cwd, section.max_children, section.idle_timeout or _CHILD_IDLE_TIMEOUT
        )
    headers = {header.lower(): value for header, value in section.headers.items()}
    if section.oauth and "authorization" in headers:
        document.complain((*location, "oauth"), "this sets the Authorization header, and so does headers (keep one)")
    if section.sign_in and (section.oauth or "authorization" in headers):
        document.complain((*location, "sign_in"), "oauth or the Authorization header gives a token already (keep one)")
    return HttpServer(
        url=str(section.url),
        headers=headers,
        oauth=section.oauth,
        ca=document.existing_path(folder, section.ca, (*location, "ca")) if section.ca else None,
        idle_timeout=section.idle_timeout or _CONNECTION_IDLE_TIMEOUT,
        network=network,
        sign_in=section.sign_in or SignInSettings(),
    )


def _ledger_keys(document: Document, environment: Mapping[str, str]) -> tuple[str, ...]:
    if LEDGER_KEY_VARIABLE not in environment:
        return ()
    keys = tuple(key.strip() for key in environment[LEDGER_KEY_VARIABLE].split(","))
    if any(len(key) < _SHORTEST_LEDGER_KEY for key in keys):
        advice = f"a key needs {_SHORTEST_LEDGER_KEY} characters or more (make one with `openssl rand -hex 32`)"
        document.problems.append(Problem(LEDGER_KEY_VARIABLE, None, (), advice))
    return keys


def _principals(document: Document, file: ConfigFile, environment: Mapping[str, str]) -> tuple[Principal, ...]:
    principals = [
        Principal(
            name,
            section.role,
            section.token or "",
            section.subject,
            _grant(document, file, section, ("principals", name)),
            autonomy=section.autonomy,
            shadow=section.mode is not None,
            elicit=section.elicit,
        )
        for name, section in file.principals.items()
    ]
    if ANONYMOUS in file.principals:
        document.complain(("principals", ANONYMOUS), "this name is kept for callers with no token (choose another)")
    token = environment.get(OPERATOR_TOKEN_VARIABLE, "").strip()
    if token and not any(principal.token == token and principal.role is Role.OPERATOR for principal in principals):
        principals.insert(0, Principal(OPERATOR, Role.OPERATOR, token))
    for field in ("token", "subject"):
        owners: dict[str, Principal] = {}
        for principal in (principal for principal in principals if getattr(principal, field)):
            location = ("principals", principal.name, field)
            if (owner := owners.setdefault(getattr(principal, field), principal)) is not principal:
                document.complain(location, f"{owner.name} has the same {field} (give each its own)")
            if field == "subject" and file.jwt is None and (file.sso is None or principal.role is Role.AGENT):
                document.complain(location, "this is the subject of a JWT, and there is no jwt section")
    return tuple(principals)


def _check_exposure(document: Document, config: Config) -> None:
    if not (is_loopback(config.listen.host) or config.has_agents or config.allow_anonymous):
        document.complain(
            ("listen",),
            f"anyone who can reach {config.listen} could call the tools "
            "(define an agent under principals, listen on 127.0.0.1, or allow it with allow_anonymous: true)",
        )


def _grant(document: Document, file: ConfigFile, section: GrantFields, location: Location) -> Grant:
    for index, name in enumerate(section.upstreams or ()):
        if name not in file.upstreams:
            hint = fields.suggestion(name, file.upstreams, "the upstreams are")
            document.complain((*location, "upstreams", index), f'there is no upstream "{name}" ({hint})')
    return Grant(section.upstreams, section.tools)


def _jwt(document: Document, folder: Path, file: ConfigFile) -> Jwt | None:
    section = file.jwt
    if section is None:
        return None
    ca = document.existing_path(folder, section.ca, ("jwt", "ca")) if section.ca else None
    # An issuer signs people's tokens too, so a subject that no principal names has no tools unless they are listed.
    grant = replace(_grant(document, file, section, ("jwt",)), tools=section.tools or ())
    claims = section.principal_claim, section.run_claim
    return Jwt(section.issuer, section.audience, section.jwks_url, ca, *claims, grant, section.agents)


def _sso(document: Document, folder: Path, file: ConfigFile) -> Sso | None:
    if (sso := file.sso) is None:
        return None
    named = any(it.subject and it.role is not Role.AGENT for it in file.principals.values())
    if not (sso.approvers or sso.operators or named):
        document.complain(("sso",), "nobody could sign in (list groups under approvers or operators)")
    return replace(sso, ca=str(document.existing_path(folder, sso.ca, ("sso", "ca")))) if sso.ca else sso


def _slack(document: Document, file: ConfigFile, network: Network) -> Slack | None:
    people: dict[str, str] = {}
    for name, section in file.principals.items():
        if section.slack is None:
            continue
        location = ("principals", name, "slack")
        if section.role is Role.AGENT:
            document.complain(location, "an agent cannot decide in Slack (give this role: approver or operator)")
        if (owner := people.setdefault(section.slack, name)) != name:
            document.complain(location, f"{owner} has the same member id (give each its own)")
    return Slack(file.slack, people, network) if file.slack else None


def _tls(document: Document, folder: Path, file: ConfigFile) -> Tls | None:
    if file.tls is None:
        return None
    return Tls(*(document.existing_path(folder, getattr(file.tls, name), ("tls", name)) for name in ("cert", "key")))


def _webhooks(document: Document, folder: Path, file: ConfigFile) -> tuple[Webhook, ...]:
    webhooks: dict[str, Webhook] = {}
    for index, section in enumerate(file.webhooks):
        if section.url in webhooks:
            document.complain(("webhooks", index, "url"), "this URL is listed twice (give one entry all its events)")
        ca = document.existing_path(folder, section.ca, ("webhooks", index, "ca")) if section.ca else None
        webhooks[section.url] = Webhook(
            section.url, section.secret or b"", frozenset(section.events), ca, section.format
        )
    return tuple(webhooks.values())

"""Which HTTP headers cross the gateway, and what each means for routing and for a call's identity."""

import fnmatch
import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from msgspec import Struct

from gateway import libraries
from gateway.protocol.constants import HEADER_MISMATCH, INVALID_REQUEST, PROTOCOL_VERSION_META_KEY
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.protocol.messages import Message, Rejected


def is_outage(status: int) -> bool:
    """Statuses that are about the gateway's own standing with the upstream. Clients would misread them, or die."""
    return status in (401, 403, 407, 429) or status >= 500 or 300 <= status < 400


RawHeaders = list[tuple[bytes, bytes]]

SESSION = "mcp-session-id"
VERSION = "mcp-protocol-version"
LAST_EVENT = "last-event-id"

# The gateway gives these to the requests of `onceward connect`. They pick a transport, and reach no server.
WINDOW = "x-onceward-window"
PLACE = "x-onceward-place"
"""A digest of the server's folder, command and credentials. It picks the account."""
ENVIRONMENT = "x-onceward-environment"
"""A digest of the server's variables that may or may not pick the account."""

SDK_ROUTING = "mcp.shared.inbound"
"""The SDK's rules for routing headers. They take half a second and 20 MB to import, so plain requests do without."""
_PLAIN_NAME = re.compile(r"(?!=)[!-~]+")

_HOP_BY_HOP = frozenset(
    "connection keep-alive te trailer transfer-encoding upgrade content-length content-encoding".split()
)
_OVERRIDES = frozenset("x-http-method x-http-method-override x-method-override x-original-url x-rewrite-url".split())
_NOT_TO_UPSTREAM = _HOP_BY_HOP | _OVERRIDES | {"host", "origin", "expect", "accept-encoding", "idempotency-key"}
_ALWAYS_TO_UPSTREAM = frozenset(("accept", "content-type", "mcp-method", "mcp-name", SESSION, VERSION))
"""Every call has most of these. No rule can withhold one, or make it part of an identity."""
_NOT_TO_CALLER = {
    name.encode() for name in (*_HOP_BY_HOP, *"date server set-cookie www-authenticate location alt-svc".split())
}
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
"""HTTP allows none in a header, and uvicorn would drop the whole answer for one."""
_NEVER_REPEATED = frozenset(
    b"mcp-protocol-version mcp-method mcp-name mcp-session-id last-event-id host origin authorization "
    b"content-type idempotency-key onceward-run onceward-step onceward-group onceward-turn".split()
)


def by_name(raw: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """The headers by name. Raises Rejected if one that must be single is repeated: readers differ on which counts."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in raw:
        name = raw_name.decode("latin-1")
        try:
            value = raw_value.decode().strip(" \t")
        except UnicodeDecodeError:
            value = raw_value.decode("latin-1").strip(" \t")
        if name not in headers:
            headers[name] = value
        elif raw_name in _NEVER_REPEATED:
            raise Rejected(400, HEADER_MISMATCH, f"the {name} header appears more than once")
        else:
            headers[name] += ", " + value
    return headers


def to_caller(raw: Iterable[tuple[bytes, bytes]]) -> RawHeaders:
    return [
        (name, value)
        for name, value in raw
        if name not in _NOT_TO_CALLER
        and not name.startswith((b"onceward-", b"proxy-", b"access-control-"))
        and not _CONTROL.search(value)
    ]


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def check_content(headers: Mapping[str, str]) -> None:
    """Raises Rejected unless the body is announced as plain JSON."""
    content_type = headers.get("content-type", "")
    if content_type != "application/json" and media_type(content_type) != "application/json":
        raise Rejected(415, INVALID_REQUEST, "the Content-Type must be application/json")
    if "content-encoding" in headers and headers["content-encoding"].lower() != "identity":
        raise Rejected(415, INVALID_REQUEST, "compressed request bodies are not supported")


def is_plainly_routed(message: Message, headers: Mapping[str, str]) -> bool:
    """Whether the routing headers repeat the body word for word, so that `check_routing` has nothing to refuse."""
    name = _name_in(message.method, message.params)
    if not (message.modern and message.is_request):
        return headers.get("mcp-method", message.method) == message.method and (
            "mcp-name" not in headers or (headers["mcp-name"] == name and _is_plain(name))
        )
    return (
        headers.get("mcp-method") == message.method
        and VERSION in headers
        and headers[VERSION] == message.meta[PROTOCOL_VERSION_META_KEY]
        and headers.get("mcp-name") == name
        and (name is None or _is_plain(name))
    )


def check_routing(message: Message, headers: Mapping[str, str]) -> None:
    """Raises Rejected if the headers name another method, tool or version than the body does."""
    from mcp.shared import inbound

    problem = None
    name_key = inbound.NAME_BEARING_METHODS.get(message.method or "")
    if headers.get("mcp-method", message.method) != message.method:
        problem = "the mcp-method header does not match the body's method"
    elif (
        name_key
        and "mcp-name" in headers
        and inbound.decode_header_value(headers["mcp-name"]) != message.params.get(name_key)
    ):
        problem = f"the mcp-name header does not match the body's params.{name_key}"
    elif message.modern and message.is_request:
        # Only a mismatch is refused here. Other faults, such as an unknown version, are left to the upstream.
        verdict = inbound.classify_inbound_request(message.body, headers=headers)
        if isinstance(verdict, inbound.InboundLadderRejection) and verdict.code == HEADER_MISMATCH:
            problem = verdict.message
    if problem:
        raise Rejected(400, HEADER_MISMATCH, problem, message.id)


async def routing_headers(method: str, params: JsonObject) -> dict[str, str]:
    """What a modern request must repeat of its body, apart from its version and its arguments."""
    name = _name_in(method, params)
    if not isinstance(name, str):
        return {"mcp-method": method}
    if _is_plain(name):
        return {"mcp-method": method, "mcp-name": name}
    await libraries.load(SDK_ROUTING)
    from mcp.shared.inbound import encode_header_value

    return {"mcp-method": method, "mcp-name": encode_header_value(name)}


def _name_in(method: str | None, params: JsonObject) -> Json:
    if method and method.startswith("tasks/"):
        return params.get("taskId")
    return params.get("uri" if method == "resources/read" else "name")


def _is_plain(name: Json) -> bool:
    """Whether a header carries this name as it is, and not in base64."""
    return isinstance(name, str) and _PLAIN_NAME.fullmatch(name) is not None


Pairs = tuple[tuple[str, str], ...]


class Use(Enum):
    WITHHELD = auto()
    """A credential, or a header that the configuration sets itself."""
    AMBIGUOUS = auto()
    """May be a credential, so it cannot be sent, or pick an account or a route, so a write cannot go without it."""
    TRANSPORT = auto()
    """Known to describe the request, its route or its client, and not the write."""
    IGNORED = auto()
    """The same, because the policy says so."""
    ACCOUNT = auto()
    """Picks the account. Calls that differ in it are different operations."""
    UNKNOWN = auto()
    """Could be either. A call that differs from an earlier one only in it is neither sent nor replayed."""


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|[-_.])({'|'.join(words.split())})($|[-_.])")


_PROTOCOL = re.compile(
    r"mcp-(session-id|protocol-version|method|name|param-.*)|last-event-id|content-type|accept|x-idempotency-key"
)
_CREDENTIAL = _any_word(
    r"\w*tokens? \w*secrets? \w*keys? \w*password passwd pass pwd passphrase pat authn? authori[sz]ation "
    r"bearer jwt jws assertion cookies? credentials? signature sig hmac session sessionid sid \w*cert certificate "
    "authentication oidc oauth2? saml dpop otp csrf xsrf ticket macaroon principal userinfo"
)
# An authenticating proxy names the person in headers such as X-Auth-Request-Email. A name proves nothing.
_PERSON = re.compile(r".*-(user|username|email|groups|principal-name|principal-id)")
_CREDENTIAL_VALUE = re.compile(r"(?i:bearer|basic|digest|negotiate) \S+|eyJ[\w-]+\.[\w-]+\.[\w.-]*")
_TRANSPORT = re.compile(
    r"accept-.*|user-agent|referer|date|via|forwarded|pragma|cache-control|priority|dnt|cdn-loop|max-forwards|baggage"
    r"|sec-.*|b3|x-b3-.*|x-datadog-.*|x-envoy-.*|x-stainless-.*|x-vercel-.*|fly-.*|cloudfront-.*|x-azure-.*|x-ot-.*"
    r"|cf-(ray|ip.*|visitor|worker)|x-amz-cf-id|newrelic|sw8|x-scheme|x-requested-with|amz-sdk-.*|x-varnish|x-timer"
    r"|x-(original-)?forwarded-(for|port|proto|protocol|scheme|server|ssl|prefix)|.*[-_]ip"
)
_EACH_TRY = _any_word(
    r"trace\w* tracing span\w* correlation\w* (request|req|call|invocation|activity|message)[-_]?(id|uuid|start|time) "
    "request-context retry retries attempts? nonce timestamp timeout deadline"
)
_ACCOUNT_WORDS = "account tenant org organi[sz]ation workspace project merchant"
_ROUTING_WORDS = "shard partition routing region shop store site customer team env environment namespace"
_MAY_ROUTE = _any_word(" ".join(f"{word}(keys?|tokens?)?" for word in f"{_ACCOUNT_WORDS} {_ROUTING_WORDS}".split()))
_ACCOUNT = re.compile(rf"stripe-context|(.*[-_])?({'|'.join(_ACCOUNT_WORDS.split())})([-_]?(id|slug|name))?")


@dataclass(frozen=True)
class HeaderRules:
    """One upstream's. The first three hold the policy's patterns, in lower case."""

    account: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    credentials: tuple[str, ...] = ()
    configured: frozenset[str] = frozenset()
    """The headers that the gateway sets, whatever the caller sent."""
    delivered: bool = True
    """False for a stdio server, which sees no header."""

    @functools.cached_property
    def use_of(self) -> Callable[[str], Use]:
        """The use of a header, by its name."""
        return functools.lru_cache(1024)(functools.partial(_use, self))

    def to_upstream(self, headers: Mapping[str, str]) -> tuple[dict[str, str], "CallerHeaders"]:
        """Of a caller's headers, those that go upstream, and those that may bear on what a write does."""
        plain, others = {}, {}
        for name, value in headers.items():
            if name in _ALWAYS_TO_UPSTREAM:
                plain[name] = value
            elif name not in _NOT_TO_UPSTREAM and not name.startswith(("onceward-", "proxy-")):
                others[name] = value
        if "content-type" in plain:
            # A charset would let the upstream decode other text than the gateway checked.
            plain["content-type"] = "application/json"
        forwarded, significant = self._sort(others)
        return plain | forwarded, significant

    def _sort(self, headers: Mapping[str, str]) -> tuple[dict[str, str], "CallerHeaders"]:
        forwarded, significant = {}, []
        for name, value in headers.items():
            use = self.use_of(name)
            if use is Use.WITHHELD or (_CREDENTIAL_VALUE.fullmatch(value) and not self._names(name)):
                continue
            if use is not Use.AMBIGUOUS:
                forwarded[name] = value
            if use is not Use.TRANSPORT and value:
                significant.append((name, value))
        return forwarded, CallerHeaders(self, tuple(sorted(significant)))

    def of(self, headers: Mapping[str, str]) -> "CallerHeaders":
        return self._sort(headers)[1]

    def _names(self, name: str) -> bool:
        return bool(_PROTOCOL.fullmatch(name)) or _named(name, self.credentials + self.account)


def _named(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _use(rules: HeaderRules, name: str) -> Use:
    if _PROTOCOL.fullmatch(name) or name == WINDOW:
        return Use.TRANSPORT
    if name == PLACE:
        return Use.ACCOUNT
    if name in rules.configured or not (rules.delivered or name == ENVIRONMENT):
        return Use.WITHHELD
    ignored = _named(name, rules.ignored)
    if _named(name, rules.account) or (_ACCOUNT.fullmatch(name) and not ignored):
        return Use.ACCOUNT
    if _CREDENTIAL.search(name) and not _PERSON.fullmatch(name) and not _named(name, rules.credentials):
        return Use.AMBIGUOUS if _MAY_ROUTE.search(name) and not ignored else Use.WITHHELD
    if ignored:
        return Use.IGNORED
    return Use.TRANSPORT if _TRANSPORT.fullmatch(name) or _EACH_TRY.search(name) else Use.UNKNOWN


class CallerHeaders(Struct, frozen=True, gc=False):
    """The headers of one call that may bear on what it does, sorted by name."""

    rules: HeaderRules = HeaderRules()
    values: Pairs = ()

    def used_as(self, *uses: Use) -> Pairs:
        return tuple(pair for pair in self.values if self.rules.use_of(pair[0]) in uses)

    @property
    def for_probes(self) -> dict[str, str]:
        """What the gateway's own calls about this write carry. One that is ignored may be good for a single request."""
        passed = ((name, value) for name, value in self.values if _named(name, self.rules.credentials))
        return dict((*self.used_as(Use.ACCOUNT, Use.UNKNOWN), *passed))

    @property
    def digests(self) -> str:
        """What an operation keeps of them for good, after its payloads are pruned."""
        return json.dumps(self._digests()) if self.values else "{}"

    def differing(self, digests: str | None, *uses: Use) -> list[str]:
        """The headers of these uses in which an operation differs. One of ledger format 0001 has no digests."""
        if digests is None or digests == self.digests:
            return []
        ours, theirs = self._digests(), json.loads(digests)
        names = (name for name in sorted(ours | theirs) if ours.get(name) != theirs.get(name))
        return [name for name in names if self.rules.use_of(name) in uses]

    def _digests(self) -> dict[str, str]:
        return {name: hashlib.sha256(value.encode(errors="replace")).hexdigest()[:24] for name, value in self.values}

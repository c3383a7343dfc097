"""What the pipeline is given: an authenticated request, and the client that waits for its answer."""

import asyncio
from functools import lru_cache
from typing import Any, Self
from urllib.parse import parse_qs, unquote

from msgspec import Struct
from msgspec.structs import replace

from gateway.auth.authentication import Seal
from gateway.config.config import Config, Principal
from gateway.core.identity import Intent, RunContext, as_named, digest
from gateway.features.costs.settings import parse_usage
from gateway.features.windows.rules import COMMON_LANE
from gateway.protocol import headers as http
from gateway.protocol import jsonvalue, messages
from gateway.protocol.constants import CLIENT_INFO_META_KEY
from gateway.protocol.headers import CallerHeaders, RawHeaders
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.protocol.messages import LONGEST_NAME, Message, checked_name
from gateway.telemetry import otel
from gateway.telemetry.otel import Span, Trace
from gateway.upstreams.sessions import UpstreamSession
from gateway.upstreams.upstream import Upstream

JSON = b"application/json"
Body = bytes | list[bytes]
"""A list is sent as if it were joined."""

_PER_REQUEST = ("mcp-method", "mcp-name", "mcp-param-", "traceparent", "tracestate")
_CHAT_KEYS = ("threadId", "vscode.conversationId", "openai/session")
_MOST_BAGGAGE_MEMBERS = 10_000
_LONGEST_REASON = 4000


class HungUp(Exception):
    """The client has gone, so there is nobody to answer."""


class Client:
    """Whoever waits for a request's answer. Fronts subclass this, and the base class is for calls with no client."""

    def __init__(self) -> None:
        self.gone = False
        self.streaming = False
        self.answered = False
        self.status: int | None = None
        """The HTTP status of an answer that was given whole."""
        self._dismissed = False
        self._deadline: float | None = None
        self._timeout: asyncio.Timeout | None = None

    async def respond(self, status: int, headers: RawHeaders, body: Body, media_type: bytes = JSON) -> None:
        """Gives the whole answer at once."""

    async def open_stream(self, headers: RawHeaders | None = None) -> None:
        """Begins an event stream, unless one is open."""

    async def emit(self, events: Body) -> None:
        """Adds to the open stream."""

    async def end_stream(self, last: Body = b"") -> None:
        """Ends the stream, if one is open."""

    async def send_message(self, message: Body, status: int = 200, headers: RawHeaders | None = None) -> None:
        """Gives the last message: as the end of the stream if one is open, else as JSON."""
        if not self.streaming:
            return await self.respond(status, headers or [], message)
        # JSON that the gateway wrote has no line breaks.
        texts = [message] if isinstance(message, bytes) else message
        return await self.end_stream([b"event: message\ndata: ", *texts, b"\n\n"])

    def waiting(self, deadline: float | None) -> Self:
        """Interrupts an `async with` with HungUp, or with TimeoutError at `deadline` on the event loop's clock."""
        self._deadline = deadline
        return self

    async def __aenter__(self) -> None:
        self._timeout = await asyncio.timeout_at(0 if self.gone or self._dismissed else self._deadline).__aenter__()

    async def __aexit__(self, *raised: Any) -> None:
        timeout, self._timeout = self._timeout, None
        try:
            await timeout.__aexit__(*raised) if timeout else None
        except TimeoutError:
            if self.gone:
                raise HungUp from None
            raise
        if self.gone and isinstance(raised[1], TimeoutError):
            raise HungUp from None

    def wait_forever(self) -> None:
        """Drops the deadline of the enclosing `waiting`."""
        if self._timeout and not (self._timeout.expired() or self.gone or self._dismissed):
            self._timeout.reschedule(None)

    def dismiss(self) -> None:
        """Makes every wait time out now, because the gateway is stopping or the caller may have lost its access."""
        self._dismissed = True
        self._interrupt()

    def _interrupt(self) -> None:
        if self._timeout and not self._timeout.expired() and not self.answered:
            self._timeout.reschedule(0)


def deadline_in(duration: int | None) -> float | None:
    return None if duration is None else asyncio.get_running_loop().time() + duration / 1000


@lru_cache(256)
def _session_digest(principal: str, server: str, session: str | None) -> bytes:
    return digest("session", principal, server, session)


class Request(Struct, frozen=True):
    """One MCP message from a known agent, in the terms of Streamable HTTP, which every transport is mapped to."""

    agent: Principal
    principal: str
    """The agent's name."""
    upstream: Upstream
    seal: Seal
    message: Message
    """Empty for a GET or a DELETE."""
    headers: dict[str, str]
    """The caller's, with the upstream's own id for the MCP session."""
    upstream_headers: dict[str, str]
    identifying_headers: CallerHeaders
    method: str = "POST"
    query: bytes = b""
    trace: Trace | None = None
    session_lane: str | None = None
    """The lane that the ledger has given the caller's MCP session."""

    @classmethod
    def of(
        cls, agent: Principal, upstream: Upstream, seal: Seal, message: Message, headers: dict[str, str], **rest: Any
    ) -> Self:
        forwarded, identifying = upstream.config.caller_headers.to_upstream(headers)
        return cls(agent, agent.name, upstream, seal, message, headers, forwarded, identifying, **rest)

    @property
    def session(self) -> bytes:
        """Names the caller's MCP session in the ledger. With no session, it names the window, or the principal."""
        session = self.headers.get(http.SESSION) or self.headers.get(http.WINDOW)
        return _session_digest(self.agent.name, self.upstream.config.id, session)

    @property
    def upstream_session(self) -> UpstreamSession:
        """For requests that the gateway makes in the caller's MCP session."""
        headers = {name: value for name, value in self.upstream_headers.items() if not name.startswith(_PER_REQUEST)}
        headers["accept"] = "application/json, text/event-stream"
        envelope = jsonvalue.starting_with(self.message.meta, "io.modelcontextprotocol/")
        return UpstreamSession(self.upstream, self.principal, headers, envelope if self.message.modern else None)

    @property
    def reason(self) -> str | None:
        """The agent's own words, for an approver. They are never a cause for refusing the call."""
        reason = self.message.meta.get("onceward/reason")
        return reason[:_LONGEST_REASON] if isinstance(reason, str) else None

    def with_params(self, changes: JsonObject) -> Self:
        return replace(self, message=self.message.with_params(self.message.params | changes))

    def as_first_made(self) -> Self:
        """Without the reply to a question of the gateway's own, which the upstream must not see."""
        params = jsonvalue.without(self.message.params, ("requestState", "inputResponses"))
        return replace(self, message=self.message.with_params(params))

    def outbound(self) -> tuple[Span, dict[str, str], bytes]:
        """Starts the CLIENT span, and gives the headers and the body to send upstream."""
        span, context = self.trace.client() if self.trace else (otel.untraced(), {})
        if not self.upstream.config.inject_trace or self.message.method == "initialize":
            context = {}
        headers = self.upstream_headers
        if context and "traceparent" in headers:
            headers = headers | {"traceparent": context["traceparent"]}
        return span, headers, messages.for_upstream(self.message, context)

    def for_client(self, headers: RawHeaders) -> RawHeaders:
        """A reply's headers, with the id of its MCP session sealed to this principal."""
        if self.seal.secret is None:
            return headers
        session = http.SESSION.encode()
        return [(name, self._sealed(value) if name == session else value) for name, value in headers]

    def _sealed(self, session: bytes) -> bytes:
        return self.seal.close(http.SESSION, session.decode("latin-1")).encode("latin-1")

    def trace_response(self, response: JsonObject) -> None:
        if self.trace:
            otel.note_response(self.trace.span, response)


def parse_call(config: Config, request: Request) -> tuple[RunContext, Intent]:
    """What a tools/call asks for, and what it says of its run. Raises Rejected."""
    message, upstream, trace = request.message, request.upstream.config, request.trace
    usage = message.meta.get("onceward/usage")
    try:
        named = _named_run(request)
        run = request.agent.run or as_named(named or _chat(request))
        context = RunContext(
            principal=request.principal,
            run=run,
            group=_meta_or_header(request, "onceward/group", "onceward-group"),
            turn=_meta_or_header(request, "onceward/turn", "onceward-turn") or _codex_turn(message.meta),
            usage=None if usage is None else parse_usage(usage),
            traffic=len(message.raw),
            lane="" if run else _lane(request),
            trace=trace.id if trace and trace.continued else None,
            allowance=config.allowance_of(request.principal),
        )
        tool = checked_name(message.params["name"], "the tool's name")
    except ValueError as error:
        raise message.invalid(str(error)) from None
    in_chat = run is not None and named is None
    thread = message.meta.get("threadId") if in_chat else None
    return context, Intent(
        request.principal,
        upstream.name,
        tool,
        message.params.get("arguments") or {},
        run,
        server=upstream.id,
        headers=request.identifying_headers,
        former_names=config.former_names_of(request.principal),
        former_servers=upstream.former_ids,
        in_chat=in_chat,
        thread=thread if isinstance(thread, str) and thread != run else None,
    )


def with_key_and_step(request: Request, intent: Intent) -> Intent:
    """Adds the caller's key and step to a write's intent. Raises Rejected. A read ignores both, even if malformed."""
    header = request.headers.get("idempotency-key") or None
    if header and len(header) > 2 and header[0] == header[-1] == '"':
        header = header[1:-1]
    try:
        key = _first_given_name(
            ("onceward/key", request.message.meta.get("onceward/key")),
            ("the Idempotency-Key header", header),
            ("params.idempotencyKey", request.message.params.get("idempotencyKey")),
        )
        return replace(intent, key=key, step=_meta_or_header(request, "onceward/step", "onceward-step"))
    except ValueError as error:
        raise request.message.invalid(str(error)) from None


def _first_given_name(*sources: tuple[str, Json]) -> str | None:
    for where, value in sources:
        if value is not None:
            return checked_name(value, where)
    return None


def _meta_or_header(request: Request, key: str, header: str) -> str | None:
    if (value := request.message.meta.get(key)) is not None:
        return checked_name(value, key)
    # Templated configs leave a header empty where its variable is not set.
    value = request.headers.get(header)
    return checked_name(value, f"the {header.title()} header") if value else None


def _named_run(request: Request) -> str | None:
    if run := request.agent.run or _meta_or_header(request, "onceward/run", "onceward-run"):
        return run
    if request.query and "run" in (query := parse_qs(request.query.decode("latin-1"))):
        return checked_name(query["run"][0], "?run=")
    for carrier in (request.message.meta, request.headers):
        if "baggage" in carrier and (run := _run_in_baggage(carrier["baggage"])):
            return checked_name(run, "onceward.run in baggage")
    return None


def _run_in_baggage(baggage: Json) -> str | None:
    if not isinstance(baggage, str) or "onceward.run" not in baggage:
        return None
    for member in baggage.split(",", _MOST_BAGGAGE_MEMBERS):
        name, _, value = member.partition(";")[0].partition("=")
        if name.strip() == "onceward.run":
            return unquote(value.strip()) or None
    return None


def _lane(request: Request) -> str:
    """Names the client's window, as far as it can be told. Failing that, one kind of client is told from another."""
    if window := request.headers.get(http.WINDOW):
        # A window starts one `onceward connect` for each server. The first part is the same in all of them.
        return _lane_digest("window", window.partition("/")[0])
    if http.SESSION in request.headers:
        return request.session.hex() if request.session_lane is None else request.session_lane
    name = as_object(request.message.meta.get(CLIENT_INFO_META_KEY)).get("name")
    return _lane_digest("client", name[:LONGEST_NAME]) if isinstance(name, str) else COMMON_LANE


@lru_cache(256)
def _lane_digest(kind: str, name: str) -> str:
    return digest(kind, ascii(name)).hex()


def _codex_turn(meta: JsonObject) -> str | None:
    """The user did not ask for this to be sent, so a malformed one is no cause to refuse the call."""
    if (metadata := meta.get("x-codex-turn-metadata")) is None:
        return None
    try:
        return checked_name(as_object(metadata).get("turn_id"), "turn_id")
    except ValueError:
        return None


def _chat(request: Request) -> str | None:
    """The client's conversation. A Codex subagent has a `threadId` of its own, and its parent's `sessionId`."""
    meta = request.message.meta
    for key in ("sessionId", *_CHAT_KEYS) if "threadId" in meta else _CHAT_KEYS:
        if isinstance(chat := meta.get(key), str) and chat:
            return checked_name(chat, key)
    return None

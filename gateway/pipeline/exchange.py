"""One authenticated request on its way to an upstream, and the answer on its way back."""

import asyncio
from functools import cached_property, lru_cache

from msgspec import Struct, field
from msgspec.structs import replace

from gateway.auth.authentication import Seal
from gateway.config.config import Principal
from gateway.core.identity import digest
from gateway.core.operation import Operation
from gateway.core.refusals import Cause, Refusal
from gateway.fronts.http_client import Caller
from gateway.ledger.delivery import Waiter
from gateway.links import Links
from gateway.pipeline import answers
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.watch import Watch
from gateway.protocol import headers as http
from gateway.protocol import jsonvalue, messages
from gateway.protocol.headers import RawHeaders
from gateway.protocol.jsonvalue import JsonObject
from gateway.protocol.messages import Message
from gateway.telemetry import tracing
from gateway.telemetry.spans import Span
from gateway.telemetry.tracing import Trace
from gateway.upstreams.sessions import UpstreamSession
from gateway.upstreams.upstream import Upstream

_SESSION = http.SESSION.encode()
_PER_REQUEST = ("mcp-method", "mcp-name", "mcp-param-", "traceparent", "tracestate")


@lru_cache(256)
def _session_digest(principal: str, upstream: str, session: str | None) -> bytes:
    return digest("session", principal, upstream, session)


class Exchange(Struct, dict=True, eq=False):
    gateway: Gateway
    caller: Caller
    agent: Principal
    upstream: Upstream
    http_method: str
    headers: dict[str, str]
    """The caller's, with the upstream's own id for the MCP session."""
    query: bytes
    message: Message
    """Empty for a GET or a DELETE."""
    trace: Trace | None = None
    run: str | None = None
    receipt: JsonObject = field(default_factory=dict)
    """What was decided, for the log."""
    observing: bool = False
    would: str | None = None
    """What enforcing would have done with it."""
    earlier: Operation | None = None
    """The operation because of which it was not sent."""
    watch: Watch | None = None
    """Set for a tools/call."""
    principal: str = ""
    upstream_headers: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.principal = self.agent.name
        self.upstream_headers = self._forwarded_headers()

    def _forwarded_headers(self) -> dict[str, str]:
        return self.upstream.config.caller_headers.forwarded(http.to_upstream(self.headers))

    @property
    def seal(self) -> Seal:
        return self.gateway.access.seal(self.principal, self.upstream.name)

    @property
    def session(self) -> bytes:
        return _session_digest(self.agent.name, self.upstream.config.id, self.headers.get(http.SESSION))

    def new_waiter(self) -> Waiter:
        replica = self.gateway.replica
        return Waiter(replica.next_id(), replica.id, self.session, jsonvalue.canonical(self.message.id).decode())

    def deadline(self, duration: int | None) -> float | None:
        return None if duration is None else asyncio.get_running_loop().time() + duration / 1000

    def outbound(self) -> tuple[Span, dict[str, str], bytes]:
        """Starts the CLIENT span, and gives the headers and the body to send."""
        span, context = self.trace.client() if self.trace else (tracing.untraced(), {})
        if not self.upstream.config.inject_trace or self.message.method == "initialize":
            context = {}
        headers = self.upstream_headers
        if context and "traceparent" in headers:
            headers = headers | {"traceparent": context["traceparent"]}
        return span, headers, messages.for_upstream(self.message, context)

    @cached_property
    def line(self) -> UpstreamSession:
        """For requests that the gateway makes in the caller's MCP session."""
        headers = {
            name: value for name, value in self._forwarded_headers().items() if not name.startswith(_PER_REQUEST)
        }
        meta = self.message.meta
        envelope = jsonvalue.starting_with(meta, "io.modelcontextprotocol/")
        headers["accept"] = "application/json, text/event-stream"
        return UpstreamSession(self.upstream, self.principal, headers, envelope if self.message.modern else None)

    async def put_arguments(self, arguments: JsonObject) -> None:
        """Sends these in place of the caller's."""
        message = self.message
        params = message.params | {"arguments": arguments}
        body = message.body | {"params": params}
        self.message = replace(message, raw=jsonvalue.encode(body), body=body, params=params)
        if message.modern:
            self.upstream_headers.update(
                await self.gateway.param_headers.headers(self.line, message.params["name"], arguments)
            )

    def for_caller(self, headers: RawHeaders) -> RawHeaders:
        return [(name, self._sealed(value) if name == _SESSION else value) for name, value in headers]

    def _sealed(self, session: bytes) -> bytes:
        return self.seal.close(http.SESSION, session.decode("latin-1")).encode("latin-1")

    def note(self, response: JsonObject) -> None:
        if self.trace:
            tracing.note_response(self.trace.span, response)

    async def answer(
        self, response: JsonObject, status: int = 200, headers: RawHeaders | None = None, refusal: Refusal | None = None
    ) -> None:
        self.note(response)
        body = jsonvalue.texts(response)
        size = sum(map(len, body))
        last = await self.watch.conclude(response, self.receipt, refusal, size) if self.watch else response
        body = body if last is response else jsonvalue.texts(last)
        await self.caller.answer(body, status, self.for_caller(headers or []))

    async def refuse(self, refusal: Refusal) -> None:
        self.receipt = answers.refusal_receipt(refusal, self.run)
        if refusal.needs_a_person and (refusal.operation or self.run):
            facts = self.receipt | {"principal": self.principal}
            held = refusal.cause is Cause.APPROVAL_REQUIRED
            self.receipt["url"] = Links(self.gateway.url).about(facts, approval=held)
        await self.answer(answers.refused(self.message, self.upstream.name, refusal, self.receipt), refusal=refusal)

"""The MCP endpoint. Parses and authenticates each request, and hands it to the part that deals with its kind."""

from collections.abc import Awaitable
from functools import partial

from mcp_types import INVALID_REQUEST
from starlette.types import Receive, Scope, Send

from gateway.auth.authentication import Denied
from gateway.catalog.cache import relay_listing
from gateway.config.config import Principal
from gateway.core.refusals import Cause, Refusal
from gateway.db.database import LedgerUnavailable
from gateway.fronts.connections import Wire
from gateway.fronts.http_client import Caller, HungUp
from gateway.pipeline import sessions
from gateway.pipeline.exchange import Exchange
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.handle import call_tool
from gateway.pipeline.relay import relay
from gateway.pipeline.task_requests import about_task
from gateway.protocol import headers as http
from gateway.protocol import jsonvalue, messages
from gateway.protocol.messages import Message, Rejected
from gateway.telemetry import logs
from gateway.telemetry.tracing import Trace
from gateway.upstreams.upstream import Upstream

PATH = "/mcp"

_NO_MESSAGE = Message(b"", {}, None, None, {}, {})


async def serve(gateway: Gateway, scope: Scope, receive: Receive, send: Send, wire: Wire) -> None:
    caller = Caller(receive, send, wire)
    gateway.callers.add(caller)
    wire.on_hangup.add(caller.hang_up)
    try:
        await _handle(await _accept(gateway, scope, caller))
    except HungUp:
        return
    except Rejected as rejection:
        if rejection.status != 200:
            logs.info("rejected", status=rejection.status, cause=str(rejection))
        await caller.answer(jsonvalue.encode(rejection.response), rejection.status, rejection.headers)
    finally:
        gateway.callers.discard(caller)
        wire.on_hangup.discard(caller.hang_up)
        if caller.streaming:
            await caller.end_stream()


async def _accept(gateway: Gateway, scope: Scope, caller: Caller) -> Exchange:
    """Raises Rejected."""
    headers, method = http.fold(scope["headers"]), scope["method"]
    access, agent = gateway.access, await _authenticate(gateway, scope, headers)
    if method not in ("POST", "GET", "DELETE"):
        raise Rejected(
            405,
            INVALID_REQUEST,
            "an MCP endpoint takes POST, GET and DELETE",
            headers=[(b"allow", b"GET, POST, DELETE")],
        )
    body = await caller.body(gateway.config.limits.request_size)
    message = _NO_MESSAGE
    if method == "POST":
        http.check_content(headers)
        nesting = gateway.config.limits.nesting
        if jsonvalue.needs_scan(body):
            message = await messages.parse_large(body, nesting)
        else:
            message = messages.parse(body, nesting)
        http.check_routing(message, headers)
    if gateway.access is not access:
        # The policy was edited while the body was on its way, or being read.
        agent = await _authenticate(gateway, scope, headers)
    upstream = _upstream_at(gateway, agent, scope["path"])
    if http.SESSION in headers:
        session = gateway.access.seal(agent.name, upstream.name).open(http.SESSION, headers[http.SESSION])
        if session is None:
            raise Rejected(404, INVALID_REQUEST, "there is no such MCP session", message.id)
        headers[http.SESSION] = session
    return Exchange(gateway, caller, agent, upstream, method, headers, scope["query_string"], message)


async def _authenticate(gateway: Gateway, scope: Scope, headers: dict[str, str]) -> Principal:
    try:
        gateway.access.check_origin(headers)
        return await gateway.access.agent(headers)
    except Denied as denial:
        challenge = [(b"www-authenticate", gateway.access.challenge(headers, scope["path"]).encode())]
        raise Rejected(
            denial.status, messages.NOT_ALLOWED, str(denial), headers=challenge if denial.status == 401 else None
        ) from None


def _upstream_at(gateway: Gateway, agent: Principal, path: str) -> Upstream:
    name = path.removeprefix(PATH).removeprefix("/").removesuffix("/")
    if not name and len(gateway.upstreams) == 1:
        (name,) = gateway.upstreams
    if name not in gateway.upstreams:
        known = ", ".join(f"{PATH}/{name}" for name in gateway.upstreams if agent.grant.has_upstream(name))
        raise Rejected(
            404, messages.NO_SUCH_UPSTREAM, f"there is no upstream at this path (this gateway serves {known})"
        )
    if not agent.grant.has_upstream(name):
        raise Rejected(403, messages.NOT_ALLOWED, f"{agent.name} may not use the upstream {name}")
    return gateway.upstreams[name]


async def _handle(exchange: Exchange) -> None:
    if exchange.message.is_request:
        timer = partial(exchange.gateway.metrics.timed, exchange.upstream.name)
        exchange.trace = Trace(exchange.gateway.span_export, exchange.message, exchange.headers, timer)
    try:
        await _within_limits(exchange)
    except Rejected as rejection:
        exchange.note(rejection.response)
        raise
    except HungUp:
        raise
    except Exception as error:
        await _send_internal_error(exchange, error)
    finally:
        if exchange.trace:
            exchange.trace.span.end()


async def _within_limits(exchange: Exchange) -> None:
    """Responses, notifications and DELETE are never refused: they are how work in flight gets to its end."""
    message, pressure, limits = exchange.message, exchange.gateway.limiter, exchange.gateway.config.limits
    share: tuple[str, ...]
    if exchange.http_method == "GET" or message.method == "subscriptions/listen":
        share, most, what = ("streams", exchange.principal), limits.open_streams, "streams open (limits.open_streams)"
    elif message.is_request:
        share, most = ("calls", exchange.principal, exchange.upstream.name), limits.calls_in_flight
        what = f"calls in flight to {exchange.upstream.name} (limits.calls_in_flight)"
    else:
        return await _dispatch(exchange)
    try:
        if pressure.hold(share) > most:
            excess = f"has {most} of this caller's {what}"
        elif pressure.within_rate(exchange.principal, limits):
            return await _dispatch(exchange)
        else:
            excess = f"takes {limits.calls_per_second} calls a second from this caller (limits.calls_per_second)"
    finally:
        pressure.release(share)
    logs.info("overloaded", principal=exchange.principal, upstream=exchange.upstream.name, cause=excess)
    if not message.is_request:
        raise Rejected(429, messages.REFUSED, f"the gateway {excess}", headers=[(b"retry-after", b"1")])
    return await exchange.refuse(Refusal(Cause.OVERLOADED, detail=excess, retry_after=1))


def _dispatch(exchange: Exchange) -> Awaitable[None]:
    message = exchange.message
    if exchange.http_method == "GET":
        return sessions.listen(exchange)
    if exchange.http_method == "DELETE":
        return sessions.end(exchange)
    if message.method == messages.TOOLS_CALL:
        return call_tool(exchange)
    if message.method == "tools/list":
        return relay_listing(exchange)
    if message.method == "notifications/cancelled":
        return sessions.cancel(exchange)
    if str(message.method).startswith("tasks/") and "taskId" in message.params:
        return about_task(exchange)
    return relay(exchange)


async def _send_internal_error(exchange: Exchange, error: Exception) -> None:
    message, outage = exchange.message, isinstance(error, LedgerUnavailable)
    if not outage:
        logs.fault("request_failed", error, method=message.method)
    if exchange.caller.answered:
        return
    if outage and exchange.http_method == "POST" and message.is_request:
        await exchange.refuse(Refusal(Cause.LEDGER_UNAVAILABLE))
        return
    cause = "cannot reach its ledger" if outage else "failed while it handled this request, and has logged why"
    response = messages.error_response(
        message.id, messages.GATEWAY_FAULT, f"Onceward {cause}. The same request is safe to repeat."
    )
    await exchange.answer(response, 200 if exchange.http_method == "POST" and message.is_request else 503)

"""The MCP endpoint. Parses and authenticates each request, and hands it to the pipeline."""

from mcp_types import INVALID_REQUEST
from starlette.types import Receive, Scope, Send

from gateway.auth.authentication import Denied
from gateway.config.config import Principal
from gateway.fronts.connections import Wire
from gateway.fronts.http_client import HttpClient
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.handle import handle
from gateway.pipeline.request import HungUp, Request
from gateway.protocol import headers as http
from gateway.protocol import jsonvalue, messages
from gateway.protocol.messages import Message, Rejected
from gateway.telemetry import logs
from gateway.upstreams.upstream import Upstream

PATH = "/mcp"

_NO_MESSAGE = Message(b"", {}, None, None, {}, {})


async def serve(gateway: Gateway, scope: Scope, receive: Receive, send: Send, wire: Wire) -> None:
    client = HttpClient(receive, send, wire)
    gateway.callers.add(client)
    wire.on_hangup.add(client.hang_up)
    try:
        await handle(gateway, await _accept(gateway, scope, client), client)
    except HungUp:
        return
    except Rejected as rejection:
        if rejection.status != 200:
            logs.info("rejected", status=rejection.status, cause=str(rejection))
        await client.send_message(jsonvalue.encode(rejection.response), rejection.status, rejection.headers)
    finally:
        gateway.callers.discard(client)
        wire.on_hangup.discard(client.hang_up)
        if client.streaming:
            await client.end_stream()


async def _accept(gateway: Gateway, scope: Scope, client: HttpClient) -> Request:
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
    body = await client.body(gateway.config.limits.request_size)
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
    seal = gateway.access.seal(agent.name, upstream.name)
    if http.SESSION in headers:
        session = seal.open(http.SESSION, headers[http.SESSION])
        if session is None:
            raise Rejected(404, INVALID_REQUEST, "there is no such MCP session", message.id)
        headers[http.SESSION] = session
    return Request.of(agent, upstream, seal, message, headers, method=method, query=scope["query_string"])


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

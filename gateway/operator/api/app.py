"""Serves the health checks, the routes under /v1, and the console."""

import asyncio
import json
from functools import cache, partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route as StarletteRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway import libraries, links
from gateway.auth.authentication import METADATA_PATH, Denied
from gateway.background import hourly_stats
from gateway.config.config import ANONYMOUS, Principal, Role
from gateway.db.database import LedgerUnavailable
from gateway.operator.api import console_routes, costs, erasures, openapi, operations, runs, switches, turns
from gateway.operator.api.monitor import Monitor
from gateway.operator.api.routing import ApiError, ApiRequest, Route, as_api_error, check_answer, require_name
from gateway.operator.slack import hooks as slack
from gateway.pipeline.gateway import Gateway
from gateway.protocol import jsonvalue
from gateway.runs.history import NEEDS_A_TOKEN

ROUTES = [
    *operations.ROUTES,
    *costs.ROUTES,
    *turns.ROUTES,
    *runs.ROUTES,
    *switches.ROUTES,
    *erasures.ROUTES,
    *console_routes.ROUTES,
]


@cache
def _description() -> str:
    return json.dumps(openapi.describe(ROUTES))


def build(gateway: Gateway, monitor: Monitor) -> ASGIApp:
    async def alive(_: Request) -> Response:
        return JSONResponse({"status": "alive"})

    async def ready(_: Request) -> Response:
        if gateway.stopping:
            return ApiError(503, "the gateway is stopping").response()
        try:
            await gateway.replica.renew()
        except LedgerUnavailable:
            return ApiError(503, "the ledger is unavailable").response()
        return JSONResponse({"status": "ready"})

    async def described(_: Request) -> Response:
        return Response(await asyncio.to_thread(_description), media_type="application/json")

    async def protected_resource(request: Request) -> Response:
        """RFC 9728. The gateway is the resource: an upstream's own metadata is never shown."""
        path, jwt = request.path_params["resource"], gateway.config.jwt
        if jwt is None or path.rstrip("/") not in ("", "/mcp", *(f"/mcp/{name}" for name in gateway.upstreams)):
            return ApiError(404, "this gateway has no OAuth metadata for that path").response()
        resource = gateway.authenticator.public_url(request.headers) + path
        return JSONResponse(
            {"resource": resource, "authorization_servers": [jwt.issuer], "bearer_methods_supported": ["header"]}
        )

    routes = [
        StarletteRoute(METADATA_PATH + "{resource:path}", protected_resource),
        StarletteRoute("/healthz", alive),
        StarletteRoute("/readyz", ready),
        StarletteRoute("/metrics", monitor.scrape),
        StarletteRoute("/v1/openapi.json", described),
        StarletteRoute("/slack/interactions", partial(slack.answer, gateway), methods=["POST"]),
    ]
    routes += [StarletteRoute(route.path, partial(_answer, gateway, route), methods=[route.method]) for route in ROUTES]
    gateway.spawn(hourly_stats.keep_counting(gateway.ledger))
    api, console = _application(routes), cache(partial(_console, gateway))

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(links.PATH):
            await libraries.load("gateway.operator.console.app")
            await console()(scope, receive, send)
        else:
            await api(scope, receive, send)

    return answer


def _console(gateway: Gateway) -> Starlette:
    """Made for the first page, so that a gateway whose console nobody opens does not pay for it."""
    from gateway.operator.console import app

    return _application(app.routes(gateway, ROUTES))


def _application(routes: list[StarletteRoute]) -> Starlette:
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_route})


async def _no_route(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 405:
        return ApiError(405, f"this route does not take {request.method}").response()
    return ApiError(
        404, "there is no such route (MCP is served under /mcp, and /v1/openapi.json lists the rest)"
    ).response()


async def _answer(gateway: Gateway, route: Route, request: Request) -> Response:
    try:
        api_request = await _admit(gateway, route, request)
        answer = await route.handler(api_request)
        if isinstance(answer, Response):
            return answer
        if route.gives:
            check_answer(route.gives, answer)
        return Response(b"".join(jsonvalue.texts(answer)), media_type="application/json")
    except ClientDisconnect:
        return Response(status_code=400)
    except Exception as error:
        return as_api_error(error, route.path).response()


async def _admit(gateway: Gateway, route: Route, request: Request) -> ApiRequest:
    gateway.authenticator.check_origin(request.headers)
    principal = (
        Principal(ANONYMOUS, Role.AGENT) if route.public else await gateway.authenticator.principal(request.headers)
    )
    if not (route.public or principal.role in route.roles):
        raise Denied(401 if principal.name == ANONYMOUS else 403, "it needs an operator's token")
    if route.needs_a_token and principal.name == ANONYMOUS:
        raise Denied(401, NEEDS_A_TOKEN)
    # A misspelt filter that was ignored would make a bulk change hit everything.
    if unknown := [name for name in request.query_params if name not in route.query]:
        raise ApiError(
            400, f"unknown parameter {unknown[0][:80]!r} (this route takes {', '.join(route.query) or 'none'})"
        )
    query = {name: require_name(value, name) for name, value in request.query_params.items() if value}
    if principal.run and principal.role is Role.AGENT:
        if {request.path_params.get("run"), query.get("run")} - {None, principal.run}:
            raise Denied(403, "its JWT is pinned to another run")
        query["run"] = principal.run
    return ApiRequest(gateway, principal, request, query)

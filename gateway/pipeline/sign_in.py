"""Tells a client whose upstream wants a sign-in how its user can make one: by URL elicitation where it can.

Before 2026-07-28 that is an error, after which the client sends the request again. Since then it is an `input_required`
result, and the request comes back with the user's reply.
"""

import asyncio
import contextlib
import re
import shlex
import time
from urllib.parse import urlsplit

from gateway.config.config import ANONYMOUS, COMMAND_LINE, HttpServer, is_loopback
from gateway.core.refusals import Cause, Refusal
from gateway.links import Links
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Client, Request, deadline_in
from gateway.protocol import messages
from gateway.protocol.constants import URL_ELICITATION_REQUIRED
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.times import SECOND, new_id
from gateway.upstreams.transport import SIGN_IN_NEEDED, SIGN_IN_RENEWED

LINK = "sign-in"
"""The kind of sealed value that names the principal in a link."""

_NAME = "onceward/sign-in"
_STATE = re.compile(rf"{_NAME}/([0-9]{{1,12}})")
_UNAUTHORIZED = "it answered HTTP 401"
_MAY_ASK_FOR_INPUT = (messages.TOOLS_CALL, "prompts/get", "resources/read")
# Less than the minute after which the TypeScript SDK gives a request up.
_WAITS = 50 * SECOND
_POLL_SECONDS = 0.25


def restated(gateway: Gateway, request: Request, refusal: Refusal) -> Refusal:
    """The refusal itself, unless a credential is why the call or its probe was not sent. Waiting would not mend it."""
    if refusal.cause is Cause.UPSTREAM_UNAVAILABLE and refusal.detail == SIGN_IN_RENEWED:
        return Refusal(Cause.SIGN_IN_RENEWED, refusal.operation)
    if refusal.cause is Cause.UPSTREAM_UNAVAILABLE and refusal.detail == _UNAUTHORIZED and not _renews_tokens(request):
        return Refusal(Cause.CREDENTIAL_REFUSED, refusal.operation)
    unsent = refusal.cause is Cause.UPSTREAM_UNAVAILABLE or (
        refusal.cause is Cause.PRECONDITION and _probes_here(request)
    )
    if unsent and SIGN_IN_NEEDED in refusal.detail:
        return Refusal(Cause.SIGN_IN_REQUIRED, refusal.operation, _how_to(gateway, request))
    return refusal


def _renews_tokens(request: Request) -> bool:
    server = request.upstream.config.server
    return isinstance(server, HttpServer) and server.oauth is not None


def _probes_here(request: Request) -> bool:
    """Whether the tool's probes all go to the request's own upstream."""
    rules = request.upstream.config.policy.rule_for(request.message.params["name"]).variants
    probes = (probe for rule in rules for probe in (rule.before, rule.verify) if probe)
    return all(probe.upstream in (None, request.upstream.name) for probe in probes)


def link_for(gateway: Gateway, request: Request) -> str | None:
    """The gateway's page that starts the sign-in. None if no issuer would send the browser back to it."""
    server, own = request.upstream.config.server, urlsplit(gateway.url)
    if not isinstance(server, HttpServer) or server.sign_in.redirect_uri:
        return None
    if own.scheme != "https" and not is_loopback(own.hostname or ""):
        return None
    seal = gateway.authenticator.own_seal(request.principal, request.upstream.name)
    return Links(gateway.url).sign_in(request.upstream.name, principal=seal.close(LINK, request.principal))


def _how_to(gateway: Gateway, request: Request) -> str:
    command = f"onceward login {request.upstream.name}"
    if request.principal != ANONYMOUS:
        command += f" --principal {shlex.quote(request.principal)}"
    if gateway.config.source == COMMAND_LINE or not isinstance(request.upstream.config.server, HttpServer):
        command += " --url SERVER_URL"
    link = link_for(gateway, request)
    return f"run `{command}`, or to open {link}" if link else f"run `{command}`."


def elicitation(gateway: Gateway, request: Request, refusal: Refusal, receipt: JsonObject) -> JsonObject | None:
    """The response that has the client offer the receipt's link. None if this client or this request cannot."""
    message = request.message
    declared = (
        message.params.get("capabilities") if message.method == "initialize" else gateway.capabilities.of(request)
    )
    if "url" not in as_object(as_object(declared).get("elicitation")) or "url" not in receipt:
        return None
    params = {"mode": "url", "url": receipt["url"], "message": f"Onceward: sign in to {request.upstream.name}."}
    carried = {f"{messages.PREFIX}receipt": receipt}
    if not message.modern:
        text = refusal.text(request.upstream.name, "The call")
        data = {"elicitations": [params | {"elicitationId": new_id("sign_in")}]} | carried
        return messages.error_response(message.id, URL_ELICITATION_REQUIRED, text, data)
    if message.method not in _MAY_ASK_FOR_INPUT or request.message.is_further_leg:
        return None
    asked = {"inputRequests": {_NAME: {"method": "elicitation/create", "params": params}}, "_meta": carried}
    state = {"resultType": "input_required", "requestState": f"{_NAME}/{int(time.time())}"}
    return messages.result_response(message.id, state | asked)


async def resumed(gateway: Gateway, request: Request, client: Client) -> Request | Refusal:
    """For a request with a requestState. If that is from `elicitation`: the request as it was, once the user is in."""
    params, server = request.message.params, request.upstream.config.server
    state = params["requestState"]
    asked = _STATE.fullmatch(state) if isinstance(state, str) else None
    if not (asked and isinstance(server, HttpServer) and request.upstream.sign_ins):
        return request
    from gateway.upstreams.oauth.sign_in import SignIn

    # A client accepts when its user agrees to open the link, which is before they have signed in.
    if as_object(as_object(params.get("inputResponses")).get(_NAME)).get("action") == "accept":
        sign_in = SignIn(request.upstream.name, server, request.upstream.sign_ins)
        with contextlib.suppress(TimeoutError):
            async with client.waiting(deadline_in(_WAITS)):
                while not await sign_in.has_token_since(request.principal, int(asked[1])):
                    await asyncio.sleep(_POLL_SECONDS)
            return request.as_first_made()
    return Refusal(Cause.SIGN_IN_REQUIRED, detail=_how_to(gateway, request))

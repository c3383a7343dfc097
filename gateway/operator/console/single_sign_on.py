"""Sends a browser to the team's identity provider, and signs in the person who comes back.

What the way back needs is in a cookie, so any replica can finish a sign-in, and only in the browser that began it.
"""

import secrets

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from gateway.auth.authentication import Denied
from gateway.config.team import Sso
from gateway.links import Links
from gateway.operator.api.routing import ApiError
from gateway.operator.console import sessions
from gateway.operator.console.page import Render, render_page
from gateway.operator.console.sessions import ConsoleSession
from gateway.pipeline.gateway import Gateway
from gateway.telemetry import logs
from gateway.times import MINUTE

_LIFETIME = 10 * MINUTE
_LONGEST_ADDRESS = 1000
_PURPOSE = "sso attempt"


class _Attempt(msgspec.Struct, frozen=True, array_like=True):
    state: str
    nonce: str
    verifier: str
    redirect_uri: str
    next: str


def _settings(gateway: Gateway) -> Sso:
    if gateway.config.sso is None:
        raise ApiError(404, "this gateway has no single sign-on")
    return gateway.config.sso


def _cookie_name(state: str) -> str:
    """One for each attempt, so that two tabs can sign in at once."""
    return f"onceward_sso_{state[:8]}"


async def _leave(gateway: Gateway, request: Request) -> Response:
    sso, state, nonce = _settings(gateway), secrets.token_hex(16), secrets.token_hex(16)
    # Its libraries are slow to import, and most gateways have no use for them.
    from gateway.auth import oidc

    redirect_uri = Links(gateway.authenticator.public_url(request.headers)).to("sso/callback")
    wanted = request.query_params.get("next", "")
    wanted = sessions.own_page(gateway, wanted if len(wanted) <= _LONGEST_ADDRESS else "")
    try:
        url, verifier = await oidc.authorization_url(sso, redirect_uri, state, nonce)
    except Denied as denial:
        return await _refuse(gateway, denial)
    attempt = sessions.seal(gateway, _PURPOSE, _Attempt(state, nonce, verifier, redirect_uri, wanted))
    response = RedirectResponse(url, 303)
    sessions.set_cookie(gateway, response, _cookie_name(state), attempt, _LIFETIME)
    return response


async def _return(gateway: Gateway, request: Request) -> Response:
    state = request.query_params.get("state", "")
    attempt = sessions.unseal(gateway, _PURPOSE, request.cookies.get(_cookie_name(state), ""), _Attempt, _LIFETIME)
    if attempt is None or attempt.state != state:
        stale = "this sign-in is too old, or began in another browser or at another address than public_url"
        return await _refuse(gateway, Denied(403, stale))
    try:
        response = await _finish(gateway, request, attempt)
    except Denied as denial:
        response = await _refuse(gateway, denial)
    sessions.set_cookie(gateway, response, _cookie_name(state), "", 0)
    return response


async def _finish(gateway: Gateway, request: Request, attempt: _Attempt) -> Response:
    sso, query = _settings(gateway), request.query_params
    from gateway.auth import oidc

    if query.get("iss", sso.issuer) != sso.issuer:
        raise Denied(403, "this answer is from another provider")
    if not (code := query.get("code")):
        raise Denied(403, f"the provider did not sign you in ({query.get('error', 'it gave no code')[:80]})")
    person = await oidc.person_for(sso, attempt.redirect_uri, code, attempt.verifier, attempt.nonce)
    if person.principal(gateway.config) is None:
        lacking = f"their claim {sso.roles_claim} has nothing that is listed under sso.approvers or sso.operators"
        raise Denied(403, f"the account {person.name} is no approver or operator: {lacking}")
    session, principal = await ConsoleSession.begin(gateway, sessions.token_for(gateway, person))
    logs.info("signed_in", principal=principal.name, role=principal.role)
    response = RedirectResponse(attempt.next, 303)
    session.keep(response)
    return response


async def _refuse(gateway: Gateway, denial: Denied) -> Response:
    logs.warning("sign_in_refused", status=denial.status)
    return await render_page(gateway, Render("problem"), ApiError(denial.status, str(denial)))


HANDLERS = {"/sso": _leave, "/sso/callback": _return}

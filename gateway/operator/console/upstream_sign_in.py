"""The pages at which an agent's user signs in to an upstream, from the link that the agent's client was given.

Whoever finishes here gives the link's principal their account. So the page wants that principal's own token, and only
the browser that began may finish: else a link or a URL passed on to someone else would take their account.
"""

from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from gateway.auth.authentication import Denied
from gateway.config.config import ANONYMOUS, HttpServer
from gateway.links import Links
from gateway.operator.api.routing import ApiError, form_of
from gateway.operator.console.page import Render, render_page
from gateway.operator.console.sessions import ConsoleSession, set_cookie
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.sign_in import LINK
from gateway.telemetry import logs
from gateway.times import HOUR
from gateway.upstreams.transport import NotSent

if TYPE_CHECKING:
    from gateway.upstreams.oauth.sign_in import SignIn

_BEGUN = "onceward_signing_in"
"""The cookie that keeps the link's `principal` until the browser comes back."""


async def begin(gateway: Gateway, request: Request) -> Response:
    from mcp.client.oauth import OAuthError

    name, sealed = request.path_params["upstream"], request.query_params.get("principal", "")
    sign_in, principal = _sign_in_for(gateway, name, sealed)
    session, url, problem = ConsoleSession.of(gateway, request), None, None
    try:
        if await _is_from(gateway, request, session, principal):
            back = f"{Links(gateway.url).sign_in(name)}/{{issuer_hash}}"
            challenge = await sign_in.last_challenge(principal)
            begun = await sign_in.of(principal).start_authorization(
                challenge, session_id=session.csrf, redirect_uri=back
            )
            url = begun.url
    except Denied as denial:
        problem = ApiError(denial.status, str(denial))
    except (OAuthError, NotSent) as error:
        problem = _problem(name, error)
    if url and request.method == "GET":
        response: Response = RedirectResponse(url, 303)
    else:
        # The console's forms may lead only to the console, so after one the issuer is a link.
        facts = {"upstream": name, "agent": principal, "url": url, "host": urlsplit(url or "").netloc, "done": False}
        response = await render_page(gateway, Render("upstream_sign_in", facts), problem, csrf=session.csrf)
    session.keep(response)
    set_cookie(gateway, response, _BEGUN, sealed.encode().hex(), HOUR)
    return response


async def finish(gateway: Gateway, request: Request) -> Response:
    from mcp.client.oauth import OAuthError

    name, problem = request.path_params["upstream"], None
    try:
        sealed = bytes.fromhex(request.cookies[_BEGUN]).decode()
    except (KeyError, ValueError):
        raise ApiError(403, "this sign-in began in another browser, or too long ago (open its link again)") from None
    sign_in, principal = _sign_in_for(gateway, name, sealed)
    address = f"{Links(gateway.url).sign_in(name)}/{request.path_params['issuer']}?{request.url.query}"
    try:
        await sign_in.of(principal).finish_authorization(address, session_id=ConsoleSession.of(gateway, request).csrf)
        logs.info("upstream_signed_in", upstream=name, principal=principal)
    except (OAuthError, NotSent) as error:
        problem = _problem(name, error)
    return await render_page(gateway, Render("upstream_sign_in", {"upstream": name, "done": True}), problem)


def _sign_in_for(gateway: Gateway, name: str, sealed: str) -> tuple["SignIn", str]:
    from gateway.upstreams.oauth.sign_in import SignIn

    upstream, principal = gateway.upstreams.get(name), sealed.rpartition(".")[0]
    given = gateway.authenticator.own_seal(principal, name).open(LINK, sealed)
    if not (given and upstream and isinstance(upstream.config.server, HttpServer) and upstream.sign_ins):
        raise ApiError(404, "this is not a sign-in link that the gateway gave")
    return SignIn(name, upstream.config.server, upstream.sign_ins), principal


async def _is_from(gateway: Gateway, request: Request, session: ConsoleSession, principal: str) -> bool:
    """Whether the visitor can call as that principal. False if they have yet to say. Raises Denied."""
    headers = {}
    if principal != ANONYMOUS:
        if request.method != "POST":
            return False
        form = await form_of(request)
        session.check_form(request, form.get("csrf", ""))
        headers["authorization"] = f"Bearer {form.get('token', '').strip()}"
    try:
        if (await gateway.authenticator.agent(headers)).name == principal:
            return True
    except Denied as denial:
        if denial.status >= 500:
            raise
    raise Denied(403, f"this link is for the agent {principal}, and that is not its token")


def _problem(name: str, error: Exception) -> ApiError:
    from gateway.upstreams.oauth.sign_in import explain

    return ApiError(400, f"the sign-in to {name} failed: {explain(error)}")


HANDLERS = {"/upstreams/{upstream}/sign-in": begin, "/upstreams/{upstream}/sign-in/{issuer}": finish}

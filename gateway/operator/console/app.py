"""Serves /console: signs people in, guards the forms, and gives every answer its headers."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route as StarletteRoute

from gateway.auth.authentication import Denied
from gateway.links import PATH
from gateway.operator.api.routing import ApiError, Route, as_api_error, form_of, require_name
from gateway.operator.console import sessions, single_sign_on, submissions, upstream_sign_in
from gateway.operator.console.page import ConsolePage, PageRequest, Redirect, Render, render_page, static_file
from gateway.operator.console.pages import approval, inbox, lists, operation, overview, run, search, tools
from gateway.operator.console.sessions import ConsoleSession, links_of
from gateway.pipeline.gateway import Gateway
from gateway.telemetry import logs
from gateway.times import MINUTE

HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}

_PAGES = [page for part in (inbox, approval, lists, search, operation, run, tools, overview) for page in part.PAGES]
_DONE = "onceward_done"

_Handler = Callable[[Gateway, Request], Awaitable[Response]]


def routes(gateway: Gateway, api: Sequence[Route]) -> list[StarletteRoute]:
    handlers: dict[str, _Handler] = {"/static/{name}": _static, "/sign-in": _sign_in, "/sign-out": _sign_out}
    handlers |= upstream_sign_in.HANDLERS | single_sign_on.HANDLERS
    handlers |= {page.path: partial(_visit, api, page) for page in (*_PAGES, ConsolePage("/{rest:path}", _no_page))}
    return [
        StarletteRoute(PATH + path, partial(_answer, gateway, path, handler), methods=["GET", "POST"])
        for path, handler in handlers.items()
    ]


async def _answer(gateway: Gateway, path: str, handler: _Handler, request: Request) -> Response:
    try:
        gateway.authenticator.check_origin({"host": request.headers.get("host", "")})
        response = await handler(gateway, request)
    except ClientDisconnect:
        response = Response(status_code=400)
    except Exception as error:
        problem = as_api_error(error, PATH + path)
        response = await render_page(gateway, Render("problem"), problem, **getattr(request.state, "frame", {}))
    for name, value in HEADERS.items():
        response.headers.setdefault(name, value)
    return response


async def _static(_: Gateway, request: Request) -> Response:
    return static_file(request.path_params["name"])


async def _no_page(_: PageRequest) -> Render:
    raise ApiError(404, "there is no such page")


async def _form(session: ConsoleSession, request: Request) -> dict[str, str]:
    form = await form_of(request)
    session.check_form(request, form.get("csrf", ""))
    return form


def _address(gateway: Gateway, request: Request) -> str:
    """The page's address as the browser sent it, since a run's name may have escaped slashes."""
    query = request.scope["query_string"]
    written = request.scope["raw_path"] + (b"?" + query if query else b"")
    return links_of(gateway).base + quote(written, safe="%/?&=+:@,;!$'()*")


async def _sign_in(gateway: Gateway, request: Request) -> Response:
    session, problem = ConsoleSession.of(gateway, request), None
    wanted = RedirectResponse(sessions.own_page(gateway, request.query_params.get("next", "")), 303)
    is_form, ticket = request.method == "POST", request.query_params.get("ticket")
    if is_form or ticket:
        form = await form_of(request) if is_form else {}
        if is_form and form.get("csrf") != session.csrf and await session.principal():
            # Another tab has signed in since this form was loaded.
            return wanted
        typed = form.get("token", "").strip()
        try:
            if is_form:
                session.check_form(request, form.get("csrf", ""))
            token = await sessions.spend_ticket(gateway, ticket) if ticket and not is_form else typed
            session, principal = await ConsoleSession.begin(gateway, token)
        except Denied as denial:
            logs.warning("sign_in_refused", status=denial.status)
            unknown = denial.status == 401 and "JWT" not in str(denial)
            problem = ApiError(denial.status, "this is not a token that the gateway knows" if unknown else str(denial))
        else:
            logs.info("signed_in", principal=principal.name, role=principal.role)
            session.keep(wanted)
            return wanted
    if not is_form and await session.principal():
        return wanted
    sso = gateway.config.sso and links_of(gateway).to("sso", next=request.query_params.get("next"))
    response = await render_page(gateway, Render("sign_in"), problem, csrf=session.csrf, sso=sso)
    session.keep(response)
    return response


async def _sign_out(gateway: Gateway, request: Request) -> Response:
    response = RedirectResponse(links_of(gateway).to("sign-in"), 303)
    if request.method == "POST":
        session = ConsoleSession.of(gateway, request)
        await _form(session, request)
        await session.end()
        ConsoleSession.fresh(gateway).keep(response)
    return response


async def _visit(api: Sequence[Route], page: ConsolePage, gateway: Gateway, request: Request) -> Response:
    session, links, address = ConsoleSession.of(gateway, request), links_of(gateway), _address(gateway, request)
    principal, form = await session.principal(), await form_of(request) if request.method == "POST" else {}
    frame = request.state.frame = {"principal": principal, "csrf": session.csrf}
    # Another site must not be able to put its words on a page.
    frame["form"] = form if session.is_from_the_console(request) else {}
    if principal is None and form.get("note"):
        frame["sign_in"] = links.to("sign-in", next=address)
        raise ApiError(403, "you have been signed out, so nothing was done")
    if principal is None:
        return RedirectResponse(links.to("sign-in", next=address), 303)
    if request.method == "POST":
        session.check_form(request, form.get("csrf", ""))
    query = {name: require_name(value, name[:80]) for name, value in request.query_params.items() if value}
    # The cookie names its page, since another tab may load one first.
    action, _, place = request.cookies.get(_DONE, "").partition(".")
    here = hashlib.sha256(address.encode()).hexdigest()[:16]
    done = action if place == here and action in page.actions and not form else None
    page_request = PageRequest(gateway, principal, request, links, api, query, form, done)
    answer, problem = await _act(page, page_request, address) if form else (await page.show(page_request), None)
    if isinstance(answer, Redirect):
        response: Response = RedirectResponse(address, 303)
        sessions.set_cookie(gateway, response, _DONE, f"{form['action']}.{here}", MINUTE)
        return response
    if isinstance(answer, Response):
        return answer
    response = await render_page(gateway, answer, problem, **frame, query=query, refused_edit=gateway.refused_edit)
    if done:
        sessions.set_cookie(gateway, response, _DONE, "", 0)
    return response


async def _act(
    page: ConsolePage, page_request: PageRequest, address: str
) -> tuple[Redirect | Render | Response, ApiError | None]:
    """Handles a posted form. If the form is refused, gives the page as it is now, with the reason."""
    if (action := page.actions.get(name := page_request.form.get("action", ""))) is None:
        raise ApiError(400, "this page has no such action")
    try:
        answer = await submissions.once(page_request, address, action)
        if isinstance(answer, Redirect) and answer.keeps_note and page_request.note_body["note"]:
            return await page.show(replace(page_request, done=name)), None
        return answer, None
    except Exception as error:
        if (problem := as_api_error(error, PATH + page.path)).status >= 500:
            raise problem from None
    if isinstance(shown := await page.show(page_request), Response):
        # A redirect cannot show the reason, and would look like success.
        raise problem
    return shown, problem

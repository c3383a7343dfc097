"""Serves /console: signs people in, guards the forms, and gives every answer its headers."""

import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from urllib.parse import parse_qsl, quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route as StarletteRoute

from gateway.auth.authentication import Denied
from gateway.links import PATH
from gateway.operator.api.routing import ApiError, Route, as_api_error, body_of, require_name
from gateway.operator.console import sessions, upstream_sign_in, wording
from gateway.operator.console.page import ConsolePage, PageRequest, Redirect, Render, render_page, static_file
from gateway.operator.console.pages import approval, inbox, lists, operation, overview, run, tools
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

_PAGES = [page for part in (inbox, approval, lists, operation, run, tools, overview) for page in part.PAGES]
_LARGEST_FORM = 64 << 10
_NOTICE = "onceward_notice"

_Handler = Callable[[Gateway, Request], Awaitable[Response]]


def routes(gateway: Gateway, api: Sequence[Route]) -> list[StarletteRoute]:
    handlers: dict[str, _Handler] = {"/static/{name}": _static, "/sign-in": _sign_in, "/sign-out": _sign_out}
    handlers |= upstream_sign_in.HANDLERS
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
    form = dict(parse_qsl((await body_of(request, _LARGEST_FORM)).decode(errors="replace")))
    session.check_form(request, form.get("csrf", ""))
    return form


def _address(gateway: Gateway, request: Request) -> str:
    """The page's address as the browser sent it, since a run's name may have escaped slashes."""
    query = request.scope["query_string"]
    written = request.scope["raw_path"] + (b"?" + query if query else b"")
    return links_of(gateway).base + quote(written, safe="%/?&=+:@,;!$'()*")


def _own_page(gateway: Gateway, address: str) -> str:
    home = links_of(gateway).to()
    return address if re.fullmatch(rf"{re.escape(home)}(?:[/?][!-\[\]-~]*)?", address) else home


async def _sign_in(gateway: Gateway, request: Request) -> Response:
    session, problem = ConsoleSession.of(gateway, request), None
    wanted = RedirectResponse(_own_page(gateway, request.query_params.get("next", "")), 303)
    is_form, ticket = request.method == "POST", request.query_params.get("ticket")
    if is_form or ticket:
        typed = (await _form(session, request)).get("token", "").strip() if is_form else ""
        try:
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
    response = await render_page(gateway, Render("sign_in"), problem, csrf=session.csrf)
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
    if (principal := await session.principal()) is None:
        return RedirectResponse(links.to("sign-in", next=address), 303)
    frame = request.state.frame = {"principal": principal, "csrf": session.csrf}
    form = await _form(session, request) if request.method == "POST" else {}
    query = {name: require_name(value, name[:80]) for name, value in request.query_params.items() if value}
    page_request = PageRequest(gateway, principal, request, links, api, query, form)
    answer, problem = await _act(page, page_request) if form else (await page.show(page_request), None)
    if isinstance(answer, Redirect):
        response: Response = RedirectResponse(address, 303)
        sessions.set_cookie(gateway, response, _NOTICE, answer.notice, MINUTE)
        return response
    if isinstance(answer, Response):
        return answer
    notice = wording.NOTICES.get(request.cookies.get(_NOTICE, ""))
    response = await render_page(gateway, answer, problem, **frame, query=query, form=form, notice=notice)
    if notice:
        sessions.set_cookie(gateway, response, _NOTICE, "", 0)
    return response


async def _act(page: ConsolePage, page_request: PageRequest) -> tuple[Redirect | Render | Response, ApiError | None]:
    """Handles a posted form. If the form is refused, gives the page as it is now, with the reason."""
    if (action := page.actions.get(page_request.form.get("action", ""))) is None:
        raise ApiError(400, "this page has no such action")
    try:
        return await action(page_request), None
    except Exception as error:
        if (problem := as_api_error(error, PATH + page.path)).status >= 500:
            raise problem from None
    if isinstance(shown := await page.show(page_request), Response):
        # A redirect cannot show the reason, and would look like success.
        raise problem
    return shown, problem

"""What a console page is made of: its request, its rendering, and the guard against stale forms."""

import asyncio
import functools
import hashlib
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from gateway.config.config import Principal
from gateway.db.sql import Transaction
from gateway.links import Links
from gateway.operator.actions import OperatorAction
from gateway.operator.api.routing import ApiError, ApiRequest, Route, require_name
from gateway.operator.console import explanations, formats, wording
from gateway.operator.console.sessions import links_of
from gateway.pipeline.gateway import Gateway
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject, as_object

_Facts = TypeVar("_Facts")


@dataclass(frozen=True)
class _RequestFromPage(ApiRequest):
    """An API request whose path parameters and body come from a page."""

    names: Mapping[str, str]
    fields: JsonObject

    most_events = 200

    def path(self, name: str) -> str:
        return require_name(self.names[name], f"the {name}")

    async def json(self) -> Json:
        return self.fields


@dataclass(frozen=True)
class PageRequest:
    gateway: Gateway
    principal: Principal
    http: Request
    links: Links
    routes: Sequence[Route]
    query: dict[str, str]
    form: dict[str, str]
    done: str | None = None
    """The name of the action that this person has just taken here. The page then says how things stand."""

    def offered(self, facts: _Facts, *actions: OperatorAction[_Facts]) -> list[str]:
        """The names of the actions that this person can take now, and so gets a button for."""
        return [action.name for action in actions if action.is_offered(self.principal.role, facts)]

    def for_api(self, body: JsonObject | None = None, /, *, principal: str | None = None, **names: str) -> ApiRequest:
        whose = {"principal": principal} if principal else {}
        return _RequestFromPage(self.gateway, self.principal, self.http, whose, names, body or {})

    async def take(self, action: OperatorAction[Any], body: JsonObject | None = None, /, **names: Any) -> JsonObject:
        """Takes the action through the API's handler for it. `names` fill in its path."""
        self.require_role(action)
        (route,) = (route for route in self.routes if (route.method, route.path) == (action.method, action.path))
        return as_object(await route.handler(self.for_api({**(body or {}), **action.body}, **names)))

    def require_role(self, action: OperatorAction[Any]) -> None:
        if self.principal.role not in action.roles:
            raise ApiError(403, f"an {self.principal.role} can only read and approve")

    def require_meant(self, action: OperatorAction[_Facts], facts: _Facts) -> None:
        """Refuses a form that lacks its confirmation, or whose note would go nowhere."""
        self.require_role(action)
        if action.is_needless(facts) and self.note_body["note"]:
            raise ApiError(409, "this has been decided so already")
        if action.frees_a_write(facts) and self.form.get(f"confirm_{action.name}") is None:
            raise ApiError(400, "this lets a write be sent again, so tick the box to confirm it")

    def given(self, *names: str) -> dict[str, str]:
        return {name: self.query[name] for name in names if name in self.query}

    def choice(self, name: str, choices: Sequence[str]) -> str | None:
        if (chosen := self.query.get(name)) not in (None, *choices):
            raise ApiError(400, f"{name} must be one of {', '.join(choices)}")
        return chosen

    def number(self, name: str) -> int | None:
        if (text := self.query.get(name)) and not (text.isascii() and text.isdigit() and len(text) < 19):
            raise ApiError(400, f"{name} must be a whole number")
        return int(text) if text else None

    @property
    def note_body(self) -> JsonObject:
        return {"note": self.form.get("note", "").replace("\r\n", "\n").strip() or None}


@dataclass(frozen=True)
class Render:
    template: str
    facts: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Redirect:
    """Sends the browser back to the page, which then says how things stand."""

    keeps_note: bool = False
    """The action takes no note, so one that has been typed stays in its box."""


FormHandler = Callable[[PageRequest], Awaitable[Redirect | Render | Response]]


@dataclass(frozen=True)
class ConsolePage:
    """A page and the handlers of its forms. Forms post to the page's address, as a run's name may end in anything."""

    path: str
    show: Callable[[PageRequest], Awaitable[Render | Response]]
    actions: Mapping[str, FormHandler] = field(default_factory=dict)


StateReader = Callable[[Transaction, PageRequest], object]
"""Reads the state that a page's forms depend on. The result's `repr` must be the same on every replica."""


def refusing_stale_forms(page: ConsolePage, read_state: StateReader, *actions: str) -> ConsolePage:
    """Refuses these forms if the state has changed since the page was loaded. They must use `ui.guard(seen)`."""

    async def digest(request: PageRequest) -> str:
        found = await request.gateway.ledger.read(lambda tx: read_state(tx, request))
        return hashlib.sha256(ascii(found).encode()).hexdigest()

    async def show(request: PageRequest) -> Render | Response:
        # The digest is read first, so that it never covers a newer state than the page shows.
        seen, shown = await digest(request), await page.show(request)
        return replace(shown, facts={**shown.facts, "seen": seen}) if isinstance(shown, Render) else shown

    async def act(action: FormHandler, request: PageRequest) -> Redirect | Render | Response:
        if request.form.get("seen") != await digest(request):
            raise ApiError(409, "this has changed since your page was loaded: look at it again before you decide")
        return await action(request)

    return ConsolePage(
        page.path, show, {**page.actions, **{name: partial(act, page.actions[name]) for name in actions}}
    )


_HERE = Path(__file__).parent
_STATIC = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}


@functools.cache
def _static_contents(name: str) -> bytes:
    return (_HERE / "static" / name).read_bytes()


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        finalize=formats.printed,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= formats.FILTERS
    edition = hashlib.sha256(b"".join(map(_static_contents, _STATIC))).hexdigest()[:12]
    environment.globals |= {"wording": wording, "explanations": explanations, "edition": edition}
    return environment


async def render_page(gateway: Gateway, shown: Render, problem: ApiError | None, **frame: object) -> Response:
    """Renders a template in a thread, so that agents' calls do not wait for it."""
    usual: dict[str, object] = {
        "principal": None,
        "notice": None,
        "form": {},
        "form_id": secrets.token_urlsafe(9),
        "problem": problem,
    }
    usual |= {"links": links_of(gateway), "now": gateway.clock()}
    facts = usual | frame | dict(shown.facts)
    text = await asyncio.to_thread(lambda: _environment().get_template(f"{shown.template}.html").render(facts))
    return HTMLResponse(text, problem.status if problem else 200)


def static_file(name: str) -> Response:
    """Serves a static file. Its URL holds a digest of the files, so browsers may cache it for good."""
    if name not in _STATIC:
        raise ApiError(404, "there is no such file")
    return Response(
        _static_contents(name), headers={"cache-control": "max-age=31536000, immutable"}, media_type=_STATIC[name]
    )


def download(document: Json, run: str, what: str) -> Response:
    name = "".join(letter if letter.isascii() and letter.isalnum() else "-" for letter in run)[:80].strip("-") or "run"
    headers = {"content-disposition": f'attachment; filename="{name}.{what}.json"'}
    return Response(jsonvalue.encode(document), headers=headers, media_type="application/json")

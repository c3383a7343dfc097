"""What a console page is made of: its request, what it answers with, and the guard against stale forms."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from gateway.config.config import Principal
from gateway.db.sql import Transaction
from gateway.links import Links
from gateway.operator.actions import OperatorAction
from gateway.operator.api.routing import ApiError, ApiRequest, Route, require_name
from gateway.pipeline.gateway import Gateway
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

    def offered(self, facts: _Facts, *actions: OperatorAction[_Facts]) -> list[str]:
        """The names of the actions that this person can take now, and so gets a button for."""
        return [action.name for action in actions if action.is_offered(self.principal.role, facts)]

    def for_api(self, body: JsonObject | None = None, /, *, principal: str | None = None, **names: str) -> ApiRequest:
        whose = {"principal": principal} if principal else {}
        return _RequestFromPage(self.gateway, self.principal, self.http, whose, names, body or {})

    async def take(self, action: OperatorAction[Any], body: JsonObject | None = None, /, **names: Any) -> JsonObject:
        """Takes the action through the API's handler for it. `names` fill in its path."""
        if self.principal.role not in action.roles:
            raise ApiError(403, f"an {self.principal.role} can only read and approve")
        (route,) = (route for route in self.routes if (route.method, route.path) == (action.method, action.path))
        return as_object(await route.handler(self.for_api({**(body or {}), **action.body}, **names)))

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
    """Sends the browser back to the page, which then says what has happened."""

    notice: str
    """A key of `wording.NOTICES`."""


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

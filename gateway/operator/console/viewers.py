"""One request for a page, and its way to the API's handlers: with the same checks of role and input."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from gateway.config.config import Principal
from gateway.links import Links
from gateway.operator.api.routing import ApiRequest, Problem, Route, named
from gateway.pipeline.gateway import Gateway
from gateway.protocol.jsonvalue import Json, JsonObject

_Answer = TypeVar("_Answer", bound=JsonObject | Response)


@dataclass(frozen=True)
class _Relayed(ApiRequest):
    """Its path and its body come from a page."""

    names: Mapping[str, str]
    fields: JsonObject

    most_events = 200

    def path(self, name: str) -> str:
        return named(self.names[name], f"the {name}")

    async def json(self) -> Json:
        return self.fields


@dataclass(frozen=True)
class Viewer:
    gateway: Gateway
    principal: Principal
    request: Request
    links: Links
    routes: Sequence[Route]
    query: dict[str, str]
    form: dict[str, str]

    def may(self, handler: Callable[[ApiRequest], object]) -> bool:
        return any(route.handler is handler and route.admits(self.principal.role) for route in self.routes)

    def asked(self, body: JsonObject | None = None, *, principal: str | None = None, **names: str) -> ApiRequest:
        whose = {"principal": principal} if principal else {}
        return _Relayed(self.gateway, self.principal, self.request, whose, names, body or {})

    async def call(
        self, handler: Callable[[ApiRequest], Awaitable[_Answer]], body: JsonObject | None = None, /, **names: Any
    ) -> _Answer:
        if not self.may(handler):
            raise Problem(403, f"an {self.principal.role} can only read and approve")
        return await handler(self.asked(body, **names))

    def given(self, *names: str) -> dict[str, str]:
        return {name: self.query[name] for name in names if name in self.query}

    def choice(self, name: str, choices: Sequence[str]) -> str | None:
        if (chosen := self.query.get(name)) not in (None, *choices):
            raise Problem(400, f"{name} must be one of {', '.join(choices)}")
        return chosen

    def number(self, name: str) -> int | None:
        if (text := self.query.get(name)) and not (text.isascii() and text.isdigit() and len(text) < 19):
            raise Problem(400, f"{name} must be a whole number")
        return int(text) if text else None

    @property
    def noted(self) -> JsonObject:
        return {"note": self.form.get("note", "").replace("\r\n", "\n").strip() or None}


@dataclass(frozen=True)
class Shown:
    template: str
    facts: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Done:
    """The browser is sent back to the page, which says what has happened."""

    notice: str
    """A key of `wording.NOTICES`."""


Action = Callable[[Viewer], Awaitable[Done | Shown | Response]]


@dataclass(frozen=True)
class Page:
    """Its forms post to its own address, since a run's name may end in anything."""

    path: str
    show: Callable[[Viewer], Awaitable[Shown | Response]]
    actions: Mapping[str, Action] = field(default_factory=dict)

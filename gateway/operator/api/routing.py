"""What every route under /v1 shares: its declaration, who may call it, and how its input is read."""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated, Any, ClassVar, TypeVar
from urllib.parse import parse_qsl

from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from gateway.auth.authentication import Denied
from gateway.config.config import Principal, Role
from gateway.db.database import LedgerUnavailable, WrongState
from gateway.ledger.queries import Page
from gateway.operator.actions import OPERATORS_AND_APPROVERS, OperatorAction
from gateway.operator.api.models.common import ProblemDocument
from gateway.operator.resolutions import Forbidden
from gateway.pipeline.gateway import Gateway
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import BadJson, Json, JsonObject
from gateway.protocol.messages import checked_name
from gateway.telemetry import logs
from gateway.times import TimeRange, parse_moment

_Body = TypeVar("_Body", bound=BaseModel)
_Item = TypeVar("_Item")

PAGING = ("limit", "cursor")
TIMES = ("since", "until")
JSON, JSON_LINES, PROBLEM_JSON = "application/json", "application/jsonl", "application/problem+json"
_LARGEST_FORM = 64 << 10
_LARGEST_BODY = 1024 * 1024
_USUAL_PAGE, LARGEST_PAGE = 100, 1000


class ApiError(Exception):
    """An error that the caller gets as an RFC 9457 problem document."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status

    def response(self) -> Response:
        body: ProblemDocument = {
            "type": "about:blank",
            "title": HTTPStatus(self.status).phrase,
            "status": self.status,
            "detail": str(self),
        }
        headers = {"www-authenticate": "Bearer"} if self.status == 401 else None
        return Response(jsonvalue.encode(body), self.status, headers, PROBLEM_JSON)


def as_api_error(error: Exception, route: str) -> ApiError:
    """Turns any error into what the caller is told. An unexpected error is logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, Denied):
        return ApiError(error.status, f"the request was refused: {error}")
    if isinstance(error, Forbidden | WrongState):
        return ApiError(403 if isinstance(error, Forbidden) else 409, str(error))
    if isinstance(error, LedgerUnavailable):
        changed = (
            "The change may have been made: look before you repeat it" if error.in_doubt else "Nothing was changed"
        )
        return ApiError(503, f"the ledger is unavailable. {changed}")
    logs.fault("request_failed", error, route=route)
    return ApiError(500, "the gateway failed while it handled this request, and has logged why")


async def body_of(request: Request, largest: int = _LARGEST_BODY) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > largest:
            raise ApiError(413, f"the body is larger than the limit of {largest} bytes")
    return bytes(body)


async def form_of(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await body_of(request, _LARGEST_FORM)).decode(errors="replace")))


# Each body sets its `title`, which is its name in /v1/openapi.json.
class NoteBody(BaseModel, title="Noted", extra="forbid"):
    note: Annotated[str, Field(max_length=4000, pattern=r"^[^\x00]*$")] | None = None


def require_name(value: object, what: str) -> str:
    try:
        return checked_name(value, what)
    except ValueError as error:
        raise ApiError(400, str(error)) from None


@dataclass(frozen=True)
class ApiRequest:
    """One request to a route, from a known principal."""

    gateway: Gateway
    principal: Principal
    http: Request
    query: dict[str, str]

    most_events: ClassVar[int | None] = None
    """How many of an operation's or a run's events an answer holds."""

    def path(self, name: str) -> str:
        return require_name(self.http.path_params[name], f"the {name}")

    @property
    def whose(self) -> dict[str, str]:
        """The filter on principal. An agent sees only its own runs and operations, whatever it asks for."""
        wanted = self.query.get("principal")
        if self.principal.role is not Role.AGENT:
            return {"principal": wanted} if wanted else {}
        if wanted not in (None, self.principal.name):
            raise ApiError(403, "an agent can see only its own runs and operations")
        return {"principal": self.principal.name}

    @property
    def page(self) -> Page:
        """The page that was asked for, with room for one more item, which shows whether another page follows."""
        limit = self.query.get("limit", str(_USUAL_PAGE))
        if not (limit.isascii() and limit.isdigit() and 1 <= int(limit) <= LARGEST_PAGE):
            raise ApiError(400, f"limit must be a whole number from 1 to {LARGEST_PAGE}")
        return Page(int(limit) + 1, self.query.get("cursor"))

    @property
    def numeric_cursor(self) -> int:
        """For a list whose items are numbered. 0 on the first page."""
        cursor = self.page.after or "0"
        if not (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
            raise ApiError(400, "cursor must be the `next` of an earlier page")
        return int(cursor)

    @property
    def time_range(self) -> TimeRange:
        now, bounds = self.gateway.clock(), {}
        for name in (name for name in TIMES if name in self.query):
            try:
                bounds[name] = parse_moment(self.query[name], now)
            except ValueError as error:
                raise ApiError(400, f"{name}: {error}") from None
        if len(bounds) == 2 and bounds["since"] > bounds["until"]:
            raise ApiError(400, "since is later than until")
        return TimeRange(**bounds)

    def listed(
        self, items: Sequence[_Item], view: Callable[[_Item], JsonObject], id_of: Callable[[_Item], str]
    ) -> JsonObject:
        shown = items[: self.page.limit - 1]
        return {"items": [view(item) for item in shown], "next": id_of(shown[-1]) if len(shown) < len(items) else None}

    async def json(self) -> Json:
        try:
            return jsonvalue.decode(await body_of(self.http) or b"{}")
        except BadJson as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None

    async def body(self, model: type[_Body]) -> _Body:
        try:
            return model.model_validate(await self.json())
        except ValidationError as error:
            problems = (
                f"{'.'.join(map(str, item['loc'])) or 'the body'}: {item['msg'].removeprefix('Value error, ')}"
                for item in error.errors()[:20]
            )
            raise ApiError(400, "; ".join(problems)) from None


@functools.cache
def adapter_for(model: Any) -> TypeAdapter[Any]:
    """Built at first use, so that a gateway starts without any."""
    return TypeAdapter(model)


def by_media_type(body: Any) -> Mapping[str, Any]:
    """The models of a route's `body`, `gives` or `errors`."""
    return body if isinstance(body, Mapping) else {} if body is None else {JSON: body}


def check_answer(model: Any, answer: JsonObject) -> None:
    """Logs an answer that /v1/openapi.json does not describe. It is still given, since its change has been made."""
    try:
        adapter_for(model).validate_python(answer, extra="forbid")
    except ValidationError as error:
        # Only the places are logged, since the values may be what calls carried.
        places = [f"{'.'.join(map(str, item['loc']))}: {item['type']}" for item in error.errors()[:20]]
        logs.fault("answer_unlike_schema", TypeError(), schema=model.__name__, places=places)


Handler = Callable[[ApiRequest], Awaitable[JsonObject | Response]]


@dataclass(frozen=True)
class Route:
    """The handler's docstring describes the route in /v1/openapi.json, and the models describe its bodies.

    Where a body is not plain JSON, give its models by media type, as in `{JSON_LINES: RecordLine}`.
    """

    method: str
    path: str
    handler: Handler
    roles: tuple[str, ...] = OPERATORS_AND_APPROVERS
    query: tuple[str, ...] = ()
    body: type[BaseModel] | Mapping[str, Any] | None = None
    gives: Any = None
    """The model of its answer, from `models/`. What the handler returns as JSON is checked against it."""
    errors: Mapping[str, Any] | None = None
    """The errors that it gives in another form than a problem document."""
    public: bool = False
    needs_a_token: bool = False
    """The route's answer holds what calls carried, so anonymous callers are refused even where they may call tools."""

    @classmethod
    def of(cls, action: OperatorAction[Any], handler: Handler, **more: Any) -> "Route":
        return cls(action.method, action.path, handler, action.roles, **more)

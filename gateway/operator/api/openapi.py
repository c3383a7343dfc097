"""Describes the routes in OpenAPI 3.1, from the models that they read their bodies with and check their answers by."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import TypeAdapter

from gateway import __version__
from gateway.config.config import Role
from gateway.core.operation import State
from gateway.operator.api import waiting
from gateway.operator.api.models.common import ProblemDocument
from gateway.operator.api.routing import LARGEST_PAGE, PROBLEM_JSON, Route, adapter_for, by_media_type
from gateway.protocol.jsonvalue import JsonObject

_TEXT = {"type": "string"}
_MOMENT = "An RFC 3339 time, a date, or a duration ago such as 24h."
_QUERY: dict[str, JsonObject] = {
    "limit": {"schema": {"type": "integer", "minimum": 1, "maximum": LARGEST_PAGE}},
    "cursor": {"description": "The `next` of the page before."},
    "since": {"description": f"Only from this moment on. {_MOMENT}"},
    "until": {"description": f"Only before this moment. {_MOMENT}"},
    "wait": {
        "description": "How long to wait for a decision or an outcome: seconds, or a duration. "
        f"At most {waiting.LONGEST_SECONDS} seconds are waited."
    },
    "state": {"schema": _TEXT | {"enum": list(State)}},
    "by": {"schema": _TEXT | {"enum": ["model", "run", "principal"]}},
    "brief": {"schema": {"type": "boolean"}},
    "contents": {"schema": {"type": "boolean"}},
}
"""The query parameters that are more than a name to match."""

_Schemas = Mapping[Any, JsonObject]


def describe(routes: Iterable[Route]) -> JsonObject:
    routes = list(routes)
    bodies = (by_media_type(body) for route in routes for body in (route.body, route.gives, route.errors))
    models = dict.fromkeys([ProblemDocument, *(model for body in bodies for model in body.values())])
    found, definitions = TypeAdapter.json_schemas(
        [(model, "validation", adapter_for(model)) for model in models], ref_template="#/components/schemas/{model}"
    )
    schemas = {model: schema for (model, _), schema in found.items()}
    paths: dict[str, JsonObject] = {}
    for route in routes:
        path = route.path.replace(":path", "")
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, path, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Onceward", "version": __version__},
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}],
        "paths": paths,
    }


def _operation(route: Route, path: str, schemas: _Schemas) -> JsonObject:
    def content(body: Any) -> JsonObject:
        return {media_type: {"schema": schemas[model]} for media_type, model in by_media_type(body).items()}

    in_path = [{"name": name, "in": "path", "required": True, "schema": _TEXT} for name in re.findall(r"{(\w+)}", path)]
    in_query = [{"name": name, "in": "query", "schema": _TEXT} | _QUERY.get(name, {}) for name in route.query]
    operation: JsonObject = {
        "operationId": route.handler.__name__,
        "summary": route.handler.__doc__,
        "description": _audience(route),
        "parameters": in_path + in_query,
        "responses": {
            "200": {"description": "Done.", "content": content(route.gives)},
            "default": {
                "description": "An error.",
                "content": content({PROBLEM_JSON: ProblemDocument}) | content(route.errors),
            },
        },
    }
    if route.public:
        operation["security"] = []
    if route.body:
        # A request with no body is read as an empty object.
        required = isinstance(route.body, Mapping) or any(it.is_required() for it in route.body.model_fields.values())
        operation["requestBody"] = {"required": required, "content": content(route.body)}
    return operation


def _audience(route: Route) -> str:
    others = {Role.APPROVER: "an approver", Role.AGENT: "an agent on its own runs"}
    callers = ["an operator", *(words for role, words in others.items() if role in route.roles)]
    return f"For {'anyone' if route.public else ', or '.join(callers)}."

"""Describes the routes in OpenAPI 3.1, from their own declarations."""

import re
from collections.abc import Iterable
from urllib.parse import quote

from gateway import __version__
from gateway.config.config import Role
from gateway.operator.api.routing import Route
from gateway.protocol.jsonvalue import JsonObject

_TEXT = {"type": "string"}
_RESPONSES = {
    "200": {"description": "Done.", "content": {"application/json": {"schema": {"type": "object"}}}},
    "default": {
        "description": "An RFC 9457 problem document.",
        "content": {"application/problem+json": {"schema": {"type": "object"}}},
    },
}


def describe(routes: Iterable[Route]) -> JsonObject:
    paths: dict[str, JsonObject] = {}
    for route in routes:
        path = route.path.replace(":path", "")
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, path)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Onceward", "version": __version__},
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}],
        "paths": paths,
    }


def _operation(route: Route, path: str) -> JsonObject:
    in_path = [{"name": name, "in": "path", "required": True, "schema": _TEXT} for name in re.findall(r"{(\w+)}", path)]
    operation: JsonObject = {
        "operationId": route.handler.__name__,
        "summary": route.handler.__doc__,
        "description": _audience(route),
        "parameters": in_path + [{"name": name, "in": "query", "schema": _TEXT} for name in route.query],
        "responses": _RESPONSES,
    }
    if route.public:
        operation["security"] = []
    if route.body:
        # A `$ref` to the body's definitions must start from the root of the document.
        operation["requestBody"] = {
            "content": {
                "application/json": {"schema": route.body.model_json_schema(ref_template=_definitions_in(route, path))}
            }
        }
    return operation


def _definitions_in(route: Route, path: str) -> str:
    place = quote(path.replace("/", "~1"))
    return f"#/paths/{place}/{route.method.lower()}/requestBody/content/application~1json/schema/$defs/{{model}}"


def _audience(route: Route) -> str:
    others = {Role.APPROVER: "an approver", Role.AGENT: "an agent on its own runs"}
    callers = ["an operator", *(words for role, words in others.items() if role in route.roles)]
    return f"For {'anyone' if route.public else ', or '.join(callers)}."

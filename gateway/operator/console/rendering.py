"""Fills the templates, and serves the files that they refer to."""

import asyncio
import functools
import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.responses import HTMLResponse, Response

from gateway.operator.api.routing import ApiError
from gateway.operator.console import formats, wording
from gateway.operator.console.page import Render
from gateway.operator.console.sessions import links_of
from gateway.pipeline.gateway import Gateway
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json

if TYPE_CHECKING:
    from jinja2 import Environment

_HERE = Path(__file__).parent
_STATIC = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}


@functools.cache
def _contents(name: str) -> bytes:
    return (_HERE / "static" / name).read_bytes()


@functools.cache
def _environment() -> "Environment":
    """Made for the first page, so that a gateway whose console nobody opens does not pay for it."""
    import jinja2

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
    edition = hashlib.sha256(b"".join(map(_contents, _STATIC))).hexdigest()[:12]
    environment.globals |= {"wording": wording, "edition": edition}
    return environment


async def page(gateway: Gateway, shown: Render, problem: ApiError | None, **frame: object) -> Response:
    """Renders a template in a thread, so that agents' calls do not wait for it."""
    usual = {"principal": None, "notice": None, "links": links_of(gateway), "now": gateway.clock(), "problem": problem}
    facts = usual | frame | dict(shown.facts)
    text = await asyncio.to_thread(lambda: _environment().get_template(f"{shown.template}.html").render(facts))
    return HTMLResponse(text, problem.status if problem else 200)


def static(name: str) -> Response:
    """Serves a static file. Its URL holds a digest of the files, so browsers may cache it for good."""
    if name not in _STATIC:
        raise ApiError(404, "there is no such file")
    return Response(_contents(name), headers={"cache-control": "max-age=31536000, immutable"}, media_type=_STATIC[name])


def download(document: Json, run: str, what: str) -> Response:
    name = "".join(letter if letter.isascii() and letter.isalnum() else "-" for letter in run)[:80].strip("-") or "run"
    headers = {"content-disposition": f'attachment; filename="{name}.{what}.json"'}
    return Response(jsonvalue.encode(document), headers=headers, media_type="application/json")

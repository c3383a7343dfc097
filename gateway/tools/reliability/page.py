"""A report as HTML. Its body has no style or script of its own, so it also fits under a strict content policy."""

from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from gateway.protocol.jsonvalue import JsonObject
from gateway.text import escaped
from gateway.tools.reliability import plots
from gateway.tools.reliability.sections import figures, percent, sections

STYLESHEET = Path(__file__).parent / "templates" / "report.css"
SIGNATURE = b'<meta name="generator" content="onceward report">'


@cache
def _templates() -> Environment:
    return Environment(
        loader=FileSystemLoader(STYLESHEET.parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )


def _visible(value: object) -> object:
    """Escapes control characters, so that a name cannot reverse the text around it or fail to encode."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return "\n".join(map(escaped, value.split("\n")))


def body(report: JsonObject) -> Markup:
    """The report as one element, styled by STYLESHEET. It has no inline style or script, to suit a strict CSP."""
    parts = {"report": report, "figures": figures(report), "sections": sections(report)}
    helpers = {"curve": plots.curve, "height_of": plots.height_of, "steadiness": plots.steadiness, "percent": percent}
    return Markup(_templates().get_template("body.html").render(**parts, **helpers))


def page(report: JsonObject, subject: str) -> bytes:
    """A whole page that loads nothing. `subject` says which runs these are."""
    parts = {"body": body(report), "style": Markup(STYLESHEET.read_text()), "signature": Markup(SIGNATURE.decode())}
    return _templates().get_template("page.html").render(**parts, subject=subject).encode()

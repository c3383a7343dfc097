"""What the commands that call a running gateway share. It loads no more than --help needs."""

import contextlib
import re
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from gateway.cli.terminal import fail, json_text, visible

if TYPE_CHECKING:
    from gateway.cli.remote import Remote

NoteOption = Annotated[str | None, typer.Option(metavar="TEXT", help="Why, for the record.")]
LimitOption = Annotated[int, typer.Option(min=1, max=1000, help="How many to show.")]
CursorOption = Annotated[str | None, typer.Option(metavar="ID", help="Go on from where the last page ended.")]


@contextlib.contextmanager
def connected(config: Path | None) -> Generator["Remote"]:
    from gateway.cli.remote import Declined, Remote

    try:
        yield Remote(config)
    except Declined as error:
        fail(error, error.exit_status)


def path_to(route: str, subject: str) -> str:
    """The route's path, with the id of an operation or the name of a run or group filled in."""
    if not subject and (named := re.search(r"{(run|group):", route)):
        fail(f"the {named[1]}'s name is empty")
    # An HTTP client would resolve a name of dots as it does a folder's.
    return re.sub(r"{.*}", quote(subject, safe="").replace(".", "%2E") or "-", route)


def given(**filters: str | None) -> dict[str, str]:
    # An unset shell variable must not widen a filter to everything.
    if empty := [name for name, value in filters.items() if value == ""]:
        fail(f"--{empty[0]} is empty")
    return {name: value for name, value in filters.items() if value is not None}


def print_page(page: dict[str, Any], show: Callable[[list[Any]], None], if_empty: str, *, json: bool) -> None:
    if json:
        print(json_text(page))
    elif not page["items"]:
        print(if_empty)
    else:
        show(page["items"])
        if page["next"]:
            print(f"There are more: add --cursor {visible(page['next'])}")

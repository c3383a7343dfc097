"""`onceward connect`, with its help. A command line with no mistake in it is run before typer is imported."""

from pathlib import Path
from typing import Annotated

import typer

from gateway.connect import command as connect_command


def connect(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The upstream.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Its command, in place of the file's.")
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option("--config", "-c", metavar="FILE", help="Default: onceward.yaml here, else the personal file."),
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="VARIABLE", help="A variable that picks the server's account. Repeat it for more."),
    ] = None,
    url_from: Annotated[str | None, typer.Option(metavar="VARIABLE", help="Take the server's URL from it.")] = None,
    bearer_from: Annotated[
        str | None, typer.Option(metavar="VARIABLE", help="Send its value to the server as a bearer token.")
    ] = None,
    header_from: Annotated[
        list[str] | None,
        typer.Option(metavar="HEADER=VARIABLE", help="Send its value to the server in a header. Repeat it for more."),
    ] = None,
) -> None:
    """Speak MCP on stdin and stdout, through a gateway that starts and ends by itself."""
    status = connect_command.run(name, command or [], config, env or [], url_from, bearer_from, header_from or [])
    raise typer.Exit(status)

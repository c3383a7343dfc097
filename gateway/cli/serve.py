"""`onceward serve`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.terminal import ConfigOption, config_path, fail

if TYPE_CHECKING:
    from gateway.config.config import Config


def serve(
    config: ConfigOption = None,
    upstream: Annotated[
        str | None, typer.Option(metavar="URL", help="Serve this one MCP server, with no file.")
    ] = None,
    read: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="With --upstream: tools that only read, such as 'get_*'. Repeat it for more."
        ),
    ] = None,
    trust_annotations: Annotated[
        bool,
        typer.Option(
            "--trust-annotations", help="With --upstream: believe the server's read-only and idempotent hints."
        ),
    ] = False,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Default: 127.0.0.1:8484.")] = None,
    ledger: Annotated[
        str | None, typer.Option(metavar="URL", help="Default: onceward.db in the user's state folder.")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Processes that share the ledger.")] = 1,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Take calls with no token, even beyond loopback.")
    ] = False,
) -> None:
    """Run the gateway."""
    if upstream is not None and config is not None:
        fail("give either -c or --upstream, not both")
    if upstream is None and (read or trust_annotations):
        fail("--read and --trust-annotations go with --upstream (in a file, use tools and trust_annotations)")
    path = config_path(config)
    if upstream is None and path is None:
        fail("there is no onceward.yaml here: name a file with -c FILE, or an MCP server with --upstream URL")
    lone: dict[str, object] = {
        "url": upstream,
        "trust_annotations": trust_annotations,
        "tools": dict.fromkeys(read or (), "read"),
    }
    settings, reload = _load(path if upstream is None else None, lone, listen, ledger, allow_anonymous)

    from gateway import process
    from gateway.server import CannotStart

    try:
        raise typer.Exit(process.serve(settings, reload, workers))
    except CannotStart as error:
        fail(error)


def _load(
    path: Path | None, lone: dict[str, object], listen: str | None, ledger: str | None, anonymous: bool
) -> tuple["Config", Callable[[], "Config"] | None]:
    from gateway.config import fields, load
    from gateway.config.build import Overrides
    from gateway.config.config import LONE_UPSTREAM
    from gateway.config.document import BadConfig

    option = "--listen"
    try:
        address = None if listen is None else fields.parse_address(listen)
        option = "--ledger"
        overrides = Overrides(address, None if ledger is None else fields.parse_ledger(ledger), anonymous)
    except ValueError as error:
        fail(f"{option}: {error}")
    try:
        if path is None:
            return load.load_values({"upstreams": {LONE_UPSTREAM: lone}}, overrides), None
        return load.load_file(path, overrides), partial(load.load_file, path, overrides)
    except BadConfig as error:
        fail(str(error).replace(f"command line: upstreams.{LONE_UPSTREAM}.url", "--upstream"))

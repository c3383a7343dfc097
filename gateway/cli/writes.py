"""`onceward writes`: the switch that stops all writes, to one upstream or to every one."""

from typing import Annotated, Any

import typer

from gateway.cli.operating import NoteOption, connected, given, print_page
from gateway.cli.terminal import ConfigOption, JsonOption, print_table
from gateway.cli.time_ranges import SinceOption, UntilOption
from gateway.operator import actions

app = typer.Typer(help="Stop or resume all writes, to one upstream or everywhere.", no_args_is_help=True)

_Upstream = Annotated[str | None, typer.Option(metavar="NAME", help="Only this upstream.")]


def _print_stops(page: dict[str, Any], *, json: bool) -> None:
    def show(items: list[dict[str, Any]]) -> None:
        rows = ([stop["upstream"] or "(every upstream)", stop["at"], stop["by"], stop["note"]] for stop in items)
        print_table([["WRITES STOPPED TO", "SINCE", "BY", "NOTE"], *rows])

    print_page(page, show, "No writes are stopped.", json=json)


@app.command()
def status(
    since: SinceOption = None, until: UntilOption = None, config: ConfigOption = None, json: JsonOption = False
) -> None:
    """Show where writes are stopped."""
    with connected(config) as gateway:
        _print_stops(gateway.call("GET", "/v1/writes", given(since=since, until=until)), json=json)


@app.command()
def stop(
    upstream: _Upstream = None, note: NoteOption = None, config: ConfigOption = None, json: JsonOption = False
) -> None:
    """Refuse every new write. Reads go on, and writes in flight finish."""
    with connected(config) as gateway:
        _print_stops(gateway.take(actions.STOP_WRITES, body=given(upstream=upstream) | {"note": note}), json=json)


@app.command()
def resume(
    upstream: _Upstream = None, note: NoteOption = None, config: ConfigOption = None, json: JsonOption = False
) -> None:
    """Take back a stop."""
    with connected(config) as gateway:
        _print_stops(gateway.take(actions.RESUME_WRITES, body=given(upstream=upstream) | {"note": note}), json=json)

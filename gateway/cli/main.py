"""The `onceward` command. Each subcommand imports what it needs, so that --help is quick."""

import io
import sys
from typing import Annotated

import typer

from gateway import __version__
from gateway.cli import (
    approvals,
    certificate,
    compare,
    connect,
    costs,
    demo,
    drill,
    init,
    install,
    ledger,
    login,
    ops,
    policy,
    report,
    runs,
    serve,
    status,
    writes,
)

app = typer.Typer(
    help="A proxy between AI agents and MCP servers that makes a retried write happen once.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(install.install)
app.command()(install.uninstall)
app.command()(status.status)
app.command()(status.console)
app.command()(demo.demo)
app.command()(init.init)
app.command()(serve.serve)
app.command()(connect.connect)
app.command()(login.login)
app.command()(login.logout)
app.command()(costs.costs)
app.add_typer(policy.app, name="policy")
app.add_typer(ops.app, name="ops")
app.add_typer(approvals.app, name="approvals")
runs.app.add_typer(compare.app)
app.add_typer(report.app)
app.add_typer(drill.app)
app.add_typer(runs.app, name="runs")
app.add_typer(certificate.app, name="certificate")
app.add_typer(writes.app, name="writes")
app.add_typer(ledger.app, name="ledger")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"onceward {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A tool's name may have letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="onceward")

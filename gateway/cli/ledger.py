"""`onceward ledger`: upkeep. All but `accept` work on the database itself, whether or not a gateway is serving."""

import contextlib
import os
import tempfile
from collections.abc import AsyncGenerator, Generator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.operating import NoteOption, connected
from gateway.cli.terminal import FAILED, ConfigOption, JsonOption, fail, json_text, visible
from gateway.operator import actions

if TYPE_CHECKING:
    from gateway.config.config import Config
    from gateway.db.database import Database
    from gateway.db.ledger import Ledger

app = typer.Typer(help="Migrate, prune, back up or mend the ledger.", no_args_is_help=True)

_Ledger = Annotated[str | None, typer.Option("--ledger", metavar="URL", help="The ledger, in place of the file's.")]


@contextlib.contextmanager
def _opened(config: Path | None, url: str | None, *, existing: bool = True) -> Generator[tuple["Config", "Database"]]:
    from gateway.cli.remote import local_config
    from gateway.config.fields import parse_ledger
    from gateway.db.database import BadLedger, LedgerUnavailable, WrongState
    from gateway.db.ledger import database_at
    from gateway.db.migrate import format_of

    settings = local_config(config)
    try:
        settings = settings if url is None else replace(settings, ledger=parse_ledger(url))
    except ValueError as error:
        fail(f"--ledger: {error}")
    try:
        database = database_at(settings.ledger)
        if existing and format_of(database) is None:
            fail(f"there is no ledger in {database.name} yet")
        yield settings, database
    except BadLedger as error:
        fail(error)
    except WrongState as error:
        fail(error, FAILED)
    except LedgerUnavailable as error:
        fail(f"the ledger is unavailable: {error}", FAILED)


@app.command()
def migrate(config: ConfigOption = None, ledger: _Ledger = None, json: JsonOption = False) -> None:
    """Create the ledger, or bring it up to this release's format. `serve` does this too."""
    from gateway.db import migrate as db_migrate

    with _opened(config, ledger, existing=False) as (_, database):
        found, latest = db_migrate.migrate(database), db_migrate.latest_format()
    change = "was created with" if found is None else "already has" if found == latest else f"went from {found} to"
    text = visible(f"The ledger {database.name} {change} format {latest}.")
    print(json_text({"ledger": database.name, "from": found, "to": latest}) if json else text)


@app.command()
def prune(
    retention: Annotated[str | None, typer.Option(metavar="DURATION", help="In place of the file's, as in 7d.")] = None,
    config: ConfigOption = None,
    ledger: _Ledger = None,
    json: JsonOption = False,
) -> None:
    """Drop arguments and results that are past their retention. `serve` does this too."""
    import asyncio

    from gateway.db.migrate import format_of, latest_format
    from gateway.times import format_duration, parse_duration

    try:
        given = None if retention is None else parse_duration(retention)
    except ValueError as error:
        fail(f"--retention: {error}")
    with _opened(config, ledger) as (settings, database):
        if format_of(database) != latest_format():
            fail(f"the ledger {database.name} has an older format: run `onceward ledger migrate` first")
        keep = given or settings.retention
        pruned = asyncio.run(_prune(database, keep))
    text = f"Pruned {pruned} operations older than {format_duration(keep)}. A late retry of one is still not sent."
    print(json_text({"ledger": database.name, "pruned": pruned}) if json else text)


@contextlib.asynccontextmanager
async def _ledger_with_clock(database: "Database") -> AsyncGenerator["Ledger"]:
    from gateway.db.ledger import Ledger

    async with contextlib.aclosing(Ledger(database)) as ledger:
        ledger.keep_time()
        # The clock is set at the first write.
        await ledger.flush()
        yield ledger


async def _prune(database: "Database", retention: int) -> int:
    from gateway.background.retention import prune_all

    async with _ledger_with_clock(database) as ledger:
        return await prune_all(ledger, retention)


@app.command()
def realign(config: ConfigOption = None, ledger: _Ledger = None, json: JsonOption = False) -> None:
    """Move the ledger's time up to a wall clock that was stepped forward. Windows end that much sooner."""
    import asyncio

    from gateway.db import clock

    async def move(database: "Database") -> int:
        async with _ledger_with_clock(database) as opened:
            return await opened.write(clock.catch_up)

    with _opened(config, ledger) as (_, database):
        seconds = asyncio.run(move(database)) / 1000
    text = f"Moved the ledger's time forward by {seconds:.0f} s." if seconds else "The ledger's time is not behind."
    print(json_text({"ledger": database.name, "seconds": seconds}) if json else text)


@app.command()
def backup(
    target: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write it. The file must not exist.")],
    config: ConfigOption = None,
    ledger: _Ledger = None,
    json: JsonOption = False,
) -> None:
    """Write a consistent copy: a SQLite file, or pg_dump's custom format."""
    if os.path.lexists(target):
        fail(f"{target} exists, and a backup overwrites nothing")
    with _opened(config, ledger) as (_, database):
        try:
            # The file gets its name only when it is complete, and only its owner can read it.
            with tempfile.NamedTemporaryFile(dir=target.parent, prefix=".backup-") as draft:
                database.back_up(Path(draft.name))
                os.fsync(draft.fileno())
                os.link(draft.name, target)
        except OSError as error:
            fail(f"cannot write {target}: {error.strerror}")
    size = target.stat().st_size
    text = visible(f"Backed up {database.name} to {target} ({size} bytes).")
    print(json_text({"ledger": database.name, "file": str(target), "bytes": size}) if json else text)


@app.command()
def accept(note: NoteOption = None, config: ConfigOption = None, json: JsonOption = False) -> None:
    """Let writes go on with a ledger that was deleted, replaced, set back or restored. It needs a running gateway."""
    with connected(config) as gateway:
        stops = gateway.take(actions.ACCEPT_LEDGER, body={"note": note})
    text = "The ledger is accepted. A retry of a write that it has forgotten will be sent again."
    others = " Some writes are still stopped: see `onceward writes status`." if stops["items"] else ""
    print(json_text(stops) if json else text + others)

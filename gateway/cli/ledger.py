"""`onceward ledger`: upkeep. All but `accept` and `erase` work on the database itself, with or without a gateway."""

import contextlib
import os
import sys
import tempfile
from collections.abc import AsyncGenerator, Generator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.operating import NoteOption, connected
from gateway.cli.terminal import FAILED, ConfigOption, JsonOption, config_path, fail, json_text, visible
from gateway.operator import actions

if TYPE_CHECKING:
    from gateway.config.config import Config
    from gateway.db.database import Database
    from gateway.db.ledger import Ledger

app = typer.Typer(help="Migrate, prune, back up or mend the ledger, or erase a subject.", no_args_is_help=True)

_Ledger = Annotated[str | None, typer.Option("--ledger", metavar="URL", help="The ledger, in place of the file's.")]


@contextlib.contextmanager
def _opened(config: Path | None, url: str | None, *, existing: bool = True) -> Generator[tuple["Config", "Database"]]:
    from gateway.config.document import BadConfig
    from gateway.config.fields import parse_ledger
    from gateway.config.load import load_ledger_settings
    from gateway.db.database import BadLedger, LedgerUnavailable, WrongState
    from gateway.db.ledger import database_at
    from gateway.db.migrate import format_of

    try:
        settings = load_ledger_settings(config_path(config))
        settings = settings if url is None else replace(settings, ledger=parse_ledger(url))
    except BadConfig as error:
        fail(error)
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
        pruned, kept = asyncio.run(_prune(database, keep))
    text = f"Pruned {pruned} operations older than {format_duration(keep)}. A late retry of one is still not sent."
    if kept:
        text += (
            f"\n{kept} older operations keep their contents, because they are unfinished, in doubt, recently changed "
            "or owed to a caller. `onceward ledger erase` removes one subject's even so."
        )
    print(json_text({"ledger": database.name, "pruned": pruned, "kept": kept}) if json else text)


@contextlib.asynccontextmanager
async def _ledger_with_clock(database: "Database") -> AsyncGenerator["Ledger"]:
    from gateway.db.ledger import Ledger

    async with contextlib.aclosing(Ledger(database)) as ledger:
        ledger.keep_time()
        # The clock is set at the first write.
        await ledger.flush()
        yield ledger


async def _prune(database: "Database", retention: int) -> tuple[int, int]:
    from gateway.background.retention import count_kept, prune_all
    from gateway.db.write_ahead_log import empty_write_ahead_log

    async with _ledger_with_clock(database) as ledger:
        pruned = await prune_all(ledger, retention)
        await empty_write_ahead_log(ledger)
        return pruned, await ledger.read(lambda tx: count_kept(tx, retention))


_LEFT_BY_ERASURE = {
    "unfinished": "Erased while in flight, in doubt or being compensated, so a person may have to settle them",
    "still_named": "The subject is still named in these, by a key, step or run, or in a call that is not about it",
    "unreadable": "Not searched, because their ledger key is missing",
}


@app.command()
def erase(
    subject: Annotated[str, typer.Argument(help="As a rule's `subject` gives it. With -, it is read from stdin.")],
    note: NoteOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Remove what the ledger holds about one subject, for good. It needs a running gateway."""
    body = {"subject": sys.stdin.read() if subject == "-" else subject, "note": note}
    if "\n" in (body["subject"] or "").strip():
        fail("give one subject, on one line")
    with connected(config) as gateway:
        report = gateway.take(actions.ERASE, body=body)
    if json:
        return print(json_text(report))
    counts = ", ".join(f"{name}: {report[name]}" for name in ("operations", "captures", "plans", "mentions"))
    print(f"Erased {counts}. A late retry is still not sent.")
    for name in (name for name in _LEFT_BY_ERASURE if report[name]):
        print(visible(f"{_LEFT_BY_ERASURE[name]}: {', '.join(report[name])}"))
    for warning in report["warnings"]:
        print(visible(warning))
    return None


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

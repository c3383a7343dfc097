"""Ledgers of every format open, and anything else is refused and left as it was."""

import json
import re
import sqlite3
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from gateway import shipped
from gateway.db.ledger import database_at
from gateway.db.migrate import formats, latest_format, migrate, run_migrations
from gateway.db.tables import metadata
from gateway.server import CannotStart
from tests.ledger import busy_specimen, specimen
from tests.support.commands import onceward
from tests.support.faults import connect, query

SPECIMENS = sorted((Path(__file__).parent / "specimens").glob("*.sql"))


def through_every_migration(url):
    database = database_at(url)
    database.prepare()
    with database.migration_engine().begin() as connection:
        run_migrations(connection)
    return database


def test_formats_are_the_revisions_in_their_order():
    scripts = ScriptDirectory(shipped.folder("migrations")).walk_revisions()
    assert [script.revision for script in scripts] == formats()[::-1]


def test_migrations_make_exactly_the_tables(ledger_url):
    database = through_every_migration(ledger_url)
    with database.inspection_engine().connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


@pytest.mark.sqlite
def test_migrations_make_the_partial_indexes_and_checks_that_alembic_does_not_compare(ledger_url, tmp_path):
    def definitions(url):
        rows = query(url, "SELECT sql FROM sqlite_master WHERE sql IS NOT NULL")
        # SQLite quotes the name of a table that has been rebuilt.
        rows = [(re.sub(r'^CREATE TABLE "(\w+)"', r"CREATE TABLE \1", sql),) for (sql,) in rows]
        return {frozenset(part.strip() for part in re.split("[,\n]", sql)) - {""} for (sql,) in rows}

    through_every_migration(ledger_url)
    migrate(database_at(f"sqlite:///{tmp_path}/declared.db"))

    assert definitions(ledger_url) == definitions(f"sqlite:///{tmp_path}/declared.db")


def test_latest_format_has_a_specimen():
    assert SPECIMENS[-1].stem == latest_format(), "make one with `python -m tests.ledger.specimen`"
    assert (busy_specimen.FOLDER / latest_format()).is_dir(), "make one with `python -m tests.ledger.busy_specimen`"


@pytest.mark.sqlite
@pytest.mark.parametrize("path", SPECIMENS, ids=lambda path: path.stem)
async def test_specimen_opens_whole_and_still_stops_every_retry(gateways, upstream, path):
    with connect(gateways.ledger_url) as connection:
        connection.executescript(path.read_text())
    ((written,),) = query(gateways.ledger_url, "SELECT max(changed_at) FROM operations")
    gateways.clock.set(written)

    agent = await gateways.start(specimen.RULES, environment=specimen.ENVIRONMENT, upstream="default: once")

    assert len(await agent.operations()) == len(specimen.CALLS)
    assert (await agent.usage("r"))["tokens"] == 30
    for tool, naming, _, verdict in specimen.CALLS:
        assert (tool, (await agent.call(tool, specimen.ARGUMENTS, run="r", **naming)).verdict) == (tool, verdict)
    assert upstream.seen == []


async def test_migrate_command_creates_the_ledger_once(ledger_url):
    runs = [
        json.loads((await onceward("ledger", "migrate", "--ledger", ledger_url, "--json")).stdout) for _ in range(2)
    ]
    assert [(run["from"], run["to"]) for run in runs] == [(None, latest_format()), (latest_format(), latest_format())]


async def test_ledger_from_a_newer_release_is_refused(gateways):
    await (await gateways.start()).stop()
    query(gateways.ledger_url, "UPDATE alembic_version SET version_num = '9999'")

    with pytest.raises(CannotStart, match="format 9999, from a newer release"):
        await gateways.start()

    assert query(gateways.ledger_url, "SELECT * FROM alembic_version") == [("9999",)]


def scribble(path):
    migrate(database_at(f"sqlite:///{path}"))
    whole = path.read_bytes()
    path.write_bytes(whole[:8192] + b"\xff" * 8192 + whole[16384:])


def truncate(path):
    migrate(database_at(f"sqlite:///{path}"))
    path.write_bytes(path.read_bytes()[:20000])


def another_programs(path):
    sqlite3.connect(path).execute("CREATE TABLE runs (id)").connection.close()


def from_the_future(path):
    sqlite3.connect(path).executescript("CREATE TABLE alembic_version AS SELECT 'z' version_num").connection.close()


@pytest.mark.sqlite
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (scribble, "is corrupt"),
        (truncate, "is corrupt"),
        (lambda path: path.write_text("notes, and no database" * 20), "is corrupt"),
        (another_programs, "another program's tables"),
        (from_the_future, "newer release"),
    ],
)
async def test_bad_file_is_refused_by_name_and_left_untouched(gateways, tmp_path, make, cause):
    path = tmp_path / "ledger.db"
    make(path)
    before = path.read_bytes()

    with pytest.raises(CannotStart, match=cause) as raised:
        await gateways.start()

    assert (str(path) in str(raised.value), path.read_bytes() == before) == (True, True)


@pytest.mark.postgres
@pytest.mark.parametrize(
    "url", ["postgresql://nobody:s3cret@127.0.0.1:{port}/none", "postgresql://u:s3cret%zz@127.0.0.1:{port}/x"]
)
async def test_database_that_cannot_be_opened_is_named_without_its_password(postgres, url):
    result = await onceward("ledger", "migrate", "--ledger", url.format(port=postgres.port))
    assert (result.exit_code, "ledger" in result.stderr, "s3cret" in result.stderr) == (2, True, False)

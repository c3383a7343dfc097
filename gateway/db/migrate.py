"""Brings a ledger up to this release's format, and refuses one that this release must not touch."""

import functools

from sqlalchemy import Column, MetaData, PrimaryKeyConstraint, String, Table, inspect, select
from sqlalchemy.engine import Connection
from sqlalchemy.exc import DBAPIError

from gateway import shipped
from gateway.db.database import BadLedger, Database
from gateway.db.tables import metadata

# Alembic's own table, as it declares it. Only an older ledger needs Alembic itself, which takes 10 MB.
_VERSION = Table(
    "alembic_version",
    MetaData(),
    Column("version_num", String(32), nullable=False),
    PrimaryKeyConstraint("version_num", name="alembic_version_pkc"),
)


@functools.cache
def formats() -> list[str]:
    """Oldest first. The name of each migration's file starts with its format."""
    return sorted(path.name.partition("_")[0] for path in shipped.folder("migrations").glob("versions/[0-9]*.py"))


def latest_format() -> str:
    return formats()[-1]


def migrate(database: Database, *, check: bool = True) -> str | None:
    """Returns the earlier format, or None for a new ledger. Raises BadLedger.

    A file is first scanned for corruption. Without `check`, that is done only if its format has to change.
    """
    database.prepare()
    if check or format_of(database) != latest_format():
        database.check()
    if (found := format_of(database)) == latest_format():
        return found
    try:
        with database.migration_engine().begin() as connection:
            # Another replica may have migrated it while this one waited for the lock.
            if (found := _format_on(connection, database)) is None:
                _create(connection)
            elif found != latest_format():
                run_migrations(connection)
    except DBAPIError as error:
        raise _cannot_open(database, error) from None
    return found


def _create(connection: Connection) -> None:
    """Makes a new ledger without Alembic. A test holds its tables against those that the migrations make."""
    metadata.create_all(connection, checkfirst=False)
    _VERSION.create(connection, checkfirst=True)
    connection.execute(_VERSION.insert().values(version_num=latest_format()))


def run_migrations(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(shipped.folder("migrations")).replace("%", "%%"))
    command.upgrade(config, "head")


def format_of(database: Database) -> str | None:
    """Reads the format without writing anything. Raises BadLedger."""
    try:
        with database.inspection_engine().connect() as connection:
            return _format_on(connection, database)
    except DBAPIError as error:
        raise _cannot_open(database, error) from None


def _cannot_open(database: Database, error: DBAPIError) -> BadLedger:
    return BadLedger(f"cannot open the ledger {database.name}: {' '.join(str(error.orig).split())}")


def _format_on(connection: Connection, database: Database) -> str | None:
    # Tables first: a migration commits them together with the format, so any that we see here have a format below.
    tables = set(inspect(connection).get_table_names())
    found: str | None = connection.scalar(select(_VERSION.c.version_num)) if _VERSION.name in tables else None
    if found is None and tables - {_VERSION.name}:
        raise BadLedger(
            f"{database.name} holds another program's tables, and is not a ledger. "
            "It was left untouched: give Onceward a file, a database or a schema of its own"
        )
    if found is not None and found not in formats():
        raise BadLedger(
            f"the ledger {database.name} has format {found}, from a newer release than this one, which knows "
            f"formats up to {latest_format()}. It was left untouched: run the release that wrote it, or a later one"
        )
    return found

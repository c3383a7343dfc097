"""Brings a ledger up to this release's format, and refuses one that this release must not touch."""

import functools

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect
from sqlalchemy.engine import Connection
from sqlalchemy.exc import DBAPIError

from gateway import shipped
from gateway.db.database import BadLedger, Database


def _alembic() -> Config:
    config = Config()
    config.set_main_option("script_location", str(shipped.folder("migrations")).replace("%", "%%"))
    return config


@functools.cache
def _formats() -> list[str]:
    """Newest first."""
    return [script.revision for script in ScriptDirectory.from_config(_alembic()).walk_revisions()]


def latest_format() -> str:
    return _formats()[0]


def migrate(database: Database, *, check: bool = True) -> str | None:
    """Returns the earlier format, or None for a new ledger. `check` scans a file for corruption. Raises BadLedger."""
    database.prepare()
    try:
        if check:
            database.check()
        found = format_of(database)
        if found != latest_format():
            with database.migration_engine().begin() as connection:
                # Another replica may have migrated it while this one waited for the lock.
                found = _format_on(connection, database)
                config = _alembic()
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
    except DBAPIError as error:
        raise _cannot_open(database, error) from None
    return found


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
    tables = set(inspect(connection).get_table_names()) - {"alembic_version"}
    found = MigrationContext.configure(connection).get_current_revision()
    if found is None and tables:
        raise BadLedger(
            f"{database.name} holds another program's tables, and is not a ledger. "
            "It was left untouched: give Onceward a file, a database or a schema of its own"
        )
    if found is not None and found not in _formats():
        raise BadLedger(
            f"the ledger {database.name} has format {found}, from a newer release than this one, which knows "
            f"formats up to {latest_format()}. It was left untouched: run the release that wrote it, or a later one"
        )
    return found

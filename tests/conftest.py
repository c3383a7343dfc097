import contextlib
import gc
import logging
import os
import shutil

import hypothesis
import pytest

from gateway.db.ledger import database_at
from gateway.db.migrate import migrate
from tests.support.faults import connect, query
from tests.support.gateways import Gateways
from tests.support.upstream import ScriptedUpstream

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def state_folder(tmp_path_factory, monkeypatch):
    """No test reads or writes the state of the user who runs it."""
    home = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))
    return home / "onceward"


@pytest.fixture
async def upstream():
    async with ScriptedUpstream().serving() as serving:
        yield serving


def pytest_addoption(parser):
    parser.addoption("--postgres", action="store_true", help="Keep each test's ledger in a real PostgreSQL server.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--postgres", False):
        items[:] = [item for item in items if has_a_ledger(item) and not item.get_closest_marker("sqlite")]
    else:
        items[:] = [item for item in items if not item.get_closest_marker("postgres")]


def has_a_ledger(item):
    return item.get_closest_marker("postgres") or {"ledger_url", "postgres"} & set(item.fixturenames)


def pytest_collection_finish():
    # Otherwise each full collection walks through every imported module.
    gc.freeze()


@pytest.fixture(scope="session")
def postgres():
    from bench.postgres import PostgresServer

    with PostgresServer(fsync=False) as server:
        yield server


@pytest.fixture
def ledger_url(request, tmp_path):
    if request.config.getoption("--postgres", False):
        return request.getfixturevalue("postgres").new_schema()
    return f"sqlite:///{tmp_path}/ledger.db"


@pytest.fixture(scope="session")
def lay_out(request, tmp_path_factory):
    """Makes an untouched ledger a copy of one that was migrated, since migrating costs more than most tests do."""
    if request.config.getoption("--postgres", False):
        server = request.getfixturevalue("postgres")
        migrate(database_at(template := server.new_schema()))
        script = server.dump_schema(template)

        def copy_schema(url):
            if not query(url, "SELECT 1 FROM pg_class WHERE relnamespace = current_schema()::regnamespace LIMIT 1"):
                with connect(url) as connection:
                    connection.execute(script)

        return copy_schema

    template = tmp_path_factory.mktemp("template") / "ledger.db"
    migrate(database_at(f"sqlite:///{template}"))

    def copy_file(url):
        if not os.path.lexists(path := url.removeprefix("sqlite:///")):
            shutil.copy(template, path)

    return copy_file


@pytest.fixture
async def gateways(tmp_path, ledger_url, lay_out, upstream, caplog):
    caplog.set_level(logging.INFO, "onceward")
    async with contextlib.AsyncExitStack() as stack:
        yield Gateways(tmp_path, ledger_url, upstream.url, stack, lay_out)
    faults = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    ours = [record for record in faults if record.name == "onceward" or record.name.startswith("uvicorn")]
    assert not [(record.getMessage(), getattr(record, "fields", record.exc_info)) for record in ours]

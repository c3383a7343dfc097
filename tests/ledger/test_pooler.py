"""PostgreSQL behind a real PgBouncer, in transaction mode."""

import asyncio
import os
import shutil
import socket
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.support.client import until
from tests.support.commands import onceward
from tests.support.faults import connect, query

pytestmark = pytest.mark.postgres

_SETTINGS = """
[databases]
pooled = host=127.0.0.1 port={server} dbname={database} user=onceward
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
async def pooled(gateways, postgres):
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "this needs PgBouncer"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    file, database = Path(postgres.folder) / f"pgbouncer-{port}.ini", postgres.new_database().rpartition("/")[2]
    file.write_text(_SETTINGS.format(server=postgres.port, database=database, port=port))
    # PgBouncer will not run as root.
    with subprocess.Popen([program, "--quiet", file], user="postgres" if os.geteuid() == 0 else None) as process:
        try:
            await until(lambda: is_listening(port))
            gateways.ledger_url = f"postgresql://onceward@127.0.0.1:{port}/pooled"
            yield gateways.ledger_url
        finally:
            process.terminate()


async def test_replicas_migrate_and_serve_through_the_pooler(gateways, upstream, pooled):
    replicas = await asyncio.gather(gateways.spawn(), gateways.spawn())

    answers = []
    for batch in range(10):
        calls = (replicas[n % 2].call("pay", {"n": n // 2, "of": batch}, key=f"{batch} {n // 2}") for n in range(12))
        answers += await asyncio.gather(*calls)
    listings = [(await replicas[n % 2].api("GET", "/v1/operations")).status_code for n in range(60)]

    assert Counter(answer.verdict for answer in answers) == {"executed": 60, "replayed": 60}
    assert (upstream.count("pay"), set(listings)) == (60, {200})


async def test_commands_work_through_the_pooler_and_leave_its_sessions_usable(gateways, postgres, pooled, tmp_path):
    migrated = await onceward("ledger", "migrate", "--ledger", pooled)
    agent = await gateways.spawn()
    await agent.call("pay", key="before")

    commands = [("prune",), ("backup", tmp_path / "one"), ("backup", tmp_path / "two")]
    statuses = [(await onceward("ledger", *command, "--ledger", pooled)).exit_code for command in commands]
    after = [(await agent.call("pay", {"n": n})).verdict for n in range(10)]
    gateways.ledger_url = postgres.new_database()
    subprocess.run(["pg_restore", f"--dbname={gateways.ledger_url}", tmp_path / "two"], check=True)

    assert (migrated.exit_code, statuses, set(after)) == (0, [0, 0, 0], {"executed"})
    assert (await (await gateways.spawn()).call("pay", key="before")).verdict == "replayed"


async def test_backup_leaves_every_pooled_session_able_to_find_the_tables(pooled, tmp_path):
    await onceward("ledger", "migrate", "--ledger", pooled)
    # With the pool full, pg_dump's settings land on other sessions than its transaction, whose session is closed.
    with connect(pooled) as first, connect(pooled) as second, connect(pooled) as third:
        for statement in ("BEGIN", "COMMIT"):
            for connection in (first, second, third):
                connection.execute(statement)

    backup = await onceward("ledger", "backup", tmp_path / "copy", "--ledger", pooled)

    found = [query(pooled, "SELECT to_regclass('settings')::text") for _ in range(6)]
    assert (backup.exit_code, found) == (0, [[("settings",)]] * 6)

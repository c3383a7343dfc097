"""A real PostgreSQL server on loopback, in a folder of its own."""

import glob
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from typing import Self

import psycopg


def _programs() -> str:
    folders = [*sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), os.environ.get("PATH", "")]
    initdb = shutil.which("initdb", path=os.pathsep.join(folders))
    if initdb is None:
        raise RuntimeError("this needs PostgreSQL's server programs: initdb is not on the PATH")
    return os.path.dirname(os.path.realpath(initdb))


class PostgresServer:
    def __init__(self, *, fsync: bool = True, standby_of: "PostgresServer | None" = None) -> None:
        """Without `fsync` it suits brief tests: commits outlive a crash of the server only, and nothing is vacuumed."""
        self._primary = standby_of
        self._fsync = fsync
        self._programs = _programs()
        # PostgreSQL will not run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        self._numbers = itertools.count()
        # A start that another thread has begun must end before the last stop, or the server would be left running.
        self._busy = threading.RLock()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def __enter__(self) -> Self:
        self.folder = tempfile.mkdtemp(prefix="onceward-postgres-")
        try:
            if self._user:
                shutil.chown(self.folder, self._user)
            if self._primary:
                source = f"--dbname={self._primary.url('postgres')}"
                self._run("pg_basebackup", source, "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
            else:
                self._run("initdb", "--username=onceward", "--auth=trust", "--encoding=UTF8", "--no-sync")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._busy:
            if os.path.exists(f"{self.folder}/data/postmaster.pid"):
                self.stop()
            shutil.rmtree(self.folder)

    def _run(self, program: str, *arguments: str) -> None:
        command = [f"{self._programs}/{program}", f"--pgdata={self.folder}/data", *arguments]
        with self._busy:
            done = subprocess.run(
                command, user=self._user, cwd=self.folder, capture_output=True, text=True, check=False
            )
        if done.returncode:
            raise RuntimeError(f"{program} failed: {done.stdout}{done.stderr}")

    def start(self) -> None:
        options = f"-c listen_addresses=127.0.0.1 -c port={self.port} -c unix_socket_directories="
        options += "" if self._fsync else " -c fsync=off -c autovacuum=off"
        self._run("pg_ctl", "start", "--wait", f"--log={self.folder}/log", f"--options={options}")

    def stop(self) -> None:
        """As a crash would: with no checkpoint, and no goodbye to its clients."""
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def take_over(self, port: int) -> None:
        """Promotes this standby with what it has received, and moves it to the address of its stopped primary."""
        self._run("pg_ctl", "promote", "--wait")
        self._run("pg_ctl", "stop", "--wait", "--mode=fast")
        self.port = port
        self.start()

    def url(self, database: str) -> str:
        return f"postgresql://onceward@127.0.0.1:{self.port}/{database}"

    def new_schema(self) -> str:
        """A ledger's URL. Much quicker to make than a database."""
        name = f"ledger{next(self._numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{self.url('postgres')}?options=-csearch_path%3D{name}"

    def dump_schema(self, url: str) -> str:
        """SQL that makes this ledger's tables and rows again, in whichever schema it is run."""
        with psycopg.connect(url) as connection:
            (name,) = connection.execute("SELECT current_schema()").fetchall()[0]
        command = [f"{self._programs}/pg_dump", f"--schema={name}", "--inserts", "--no-owner", self.url("postgres")]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        preamble = ("\\", "SET ", "SELECT pg_catalog.set_config", "CREATE SCHEMA")
        return "\n".join(line.replace(f"{name}.", "") for line in lines if not line.startswith(preamble))

    def new_database(self) -> str:
        name = f"ledger{next(self._numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

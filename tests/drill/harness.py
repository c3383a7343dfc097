"""Runs `onceward drill` as a process of its own, forked from one that has done the imports."""

import asyncio
import json
import multiprocessing
import os
import sys
from multiprocessing.connection import wait
from pathlib import Path

AGENT = Path(__file__).with_name("agent.py")

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["gateway.cli.main", "gateway.tools.drill.runner", "pytest"])


def agent(*manner):
    return [sys.executable, "-I", "-S", AGENT, *manner]


def _main(folder, arguments, environment):
    import tempfile

    from gateway.cli.main import app

    os.chdir(folder)
    os.environ.update(environment)
    tempfile.tempdir = str(folder / "tmp")
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    app(arguments)


class Drill:
    def __init__(self, folder, options, command, **environment):
        self.folder = folder
        (folder / "tmp").mkdir(exist_ok=True)
        arguments = [str(it) for it in ("drill", "--yes", *options, "--", *command)]
        self.process = _FORKS.Process(target=_main, args=(folder, arguments, environment))

    def start(self):
        self.process.start()
        return self

    async def ended(self):
        try:
            await asyncio.to_thread(wait, [self.process.sentinel], 110)
        finally:
            if self.process.is_alive():
                self.process.kill()
        self.status = self.process.exitcode
        self.stdout, self.stderr = ((self.folder / name).read_text() for name in ("stdout", "stderr"))
        return self

    @property
    def report(self):
        assert self.stdout, self.stderr
        return json.loads(self.stdout)

    @property
    def trial(self):
        (only,) = self.report["trials"] or [self.report["clean"]]
        return only


async def drilled(folder, options, command, **environment):
    return await Drill(folder, options, command, **environment).start().ended()

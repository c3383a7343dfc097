import json
import subprocess
import sys

import pytest


@pytest.fixture
def benchmark(pytestconfig):
    """Runs a benchmark, which must pass, and gives the figures of each of its set-ups."""

    def figures(name, options):
        command = [sys.executable, "-m", f"bench.{name}", "--json", *options.split()]
        with subprocess.Popen(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE) as process:
            try:
                printed, _ = process.communicate()
            finally:
                # Not a kill: it has gateways, and perhaps a database, to stop.
                process.terminate()
        assert process.returncode == 0, printed.decode()
        return [setup["figures"] for setup in json.loads(printed)["setups"].values()]

    return figures

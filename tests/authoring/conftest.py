import os
import textwrap
from pathlib import Path

import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file into the folder that commands run in, and gives its name."""
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n"))
        return name

    return write


@pytest.fixture
def recordings(request):
    """The folder of public recordings of real agents and servers."""
    if "ONCEWARD_TRAJECTORIES" not in os.environ:
        pytest.fail("set ONCEWARD_TRAJECTORIES to the folder of the recordings", pytrace=False)
    return Path(request.config.invocation_params.dir, os.environ["ONCEWARD_TRAJECTORIES"])


@pytest.fixture
def tools(upstream):
    """What the upstream lists. A test fills it, and may change it."""
    listed = []

    async def list_them(seen):
        return seen.result({"tools": listed})

    upstream.always("tools/list", list_them)
    return listed

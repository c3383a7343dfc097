import json
import os

import pytest

from gateway.connect import gateways


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A user's home, with commands running in its folder `project`."""
    path = tmp_path / "home"
    (path / "project").mkdir(parents=True)
    for name in [
        name for name in os.environ if name.startswith(("XDG_", "CLAUDE", "CODEX", "GEMINI", "OPENCODE", "COPILOT"))
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.chdir(path / "project")
    yield path
    gateways.stop(gateways.personal_file())


@pytest.fixture
def write(home):
    """Writes a file in the home, from its text or from its servers."""

    def write(name, text=None, **servers):
        path = home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text or json.dumps({"mcpServers": servers}, indent=2))
        return path

    return write

"""Installs the real servers that the presets are for into .cache/, on first use."""

import json
import sys

from tests.external.conftest import cached, npm_install
from tests.external.programs import CHECKOUT, new_venv

NPM = {
    "@modelcontextprotocol/server-filesystem": "2026.8.31",
    "@modelcontextprotocol/server-memory": "2026.8.31",
    "@playwright/mcp": "0.0.86",
}
PYPI = ["mcp-server-fetch==2026.10.24", "mcp-server-git==2026.10.19", "mcp-server-time==2026.10.19"]


def node_server(program):
    return npm_install("npm-servers", json.dumps({"private": True, "dependencies": NPM})) / ".bin" / program


def python_server(program):
    recipe = f"{sys.version}\n{CHECKOUT}\n{PYPI}"
    return cached("python-servers", recipe, lambda folder: new_venv(folder, *PYPI)) / "bin" / program

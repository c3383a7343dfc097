"""Installs the real servers that the presets are for into .cache/, on first use."""

import json
import sys

from tests.external.conftest import cached, npm_install
from tests.external.programs import CHECKOUT, new_venv

NPM = {
    "@bytebase/dbhub": "2.1.0",
    "@modelcontextprotocol/server-filesystem": "2026.8.31",
    "@modelcontextprotocol/server-memory": "2026.8.31",
    "@playwright/mcp": "0.0.86",
    "@wonderwhy-er/desktop-commander": "0.3.5",
}
PYPI = ["mcp-server-fetch==2026.10.24", "mcp-server-git==2026.10.19", "mcp-server-time==2026.10.19"]
# These need the first major version of the SDK.
PYPI_ON_SDK_1 = ["mcp-server-sqlite==2025.4.25", "mcp-shell-server==1.1.14"]


def node_server(program):
    return npm_install("npm-servers", json.dumps({"private": True, "dependencies": NPM})) / ".bin" / program


def python_server(program):
    is_on_sdk_1 = any(pin.startswith(f"{program}==") for pin in PYPI_ON_SDK_1)
    name, pins = ("python-servers-sdk-1", PYPI_ON_SDK_1) if is_on_sdk_1 else ("python-servers", PYPI)
    return cached(name, f"{sys.version}\n{CHECKOUT}\n{pins}", lambda folder: new_venv(folder, *pins)) / "bin" / program

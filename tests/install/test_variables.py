"""A server is tried with the values that its client would fill in."""

import json

import pytest

from gateway.tools.clients.files import read_client_file
from gateway.tools.clients.launching import launch_of


@pytest.mark.parametrize(
    ("name", "written", "filled"),
    [
        (".mcp.json", "${SET} ${UNSET:-x} ${FROM_SETTINGS} $SET ${UNSET}", "set x settings $SET ?"),
        (".cursor/mcp.json", "${env:SET} ${workspaceFolderBasename}${/}", "set project/"),
        (".vscode/mcp.json", "${input:region} ${input:key}", "eu ?"),
        (".gemini/settings.json", "$SET ${SET} $FROM_FILE", "set set file"),
        ("opencode.json", "{env:SET} {file:key.txt} ${SET}", "set key ${SET}"),
        ("claude_desktop_config.json", "${SET}", "${SET}"),
    ],
)
def test_each_client_has_its_own_references(write, monkeypatch, name, written, filled):
    monkeypatch.setenv("SET", "set")
    write(".claude/settings.json", json.dumps({"env": {"FROM_SETTINGS": "settings"}}))
    write("project/.env", "FROM_FILE=file\nSET=loses")
    write("project/key.txt", "key\n")
    servers, inputs = {"a": {"command": "a", "args": [written]}}, [{"id": "region", "default": "eu"}]
    path = write(f"project/{name}", json.dumps({"mcpServers": servers, "inputs": inputs}))

    (entry,) = read_client_file(path).entries()

    assert launch_of(entry, lambda reference: "?").command == ("a", filled)

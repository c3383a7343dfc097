"""The clients that are known by name: where each keeps its servers, and how it reads them."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.tools.input_files import BadInput, read_json

_BRACED = r"\$\{(?P<inner>[^${}]+)\}"


@dataclass(frozen=True)
class ClientProgram:
    name: str
    project_files: tuple[str, ...] = ()
    references: str | None = _BRACED
    """What the client replaces in a value. The group `inner` or `bare` is its text, as in `NAME` or `input:key`."""
    merges: bool = False
    """Entries of one name in several of its files are merged field by field."""
    env_field: str = "env"
    headers_field: str = "headers"


CLAUDE_CODE = ClientProgram("Claude Code", (".mcp.json",), r"\$\{(?P<inner>\w+(?::-[^}]*)?)\}")
CLAUDE_DESKTOP = ClientProgram("Claude Desktop", references=None)
CURSOR = ClientProgram("Cursor", (".cursor/mcp.json",))
VS_CODE = ClientProgram("VS Code", (".vscode/mcp.json", ".vscode/settings.json"))
CODEX = ClientProgram("Codex", (".codex/config.toml",), None, merges=True, headers_field="http_headers")
GEMINI = ClientProgram("Gemini CLI", (".gemini/settings.json",), rf"{_BRACED}|\$(?P<bare>[A-Za-z_]\w*)")
OPENCODE = ClientProgram(
    "opencode",
    ("opencode.json", "opencode.jsonc", ".opencode/opencode.json", ".opencode/opencode.jsonc"),
    r"\{(?P<inner>(?:env|file):[^}]+)\}",
    merges=True,
    env_field="environment",
)
OTHER = ClientProgram("another client")
CLIENTS = (CLAUDE_CODE, CLAUDE_DESKTOP, CURSOR, VS_CODE, CODEX, GEMINI, OPENCODE)


def _folder(variable: str, otherwise: Path) -> Path:
    return Path(os.environ.get(variable) or otherwise)


def _claude_code_file() -> Path:
    return _folder("CLAUDE_CONFIG_DIR", Path.home()) / ".claude.json"


def claude_code_projects() -> JsonObject:
    """What Claude Code has noted of each folder that it has run in."""
    return as_object(_settings(_claude_code_file()).get("projects"))


def claude_code_settings(project: Path) -> list[JsonObject]:
    """The later ones win."""
    user = _folder("CLAUDE_CONFIG_DIR", Path.home() / ".claude") / "settings.json"
    return list(map(_settings, (user, project / ".claude/settings.json", project / ".claude/settings.local.json")))


def _settings(path: Path) -> JsonObject:
    try:
        return as_object(read_json(path))
    except BadInput:
        return {}


def user_files() -> Iterator[tuple[ClientProgram, Path]]:
    """Where the clients look for servers that all of the user's projects have. The files need not exist."""
    home, applications = Path.home(), platformdirs.user_config_path()
    yield CLAUDE_CODE, _claude_code_file()
    yield CLAUDE_DESKTOP, applications / "Claude/claude_desktop_config.json"
    yield CURSOR, home / ".cursor/mcp.json"
    editors = [applications / name / "User" for name in ("Code", "Code - Insiders", "VSCodium")]
    for user in (*editors, home / ".vscode-server/data/User"):
        for profile in (user, *sorted(user.glob("profiles/*"))):
            yield from ((VS_CODE, profile / name) for name in ("mcp.json", "settings.json"))
    yield VS_CODE, _folder("COPILOT_HOME", home / ".copilot") / "mcp-config.json"
    yield CODEX, _folder("CODEX_HOME", home / ".codex") / "config.toml"
    yield GEMINI, _folder("GEMINI_CLI_HOME", home) / ".gemini/settings.json"
    # opencode goes by XDG on macOS too.
    opencode = _folder("XDG_CONFIG_HOME", home / ".config") / "opencode"
    yield OPENCODE, opencode / "config.json"
    for folder in (opencode, home / ".opencode", _folder("OPENCODE_CONFIG_DIR", opencode)):
        yield from ((OPENCODE, folder / name) for name in ("opencode.json", "opencode.jsonc"))
    if named := os.environ.get("OPENCODE_CONFIG"):
        yield OPENCODE, Path(named)


def project_files(project: Path) -> Iterator[tuple[ClientProgram, Path]]:
    return ((client, project / name) for client in CLIENTS for name in client.project_files)


def by_place(path: Path) -> tuple[ClientProgram | None, Path | None]:
    """The client that reads a file, if its place or its name tells, and the project that it is for, if any."""
    for client, known in user_files():
        if os.path.realpath(known) == os.path.realpath(path):
            return client, None
    for client in CLIENTS:
        for name in sorted(client.project_files, key=len, reverse=True):
            if path.match(name):
                return client, path.parents[name.count("/")]
    return {".claude.json": CLAUDE_CODE, "claude_desktop_config.json": CLAUDE_DESKTOP}.get(path.name), None


def by_contents(values: JsonObject) -> ClientProgram:
    mcp = as_object(values.get("mcp"))
    servers = [as_object(server) for server in (*mcp.values(), *as_object(mcp.get("servers")).values())]
    if any(server.get("type") in ("local", "remote") for server in servers):
        return OPENCODE
    if "mcp_servers" in values:
        return CODEX
    fields = {name for server in as_object(values.get("mcpServers")).values() for name in as_object(server)}
    return GEMINI if any(re.fullmatch("httpUrl|(in|ex)cludeTools|trust", name) for name in fields) else OTHER

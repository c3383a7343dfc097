"""The config files of a user who has every client, each with the HTTP server `shop` and the stdio server `till`."""

import json
import sys
from pathlib import Path

SECRET = "hunter2"
APPLICATIONS = "Library/Application Support" if sys.platform == "darwin" else ".config"


def till(book, *tools, key=SECRET):
    script = Path(__file__).with_name("till.py")
    return {"command": sys.executable, "args": ["-S", str(script), str(book), *tools], "env": {"TILL_KEY": key}}


def every_config(project, url, book, timeout=60):
    """By path in the home, each file's text. The clients' environment must have SHOP_TOKEN."""
    local, milliseconds = till(book), {"timeout": timeout * 1000}

    def shop(reference, url_field="url", **more):
        return {url_field: url, "headers": {"Authorization": f"Bearer {reference}"}} | more

    def text(values):
        return json.dumps(values, indent=2)

    opencode = {"type": "local", "command": [local["command"], *local["args"]], "environment": local["env"]}
    return {
        ".claude.json": text(
            {
                "mcpServers": {"shop": shop("${SHOP_TOKEN}", type="http")},
                "projects": {str(project): {"mcpServers": {"till": {"type": "stdio"} | local}}},
            }
        ),
        f"{APPLICATIONS}/Claude/claude_desktop_config.json": text({"mcpServers": {"till": local}}),
        ".cursor/mcp.json": "\ufeff" + text({"mcpServers": {"shop": shop("${env:SHOP_TOKEN}")}}).replace("\n", "\r\n"),
        f"{APPLICATIONS}/Code/User/mcp.json": "// Mine\n"
        + text(
            {"servers": {"till": till(book, key="${input:key}")}, "inputs": [{"id": "key", "type": "promptString"}]}
        ),
        ".codex/config.toml": f"""\
# Mine
[mcp_servers.shop]
url = "{url}"  # the shop
bearer_token_env_var = "SHOP_TOKEN"

[mcp_servers.till]
command = "{local["command"]}"
args = {json.dumps(local["args"])}
required = true
startup_timeout_sec = 120
default_tools_approval_mode = "approve"

[mcp_servers.till.env]
TILL_KEY = "{SECRET}"
""",
        ".gemini/settings.json": text(
            {
                "security": {"auth": {"selectedType": "gemini-api-key"}},
                "mcpServers": {
                    "shop": shop("$SHOP_TOKEN", "httpUrl", excludeTools=["kiln"], **milliseconds),
                    "till": local,
                },
            }
        ),
        ".config/opencode/opencode.jsonc": "// Mine\n"
        + text(
            {
                "$schema": "https://opencode.ai/config.json",
                "mcp": {"shop": shop("{env:SHOP_TOKEN}", type="remote", **milliseconds), "till": opencode},
            }
        ),
    }

import socket

import pytest

from tests.agents.clients import ClaudeCode, Codex
from tests.agents.home import Home
from tests.agents.workshop import Workshop
from tests.support.asgi import serving


@pytest.fixture
async def home(tmp_path):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("real clients run only without a network: use `python -m tests.agents`", pytrace=False)
    async with Home(tmp_path / "home") as home:
        yield home


@pytest.fixture
async def workshop():
    workshop = Workshop()
    async with serving(workshop.app()) as workshop.url:
        yield workshop


@pytest.fixture(params=["claude", "claude-legacy", "codex"])
def client(request, home, workshop):
    """Claude Code speaks whichever revision the server does. Codex knows only an older one."""
    workshop.legacy = request.param == "claude-legacy"
    return Codex(home) if request.param == "codex" else ClaudeCode(home)


@pytest.fixture
async def gateway(home, workshop, gateways, client):
    """A gateway in front of the workshop, with only what `init` writes. The client's config names it."""
    await home.run("onceward", "init", workshop.url, "--name", "shop")
    arguments = ["-c", str(home.project / "onceward.yaml"), "--listen", "127.0.0.1:0"]
    gateway = await gateways.spawn(arguments=arguments, folder=home.project)
    client.add_server(f"{gateway.url}/mcp")
    return gateway

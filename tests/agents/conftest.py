import pytest

from bench.isolation import is_isolated
from tests.agents.clients import ClaudeCode, Codex
from tests.agents.home import Home
from tests.agents.workshop import Workshop
from tests.support.asgi import serving
from tests.support.commands import onceward


@pytest.fixture
async def home(tmp_path):
    if not is_isolated():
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
    file = home.project / "onceward.yaml"
    assert (await onceward("init", workshop.url, "--name", "shop", "-o", file)).exit_code == 0
    file.write_text(file.read_text().replace("127.0.0.1:8484", "127.0.0.1:0"))
    gateway = await gateways.start(file=file)
    client.add_server(f"{gateway.url}/mcp")
    return gateway

"""A real nginx between the gateway and its server, which answers with an error page after the write has been made."""

import asyncio
import contextlib
import shutil
import socket
import subprocess

import pytest

from tests.support.client import until
from tests.support.upstream import lose_reply

pytestmark = pytest.mark.external

CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    server {{
        listen 127.0.0.1:{port};
        location /mcp {{ proxy_pass {url}; proxy_read_timeout 1s; }}
        error_page 500 502 503 504 /50x.html;
        location = /50x.html {{ root html; {page} }}
    }}
}}
"""
PAGES = {
    "missing": "",
    "forbidden": "deny all;",
    "behind-a-password": "auth_basic pages; auth_basic_user_file nobody;",
    "in-json": """default_type application/json; return 400 '{"message": "Bad Request"}';""",
    "rate-limited": "add_header Retry-After 1 always; return 429;",
}


@contextlib.asynccontextmanager
async def nginx(folder, url, page):
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin") or pytest.fail("this test needs nginx")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(CONFIG.format(port=port, url=url, page=page))

    def listens():
        assert process.poll() is None, "nginx did not start: see its captured stderr"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            await until(listens)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            process.kill()


async def commit_then_hang(seen):
    seen.commit()
    await asyncio.Event().wait()


@pytest.mark.parametrize("session", [None, "s1"])
@pytest.mark.parametrize(("page", "fault"), [("missing", commit_then_hang), *((page, lose_reply) for page in PAGES)])
async def test_error_page_after_the_write_leaves_it_unknown(gateways, upstream, tmp_path, page, fault, session):
    upstream.always("pay", fault)
    async with nginx(tmp_path, upstream.url, PAGES[page]) as url:
        agent = await gateways.start(url=url)
        answers = [await agent.call("pay", key="k", session=session) for _ in range(3)]

    assert upstream.count("pay") == 1
    assert [(answer.status, answer.state) for answer in answers] == [(200, "unknown")] * 3

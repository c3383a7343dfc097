"""A company's proxy and CA, and what may be said of a write that fails on the way through them."""

import asyncio
import base64
import contextlib

import pytest
import uvloop
from yarl import URL

from gateway.config.config import HttpServer
from gateway.config.network import Network
from gateway.upstreams.http.transport import HttpTransport
from gateway.upstreams.transport import MaybeSent, NotSent
from tests.support.certificates import issue
from tests.upstreams.test_http import hang_up, post, serve, stack  # noqa: F401


class Proxy:
    """Goes only to loopback, whatever host it is asked for."""

    def __init__(self):
        self.heads, self.instead = [], None

    @contextlib.asynccontextmanager
    async def serving(self):
        async with await asyncio.start_server(self._serve, "127.0.0.1", 0) as listener:
            self.address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
            yield self

    async def _serve(self, reader, writer):
        with contextlib.closing(writer):
            self.heads.append(head := await reader.readuntil(b"\r\n\r\n"))
            if self.instead is not None:
                writer.write(self.instead)
                return
            method, target, _ = head.decode().split(" ", 2)
            port = URL(f"//{target}" if method == "CONNECT" else target).port
            from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n") if method == "CONNECT" else to_server.write(head)
            await asyncio.gather(_pipe(reader, to_server), _pipe(from_server, writer))


async def _pipe(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(65536):
            writer.write(data)


@pytest.fixture
async def proxy():
    async with Proxy().serving() as serving:
        yield serving


def transport_to(site, oauth=None, **environment):
    server = HttpServer(f"{site.url}/mcp", {}, oauth, None, 4000, Network.from_environment(environment))
    return contextlib.aclosing(HttpTransport(server, 60_000))


def refusal(status):
    return b"HTTP/1.1 %d No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status


async def test_server_and_token_endpoint_are_reached_by_tunnel_under_the_company_s_ca(serve, proxy, tmp_path):  # noqa: F811
    ca, *pair = issue(tmp_path)
    site = await serve(*pair)
    environment = {"HTTPS_PROXY": f"http://me:p%40ss@{proxy.address}", "NODE_EXTRA_CA_CERTS": str(ca)}

    async def use():
        async with transport_to(site, site.credentials(), **environment) as transport:
            assert [await post(transport), await post(transport)] == [200, 200]
            site.script["/mcp"].append(hang_up)
            with pytest.raises(MaybeSent):
                await post(transport)

    # On the event loop that a gateway has.
    await asyncio.to_thread(uvloop.run, use())

    assert site.calls == ["Bearer token-1"] * 3
    assert [it.startswith(b"CONNECT") and base64.b64encode(b"me:p@ss") in it for it in proxy.heads] == [True] * 2
    assert b"token-1" not in b"".join(proxy.heads)


@pytest.mark.parametrize(
    ("instead", "cause"),
    [
        (refusal(407), "HTTP 407"),
        (refusal(502), "HTTP 502"),
        (b"", "no connection"),
        (b"what\r\n\r\n", "no connection"),
    ],
)
async def test_tunnel_that_fails_has_sent_nothing(serve, proxy, tmp_path, instead, cause):  # noqa: F811
    site, proxy.instead = await serve(*issue(tmp_path)[1:]), instead
    async with transport_to(site, https_proxy=f"me:hush@{proxy.address}") as transport:
        with pytest.raises(NotSent, match=cause) as raised:
            await post(transport)
    assert "hush" not in str(raised.value)


async def test_plain_write_is_in_doubt_only_once_the_proxy_has_had_it(gateways, upstream, proxy):
    agent = await gateways.start(upstream="default: once", environment={"HTTP_PROXY": proxy.address})
    proxy.instead = refusal(407)
    unsent = await agent.call("charge")
    assert (unsent.verdict, "proxy wants a user" in unsent.text) == ("upstream_unavailable", True)

    proxy.instead = refusal(502)
    assert [(await agent.call("ship")).verdict for _ in range(2)] == ["outcome_unknown"] * 2
    proxy.instead = None
    assert (await agent.call("charge")).verdict == "executed"
    assert (proxy.heads[-1].startswith(f"POST {upstream.url} ".encode()), upstream.count("charge")) == (True, 1)


@pytest.mark.parametrize(
    ("environment", "url", "proxy"),
    [
        ("HTTP_PROXY=p:1", "http://a.example", "http://p:1"),
        ("HTTP_PROXY=p:1", "https://a.example", None),
        ("HTTPS_PROXY=p:1 https_proxy=https://q:2", "https://a.example", "https://q:2"),
        ("ALL_PROXY=http://p:1", "https://a.example", "http://p:1"),
        ("ALL_PROXY=socks5://p:1", "https://a.example", None),
        ("HTTP_PROXY=p:1 NO_PROXY=b,.Example", "http://a.example", None),
        ("HTTP_PROXY=p:1 NO_PROXY=*.example", "http://a.example", None),
        ("HTTP_PROXY=p:1 NO_PROXY=ample,.", "http://a.example", "http://p:1"),
        ("HTTP_PROXY=p:1 NO_PROXY=a.example:81", "http://a.example", "http://p:1"),
        ("HTTP_PROXY=p:1 NO_PROXY=a.example:81", "http://a.example:81", None),
        ("HTTP_PROXY=p:1 NO_PROXY=192.0.2.0/24", "http://192.0.2.7", None),
        ("HTTP_PROXY=p:1 NO_PROXY=[2001:db8::1]", "http://[2001:db8::1]:81", None),
        ("HTTP_PROXY=p:1 NO_PROXY=*", "http://a.example", None),
        ("HTTP_PROXY=p:1", "http://localhost:81", None),
        ("HTTP_PROXY=localhost:1 NO_PROXY=localhost", "http://127.0.0.1:81", None),
    ],
)
def test_proxy_is_chosen_as_other_clients_choose_it(environment, url, proxy):
    network = Network.from_environment(dict(pair.split("=") for pair in environment.split()))
    assert network.proxy_for(URL(url)) == (proxy and URL(proxy))


@pytest.mark.parametrize("named", ["socks5://me:hush@p:1", "http://me:hush@p:port"])
def test_proxy_that_cannot_be_used_is_not_gone_around(named):
    with pytest.raises(ValueError, match=r"^HTTPS_PROXY is not [^@]*$"):
        Network.from_environment({"HTTPS_PROXY": named}).proxy_for(URL("https://a.example"))

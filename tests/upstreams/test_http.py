"""An HTTP upstream behind a private CA, or one that wants an OAuth token."""

import asyncio
import base64
import contextlib
import json
import socket
import ssl
import traceback

import pytest
from aiohttp import web

from gateway.config.config import ClientCredentials, HttpServer
from gateway.upstreams.http.transport import HttpTransport
from gateway.upstreams.oauth.client_credentials import Tokens
from gateway.upstreams.transport import NotSent
from tests.support.certificates import issue
from tests.support.upstream import Gate

SECRET = "hush:hush+1"


class Site:
    """A token endpoint and an MCP endpoint on one socket. Each answers from its script first."""

    def __init__(self):
        self.grants, self.calls, self.script = [], [], {"/token": [], "/mcp": []}
        self.token_fields = {"token_type": "Bearer", "expires_in": 3600}

    async def handle(self, request):
        if request.path == "/token":
            self.grants.append((request.headers.get("authorization"), dict(await request.post())))
        else:
            self.calls.append(request.headers.get("authorization"))
        script = self.script.get(request.path)
        return await (script.pop(0) if script else self.answer)(request)

    async def answer(self, request):
        granted = {"access_token": f"token-{len(self.grants)}"} | self.token_fields
        return web.json_response(granted if request.path == "/token" else {})

    def credentials(self, scope=None, resource=None, audience=None):
        return ClientCredentials(f"{self.url}/token", "the gateway", SECRET, scope, resource, audience)


def reply(status, body="", **options):
    async def behaviour(request):
        return web.Response(status=status, text=body if isinstance(body, str) else json.dumps(body), **options)

    return behaviour


async def hang_up(request):
    request.transport.abort()
    return web.Response()


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    async def start(cert=None, key=None):
        site, app, context = Site(), web.Application(), None
        if cert:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(cert, key)
        app.router.add_route("*", "/{path:.*}", site.handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
        site.url = f"{'https' if cert else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
        return site

    return start


@pytest.fixture
async def site(serve):
    return await serve()


@pytest.fixture
def connect(stack):
    def transport(url, *, oauth=None, ca=None, timeout=60_000):
        made = HttpTransport(HttpServer(f"{url}/mcp", {}, oauth, ca, 4000), timeout)
        stack.push_async_callback(made.aclose)
        return made

    return transport


async def post(transport):
    response = await transport.send("ann", "POST", {}, b"{}")
    while await response.chunk():
        pass
    return response.status


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_private_ca_is_trusted_for_the_server_and_its_token_endpoint(serve, connect, tmp_path, host):
    ca, cert, key = issue(tmp_path)
    site = await serve(cert, key)

    assert await post(connect(site.url.replace("127.0.0.1", host), ca=ca, oauth=site.credentials())) == 200
    assert site.calls == ["Bearer token-1"]


@pytest.mark.parametrize("trusted", ["another CA", "the system's"])
async def test_nothing_is_sent_to_a_server_that_the_ca_did_not_sign(serve, connect, tmp_path, trusted):
    site = await serve(*issue(tmp_path)[1:])
    ca = issue(tmp_path / "other")[0] if trusted == "another CA" else None

    with pytest.raises(NotSent, match="certificate is not trusted"):
        await post(connect(site.url, ca=ca))
    with pytest.raises(NotSent, match="no TLS connection could be made to the token endpoint"):
        await post(connect(site.url, ca=ca, oauth=site.credentials()))
    assert (site.calls, site.grants) == ([], [])


async def test_public_authority_may_sign_for_the_token_endpoint_only(serve, connect, tmp_path, monkeypatch):
    (private, *private_pair), (public, *public_pair) = issue(tmp_path / "private"), issue(tmp_path / "public")
    monkeypatch.setenv("SSL_CERT_FILE", str(public))
    server, issuer = await serve(*private_pair), await serve(*public_pair)

    assert await post(connect(server.url, ca=private, oauth=issuer.credentials())) == 200
    with pytest.raises(NotSent, match="certificate is not trusted"):
        await post(connect(issuer.url, ca=private))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "no PEM certificate"), (b"\xff\x00 not PEM", "no PEM certificate"), (None, "cannot be read")],
)
async def test_bad_ca_file_is_named_as_the_cause_until_it_is_mended(serve, connect, tmp_path, content, cause):
    ca, cert, key = issue(tmp_path)
    site, file = await serve(cert, key), tmp_path / "given.pem"
    if content is not None:
        file.write_bytes(content)
    transport = connect(site.url, ca=file)

    with pytest.raises(NotSent, match=f"its ca setting .*{cause}"):
        await post(transport)
    file.write_bytes(ca.read_bytes())
    assert await post(transport) == 200


async def test_calls_share_one_token_from_one_well_formed_grant(site, connect):
    transport = connect(site.url, oauth=site.credentials("read write", "https://shop.example/mcp", "shop-api"))
    await asyncio.gather(*(post(transport) for _ in range(20)))
    await post(transport)

    basic = "Basic " + base64.b64encode(b"the+gateway:hush%3Ahush%2B1").decode()
    form = {"grant_type": "client_credentials", "scope": "read write", "resource": "https://shop.example/mcp"}
    assert site.grants == [(basic, form | {"audience": "shop-api"})]
    assert site.calls == ["Bearer token-1"] * 21


async def test_secret_goes_in_the_form_once_the_endpoint_has_refused_basic(site, connect):
    site.script["/token"].append(reply(401, {"error": "invalid_client"}))
    site.token_fields["expires_in"] = 0
    transport = connect(site.url, oauth=site.credentials())

    assert [await post(transport), await post(transport)] == [200, 200]
    form = {"grant_type": "client_credentials", "client_id": "the gateway", "client_secret": SECRET}
    assert site.grants[1:] == [(None, form)] * 2


@pytest.mark.parametrize(("expires_in", "kept"), [(3600, 3570), ("3600", 3570), (10.0, 5), (None, 270)])
async def test_token_is_renewed_shortly_before_it_expires(site, expires_in, kept):
    site.token_fields["expires_in"], now = expires_in, 0
    tokens = Tokens(site.credentials(), HttpServer(site.url, {}, None, None, 4000), 30, lambda: now)
    first = await tokens.get()
    now = kept - 1
    assert await tokens.get() is first
    now = kept
    assert (await tokens.get()).authorization == "Bearer token-2"


async def test_late_401_does_not_drop_a_newer_token(site, connect):
    slow = Gate(reply(401))
    site.script["/mcp"] += [slow, reply(401)]
    transport = connect(site.url, oauth=site.credentials())
    late = asyncio.create_task(post(transport))
    await slow.reached.wait()
    assert [await post(transport), await post(transport)] == [401, 200]
    slow.open()

    assert [await late, await post(transport)] == [401, 200]
    assert site.calls == ["Bearer token-1"] * 2 + ["Bearer token-2"] * 2


async def test_caller_that_leaves_does_not_end_the_fetch_for_the_others(site, connect):
    site.script["/token"].append(gate := Gate(site.answer))
    transport = connect(site.url, oauth=site.credentials())
    leaves, stays = (asyncio.create_task(post(transport)) for _ in range(2))
    await gate.reached.wait()
    leaves.cancel()
    await asyncio.wait([leaves])
    gate.open()

    assert await stays == 200
    assert (len(site.grants), site.calls) == (1, ["Bearer token-1"])


async def test_closing_during_a_fetch_is_not_sent(site, connect):
    site.script["/token"].append(gate := Gate(site.answer))
    transport = connect(site.url, oauth=site.credentials())
    waiting = asyncio.create_task(post(transport))
    await gate.reached.wait()
    await transport.aclose()

    with pytest.raises(NotSent, match="closing"):
        await waiting


FAILURES = {
    "refused": (reply(400, {"error": "invalid_scope", "error_description": SECRET}), r"HTTP 400 \(invalid_scope\)$"),
    "echo": (reply(500, {"error": SECRET}), "HTTP 500$"),
    "redirect": (reply(307, headers={"location": "/elsewhere"}), "HTTP 307$"),
    "cut": (hang_up, "connection to the token endpoint failed"),
    "not JSON": (reply(200, f"<p>{SECRET}"), "no bearer token"),
    "not bearer": (reply(200, {"access_token": SECRET, "token_type": "DPoP"}), "no bearer token"),
    "two lines": (reply(200, {"access_token": f"{SECRET}\r\nx: y"}), "no bearer token"),
    "huge": (reply(200, {"access_token": "a" * 300_000}), "no bearer token"),
}


@pytest.mark.parametrize("failure", FAILURES)
async def test_failure_to_get_a_token_is_shared_holds_no_secret_and_is_not_kept(site, connect, failure):
    behaviour, cause = FAILURES[failure]
    site.script["/token"].append(behaviour)
    transport = connect(site.url, oauth=site.credentials())

    for error in await asyncio.gather(post(transport), post(transport), return_exceptions=True):
        with pytest.raises(NotSent, match=cause):
            raise error
        assert "hush" not in "".join(traceback.format_exception(error))
    assert (len(site.grants), site.calls) == (1, [])
    assert await post(transport) == 200


async def test_silent_token_endpoint_is_not_sent(site, connect):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        oauth = ClientCredentials(f"http://127.0.0.1:{silent.getsockname()[1]}/token", "id", SECRET, None, None)
        with pytest.raises(NotSent, match="did not answer in time"):
            await post(connect(site.url, oauth=oauth, timeout=200))
    assert site.calls == []


async def test_write_that_meets_a_bad_secret_or_a_revoked_token_happens_once_on_retry(gateways, upstream, site, caplog):
    gateway = await gateways.start(
        upstream=f"oauth: {{token_url: '{site.url}/token', client_id: id, client_secret: '{SECRET}'}}"
    )
    site.script["/token"] += [reply(401, {"error": "invalid_client"})] * 2
    upstream.next("charge", reply(401, headers={"www-authenticate": 'Bearer error="invalid_token"'}))

    answers = [await gateway.call("charge", key="order-1") for _ in range(4)]

    assert [answer.verdict for answer in answers] == [*["upstream_unavailable"] * 2, "executed", "replayed"]
    assert "invalid_client" in answers[0].text
    sent = [seen.headers["authorization"] for seen in upstream.requests("charge")]
    assert (sent, upstream.count("charge")) == (["Bearer token-3", "Bearer token-4"], 1)
    shown = str([vars(record) for record in caplog.records] + [answer.response.text for answer in answers])
    assert "hush" not in shown and "token-3" not in shown

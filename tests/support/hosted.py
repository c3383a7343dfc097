"""A hosted shop and its OAuth server, on the official SDK. Refresh tokens rotate, and a reused one ends them all."""

import asyncio
import contextlib
import json
import secrets
import socket
import time
from types import SimpleNamespace

import httpx
from mcp.server import MCPServer
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.shared.auth import OAuthToken
from starlette.responses import HTMLResponse, RedirectResponse

from tests.support.asgi import serving

LOGIN_PAGE = '<form method="post"><label>User <input name="user"></label><button>Allow</button></form>'


class Issuer:
    def __init__(self):
        self.clients, self.asked, self.codes, self.access, self.refresh = {}, {}, {}, {}, {}
        self.lifetime = 3600
        self.refreshed, self.reused, self.issued = [], [], []
        self.before_refresh = None

    def expire(self):
        """Ends the access tokens, sooner than their holders were told."""
        self.access.clear()

    def revoke(self):
        self.access.clear()
        self.refresh.clear()

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        self.asked[name := secrets.token_hex(8)] = client, params
        return f"/login?request={name}"

    async def login(self, request):
        if request.method == "GET":
            return HTMLResponse(LOGIN_PAGE)
        (client, params), user = self.asked.pop(request.query_params["request"]), (await request.form())["user"]
        code = secrets.token_hex(16)
        given = params.model_dump(exclude={"state", "scopes"}) | {"scopes": params.scopes or [], "subject": user}
        self.codes[code] = AuthorizationCode(
            code=code, client_id=client.client_id, expires_at=time.time() + 600, **given
        )
        answer = {"code": code} if user else {"error": "access_denied"}
        return RedirectResponse(construct_redirect_uri(str(params.redirect_uri), state=params.state, **answer), 303)

    async def load_authorization_code(self, client, code):
        return self.codes.get(code)

    async def exchange_authorization_code(self, client, code):
        return self._issue(self.codes.pop(code.code))

    async def load_refresh_token(self, client, token):
        if token not in self.refresh:
            self.reused.append(token)
            self.revoke()
        return self.refresh.get(token)

    async def exchange_refresh_token(self, client, token, scopes):
        del self.refresh[token.token]
        self.refreshed.append(token.subject)
        if self.before_refresh:
            await self.before_refresh()
        return self._issue(token)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def revoke_token(self, token):
        self.revoke()

    def _issue(self, grant):
        access, refresh = f"access-{secrets.token_hex(12)}", f"refresh-{secrets.token_hex(12)}"
        facts = grant.model_dump(include={"client_id", "scopes", "resource", "subject"})
        self.access[access] = AccessToken(token=access, expires_at=int(time.time() + self.lifetime + 1), **facts)
        self.refresh[refresh] = RefreshToken(token=refresh, **facts)
        self.issued += [access, refresh]
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=self.lifetime)


class Hosted:
    def __init__(self):
        self.issuer = Issuer()
        self.url = None
        self.books = []
        """Each effect, and each look at them, as (tool, user, order)."""
        self.arrived = []
        """Each tools/call that reached the socket, whatever its token was."""
        self.intercept = None
        """Given each request's path and message. It may return an ASGI response in place of the server's."""

    def sent(self, tool):
        return [call["arguments"] for call in self.arrived if call["name"] == tool]

    def _app(self, origin, *, registers, sse):
        auth = AuthSettings(
            issuer_url=origin,
            resource_server_url=self.url,
            validate_token_resource=True,
            required_scopes=["shop"],
            client_registration_options=ClientRegistrationOptions(enabled=registers, default_scopes=["shop"]),
            revocation_options=RevocationOptions(enabled=True),
        )
        server = MCPServer("shop", auth_server_provider=self.issuer, auth=auth, log_level="WARNING")
        server.custom_route("/login", ["GET", "POST"])(self.issuer.login)

        def note(tool, order):
            self.books.append((tool, get_access_token().subject, order))
            return f"{tool} {order} for {get_access_token().subject}"

        @server.tool()
        async def charge(order: int) -> str:
            return note("charge", order)

        @server.tool()
        async def refund(order: int) -> str:
            return note("refund", order)

        @server.tool()
        async def get_order(order: int) -> dict[str, bool]:
            note("get_order", order)
            return {"charged": ("charge", get_access_token().subject, order) in self.books}

        return server.sse_app() if sse else server.streamable_http_app()

    @contextlib.asynccontextmanager
    async def serving(self, *, registers=True, sse=False):
        inner = SimpleNamespace()

        async def app(scope, receive, send):
            if scope["type"] != "http":
                return await inner.app(scope, receive, send)
            first = [await receive()]
            while first[-1].get("more_body"):
                first.append(await receive())
            body = b"".join(part.get("body", b"") for part in first)
            message = json.loads(body) if body.startswith(b"{") else {}
            if message.get("method") == "tools/call":
                self.arrived.append(message["params"])

            async def again():
                return first.pop(0) if first else await receive()

            instead = self.intercept and self.intercept(scope["path"], message)
            return await (instead or inner.app)(scope, again, send)

        listener = socket.create_server(("127.0.0.1", 0))
        self.origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.url = f"{self.origin}/{'sse' if sse else 'mcp'}"
        inner.app = self._app(self.origin, registers=registers, sse=sse)
        async with serving(app, listener=listener):
            yield self


def new_browser():
    return httpx.AsyncClient(follow_redirects=True, trust_env=False, verify=False, timeout=60)


async def allow(url, user, browser=None):
    """What a person does with a URL that leads to the issuer's page. Gives the page at which they end."""
    async with contextlib.nullcontext(browser) if browser else new_browser() as browser:
        page = await browser.get(url)
        return await browser.post(page.url, data={"user": user}) if page.url.path == "/login" else page


def browser_of(user):
    """Stands in for `webbrowser.open`."""
    return lambda url: asyncio.run(allow(url, user))

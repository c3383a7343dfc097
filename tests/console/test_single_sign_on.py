"""What single sign-on refuses, with a provider that answers as each test says. The browser test has a real one."""

import os
import time

import httpx
import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec

from tests.auth.test_jwts import issuer  # noqa: F401
from tests.console.visitor import Visitor
from tests.support.client import until
from tests.support.upstream import ScriptedUpstream


class Provider:
    def __init__(self, signer, server):
        self.signer, self.id_token, self.userinfo = signer, None, {"sub": "ann"}
        self.keys_url, self.url = f"{signer.url}/keys", server.url.removesuffix("/mcp")
        signer.url = self.url

    def section(self, more="approvers: approvers, operators: [ops]", secret="s3cret"):
        return f"sso: {{issuer: '{self.url}', client_id: console, client_secret: {secret}, {more}}}\n"

    async def answer(self, request):
        endpoints = {f"{name}_endpoint": f"{self.url}/{name}" for name in ("authorization", "token", "userinfo")}
        answers = {"/token": {"id_token": self.id_token, "access_token": "a"}, "/userinfo": self.userinfo}
        return web.json_response(answers.get(request.path, {"issuer": self.url, "jwks_uri": self.keys_url} | endpoints))

    async def authorize(self, visitor, next_page="/console/runs", **claims):
        """Begins a sign-in, and gives the address to which the provider would send the browser back."""
        asked = httpx.URL(
            (await visitor.http.get("/console/sso", params={"next": next_page})).headers["location"]
        ).params
        usual = {"aud": "console", "nonce": asked["nonce"], "groups": ["approvers"]}
        self.id_token = self.signer.token(**usual | claims)
        return f"/console/sso/callback?code=c&state={asked['state']}"

    async def sign_in(self, visitor, **claims):
        visitor.http.cookies.clear()
        return await visitor.open(await self.authorize(visitor, **claims))


@pytest.fixture
async def provider(issuer):  # noqa: F811
    server = ScriptedUpstream()

    async def handle(request):
        return await provider.answer(request)

    server._handle = handle
    async with server.serving():
        yield (provider := Provider(issuer, server))


async def test_id_token_must_be_the_providers_and_for_this_sign_in(gateways, provider):
    visitor = Visitor(await gateways.start(top=provider.section()))
    for said, claims in [
        ("another sign-in", {"nonce": "other"}),
        ("another sign-in", {"nonce": None}),
        ("another sign-in", {"azp": "other", "aud": ["console", "other"]}),
        ("another audience", {"aud": "other"}),
        ("another issuer", {"iss": "https://elsewhere.example"}),
        ("expired", {"exp": time.time() - 1}),
        ("none of the issuer's keys", {"key": ec.generate_private_key(ec.SECP256R1())}),
        ("someone else", {"subject": "bob"}),
        ("no approver", {"groups": ["Approvers", "staff"]}),
        ("no approver", {"groups": "not approvers"}),
    ]:
        page = await provider.sign_in(visitor, **claims)
        assert (claims, page.status, said in page.text, await visitor.is_signed_in()) == (claims, 403, True, False)


async def test_sign_in_ends_on_any_replica_but_only_in_the_browser_that_began_it(gateways, provider):
    visitor, other = [Visitor(await gateways.start(top=provider.section())) for _ in range(2)]
    await provider.authorize(other)
    way_back = await provider.authorize(visitor, "//elsewhere.example")

    assert [(await other.open(way_back)).status, (await visitor.open(f"{way_back}0")).status] == [403, 403]
    other.http.cookies = visitor.http.cookies
    page = await other.open(way_back)

    assert (page.response.url.path, await other.is_signed_in()) == ("/console", True)
    assert (await other.open(way_back)).status == 403


async def test_role_and_name_come_from_the_claims_or_from_a_principal(gateways, provider):
    people = "principals: {lead: {subject: lead@example.com, role: operator}}"
    more = "roles_claim: realm.roles, approvers: approvers, operators: ops"
    visitor = Visitor(await gateways.start(top=provider.section(more) + people))
    approver = {"realm": {"roles": ["approvers"]}}
    for shown, claims in [
        ("sso:ann approver", approver),
        ("sso:ann operator", {"realm": {"roles": ["approvers", "ops"]}}),
        ("lead operator", {"email": "lead@example.com", "email_verified": True}),
        ("sso:ann approver", approver | {"email": "lead@example.com", "email_verified": False}),
    ]:
        assert shown in (await provider.sign_in(visitor, **claims)).text


async def test_sign_in_ends_with_its_time_its_group_or_the_clients_secret(gateways, provider):
    agent = await gateways.start(top=provider.section())
    visitor = Visitor(agent)

    async def reload(top):
        before = agent.gateway.config
        os.replace(gateways.write_config(top=top), agent.file)
        await until(lambda: agent.gateway.config is not before)

    for end in (
        lambda: until(lambda: gateways.clock.skip("61m") or True),
        lambda: reload(provider.section(secret="rotated")),
        lambda: reload(provider.section("approvers: others", secret="rotated")),
    ):
        assert "Sign out" in (await provider.sign_in(visitor)).text
        await end()
        assert not await visitor.is_signed_in()


async def test_wrong_issuer_is_named(gateways, provider):
    visitor = Visitor(await gateways.start(top=provider.section().replace(provider.url, f"{provider.url}/")))
    page = await visitor.open("/console/sso")
    assert (page.status, "final slash" in page.text) == (503, True)


async def test_persons_token_calls_no_tool_even_where_any_subject_may(gateways, upstream, provider):
    signer = provider.signer
    agent = await gateways.start(top=signer.section() + provider.section() + "principals: {bot: {subject: svc}}")
    of_people = [signer.token(groups=["approvers"]), signer.token(azp="console"), signer.token("svc", groups="ops")]

    assert [(await agent.call("pay", token=token)).status for token in of_people] == [403] * 3
    assert (await agent.api("GET", "/v1/approvals", token=of_people[0])).status_code == 403
    assert ((await agent.call("pay", token=signer.token())).verdict, upstream.count("pay")) == ("executed", 1)

"""JWTs from a real issuer on loopback."""

import os
import time

import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.client import until
from tests.support.upstream import ScriptedUpstream

AUDIENCE = "https://gateway.example/mcp"


class Issuer:
    def __init__(self, url):
        self.url = url
        self.keys = {}
        self.up = True
        self.rotate()

    def rotate(self):
        self.keys[f"k{len(self.keys)}"] = ec.generate_private_key(ec.SECP256R1())

    def token(self, subject="ann", key=None, **changes):
        kid = list(self.keys)[-1]
        claims = {"iss": self.url, "aud": AUDIENCE, "sub": subject, "exp": time.time() + 600} | changes
        claims = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(claims, key or self.keys[kid], "ES256", {"kid": kid})

    def section(self, more="tools: '*'"):
        return f"jwt: {{issuer: '{self.url}', audience: '{AUDIENCE}', {more}}}\n"

    async def answer(self, seen):
        if not self.up:
            return web.Response(status=503)
        if seen.request.path.endswith("/.well-known/openid-configuration"):
            return web.json_response({"issuer": self.url, "jwks_uri": f"{self.url}/keys"})
        publish = jwt.algorithms.ECAlgorithm.to_jwk
        return web.json_response(
            {"keys": [publish(key.public_key(), True) | {"kid": kid} for kid, key in self.keys.items()]}
        )


@pytest.fixture
async def issuer(monkeypatch):
    monkeypatch.setattr("gateway.auth.jwts._REFETCH_SECONDS", 0)
    async with ScriptedUpstream().serving() as server:
        issuer = Issuer(server.url.replace("/mcp", "/realm"))
        server.always("GET", issuer.answer)
        yield issuer


async def test_only_a_sound_token_gets_in_and_none_goes_upstream(gateways, upstream, issuer):
    agent = await gateways.start(top=issuer.section())
    claims = jwt.decode(issuer.token(), options={"verify_signature": False})
    bad = {
        "expired": issuer.token(exp=time.time() - 1),
        "not valid yet": issuer.token(nbf=time.time() + 600),
        "another audience": issuer.token(aud="https://elsewhere.example"),
        "another issuer": issuer.token(iss="https://elsewhere.example"),
        "lacks one of the claims": issuer.token(exp=None),
        "claim sub": issuer.token(subject=None),
        "none of the issuer's keys": issuer.token(key=ec.generate_private_key(ec.SECP256R1())),
        "not signed": jwt.encode(claims, None, "none"),
        "public-key algorithm": jwt.encode(claims, "s" * 32, "HS256", {"kid": "k0"}),
        "malformed": "a.b.c",
    }

    for cause, token in bad.items():
        answer = await agent.call("pay", token=token)
        assert (cause, answer.status, cause in answer.error["message"]) == (cause, 401, True)
    good = await agent.call("pay", token=issuer.token())

    assert (await agent.operation(good.operation))["principal"] == "jwt:ann"
    assert ["authorization" in seen.headers for seen in upstream.seen] == [False]


async def test_new_key_is_fetched_and_known_ones_outlast_the_issuers_outage(gateways, issuer):
    agent = await gateways.start(top=issuer.section())
    issuer.up = False
    statuses = [(await agent.call("pay", token=issuer.token())).status]
    for issuer.up, rotate in ((True, False), (True, True), (False, False)):
        issuer.rotate() if rotate else None
        statuses.append((await agent.call("pay", token=issuer.token())).status)
    assert statuses == [503, 200, 200, 200]


async def test_keys_outlast_an_edit_that_is_made_while_the_issuer_is_down(gateways, issuer):
    agent = await gateways.start(top=issuer.section())
    await agent.call("pay", token=issuer.token())
    issuer.up, before = False, agent.gateway.config

    os.replace(gateways.write_config("pay: deny", top=issuer.section()), agent.file)
    await until(lambda: agent.gateway.config is not before)

    assert (await agent.call("pay", token=issuer.token())).verdict == "denied"


async def test_metadata_names_the_gateway_and_not_the_upstream(gateways, issuer):
    agent = await gateways.start(top=issuer.section())
    behind_a_proxy = await gateways.start(top=issuer.section() + "public_url: https://gateway.example/")
    path = "/.well-known/oauth-protected-resource/mcp/shop"

    challenge = (await agent.call("pay", path="/mcp/shop")).response.headers["www-authenticate"]
    direct, proxied = [(await gateway.http.get(path)).json() for gateway in (agent, behind_a_proxy)]

    assert challenge == f'Bearer resource_metadata="{agent.url}{path}"'
    assert (direct["resource"], direct["authorization_servers"]) == (f"{agent.url}/mcp/shop", [issuer.url])
    assert proxied["resource"] == "https://gateway.example/mcp/shop"


async def test_token_pins_its_run_so_that_another_name_buys_no_budget(gateways, issuer):
    agent = await gateways.start(top=issuer.section() + "budgets: {run: {writes: 1}}")
    token = issuer.token(onceward_run="job-1")
    await agent.call("pay", run="unpinned", token=issuer.token())

    answers = [await agent.call("pay", {"n": run}, run=run, token=token) for run in ("a", "b")]
    elsewhere = await agent.api("POST", "/v1/runs/unpinned/usage", {"input_tokens": 1}, token=token)
    visible = (await agent.api("GET", "/v1/runs", token=token)).json()["items"]

    assert [(answer.verdict, answer.receipt["run"]) for answer in answers] == [
        ("executed", "job-1"),
        ("budget_exhausted", "job-1"),
    ]
    assert (elsewhere.status_code, [run["run"] for run in visible]) == (403, ["job-1"])


async def test_subject_gets_a_principals_rights_only_where_the_configuration_says_so(gateways, issuer):
    agent = await gateways.start(top=issuer.section("tools: [look]") + "principals: {bot: {subject: svc-1}}")
    verdicts = [
        (await agent.call("pay", token=issuer.token(subject))).verdict for subject in ("svc-1", "bot", "operator")
    ]
    assert verdicts == ["executed", "denied", "denied"]
    assert (await agent.api("GET", "/v1/observations", token=issuer.token("operator"))).status_code == 403
    assert (await agent.call("pay", headers={"authorization": "Bearer"})).status == 401


@pytest.mark.parametrize("more", ["", "upstreams: [shop]"])
async def test_subject_that_nobody_named_can_do_nothing_by_default(gateways, upstream, issuer, more):
    agent = await gateways.start(top=issuer.section(more) + "principals: {bot: {subject: svc-1}}")
    person = issuer.token("ann")

    called = await agent.call("pay", token=person)
    read = await agent.ask("resources/list", headers={"authorization": f"Bearer {person}"})
    reported = await agent.api("POST", "/v1/runs/r/usage", {"input_tokens": 1}, token=person)

    assert (called.status, read.status, reported.status_code, upstream.seen) == (403, 403, 403, [])
    assert "jwt.tools" in called.error["message"]
    assert (await agent.call("pay", token=issuer.token("svc-1"))).verdict == "executed"


async def test_claim_tells_agents_from_the_issuers_other_subjects(gateways, issuer):
    agent = await gateways.start(top=issuer.section("tools: '*', agents: {groups: [bots]}"))
    tokens = [issuer.token(groups=groups) for groups in (None, ["staff"], ["staff", "bots"], "bots")]
    assert [(await agent.call("pay", token=token)).status for token in tokens] == [403, 403, 200, 200]


@pytest.mark.parametrize(
    "claims", [{"email": "ann@example.org"}, {"amr": ["pwd"]}, {"auth_time": 1}, {"name": "Ann"}, {"sid": "1"}]
)
async def test_persons_token_calls_no_tool_unless_the_configuration_calls_it_an_agents(
    gateways, upstream, issuer, claims
):
    guessing = await gateways.start(top=issuer.section() + "principals: {bot: {subject: svc-1}}")
    told = await gateways.start(top=issuer.section("tools: '*', agents: {groups: [bots]}"))

    refused = await guessing.call("pay", token=issuer.token(**claims))

    assert (refused.status, upstream.count("pay")) == (403, 0)
    assert "jwt.agents" in refused.error["message"]
    assert (await guessing.call("pay", token=issuer.token("svc-1", **claims))).verdict == "executed"
    assert (await told.call("pay", token=issuer.token(groups=["bots"], **claims))).verdict == "executed"

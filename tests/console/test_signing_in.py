"""Who gets in, for how long, and from where a form may come."""

import ssl
import time
from datetime import datetime
from types import SimpleNamespace

import httpx
import pytest

from tests.auth.test_jwts import issuer  # noqa: F401
from tests.console.scenery import PEOPLE
from tests.console.visitor import LINKS, Seen, Visitor, signed_in
from tests.support.certificates import issue
from tests.support.client import OPERATOR_TOKEN
from tests.support.faults import query
from tests.support.upstream import lose_reply


async def test_only_an_operator_or_an_approver_signs_in_and_no_token_is_shown_or_logged(gateways, caplog):
    visitor = Visitor(await gateways.start(top=PEOPLE))
    for token, status in [("bot-token", 403), ("a-wrong-token", 401), ("", 401), ("lead-token", 200)]:
        page = await visitor.sign_in(token)
        assert (page.status, await visitor.is_signed_in()) == (status, status == 200)
        said = page.response.text + str(dict(visitor.http.cookies)) + str([vars(it) for it in caplog.records])
        assert not token or token not in said

    await visitor.http.post(LINKS.to("sign-out"), data=page.hidden)
    assert not await visitor.is_signed_in()


async def test_signing_out_ends_every_copy_of_that_cookie_and_no_other_sign_in(gateways):
    first, second = [await gateways.start() for _ in range(2)]
    leaving, staying = await signed_in(first), await signed_in(second)
    ((name, cookie),) = first.http.cookies.items()

    async def copy_works():
        return (await second.http.get("/console/runs", headers={"cookie": f"{name}={cookie}"})).status_code == 200

    async def sign_out(visitor):
        await visitor.http.post(LINKS.to("sign-out"), data=(await visitor.open(LINKS.to())).hidden)

    assert await copy_works()
    await sign_out(leaving)
    assert (await copy_works(), await staying.is_signed_in()) == (False, True)
    gateways.clock.skip("11h")
    await sign_out(staying)
    assert not await copy_works()

    gateways.clock.skip("2d")
    await sign_out(await signed_in(first))
    assert len(query(gateways.ledger_url, "SELECT 1 FROM settings WHERE name LIKE 'signed_out/%'")) == 1


async def test_signing_in_returns_to_the_page_and_never_to_another_site(gateways):
    agent = await gateways.start()
    await agent.call("pay", run="a/b?c")
    visitor, wanted = Visitor(agent), LINKS.run("a/b?c", "anonymous")
    assert (await visitor.sign_in(address=wanted)).response.url.raw_path.decode() == wanted

    for elsewhere in ("https://other.invalid", "//other.invalid", "/console\\other", "/console/\r\nx: y", "/consoled"):
        response = await agent.http.get(LINKS.to("sign-in", next=elsewhere))
        assert response.headers["location"] == "/console"


async def test_sign_in_holds_on_every_replica_until_it_expires_or_its_token_or_role_changes(gateways):
    first = await gateways.start(top=PEOPLE)
    await signed_in(first, "lead-token")

    for old, new in [("lead-token", "another"), ("approver", "operator"), ("approver", "agent"), ("", "")]:
        other = await gateways.start(top=PEOPLE.replace(old, new))
        other.http.cookies = first.http.cookies
        assert await Visitor(other).is_signed_in() is (old == "")

    gateways.clock.skip("12.1h")
    assert not await Visitor(first).is_signed_in()


@pytest.mark.parametrize("public", ["", "https://gateway.invalid/tools"])
async def test_cookie_and_headers_are_strict(gateways, public):
    agent = await gateways.start(top=public and f"public_url: {public}")
    form = await agent.http.get("/console/sign-in")
    cookie = {"cookie": form.headers["set-cookie"].partition(";")[0]}
    response = await agent.http.post(form.url, data=Seen(form).hidden | {"token": OPERATOR_TOKEN}, headers=cookie)

    home = "/tools/console" if public else "/console"
    marks = set(response.headers["set-cookie"].split("; ")[1:])
    assert marks == {"HttpOnly", "SameSite=lax", "Max-Age=43200", f"Path={home}", *(["Secure"] if public else [])}
    assert response.headers["location"] == home
    policy = form.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


async def test_form_from_another_origin_or_without_its_token_changes_nothing(gateways, upstream):
    agent = await gateways.start(top="allowed_origins: ['https://client.invalid']")
    upstream.next("pay", lose_reply)
    operation = (await agent.call("pay")).operation
    earlier = (await (await signed_in(agent)).open(LINKS.to())).hidden["csrf"]
    visitor = await signed_in(agent)
    page = await visitor.open(LINKS.operation(operation))

    origins = [{"origin": it} for it in ("https://client.invalid", "http://127.0.0.1:1", "null")]
    for headers in (*origins, {"sec-fetch-site": "same-site"}, {"host": "rebound.invalid"}):
        assert (await visitor.submit(page, "applied", headers=headers)).status == 403
    for csrf in ("", "é", earlier):
        assert (await visitor.submit(page, "applied", csrf=csrf)).status == 403
    assert (await agent.api("POST", f"/v1/operations/{operation}/resolve", token=None)).status_code == 401
    assert (await agent.operation(operation))["state"] == "unknown"

    assert (await visitor.submit(page, "applied", headers={"origin": agent.url})).status == 200
    assert (await agent.operation(operation))["state"] == "succeeded"


async def test_jwt_signs_in_only_as_a_named_person_and_only_while_it_is_good(gateways, issuer, monkeypatch):  # noqa: F811
    people = "principals: {lead: {subject: ann, role: approver}}"
    visitor = Visitor(await gateways.start(top=issuer.section() + people))
    for token, status, said in [
        (issuer.token("lead"), 403, "an agent's token"),
        (issuer.token(exp=time.time() - 1), 401, "expired"),
        (issuer.token(groups="g" * 3000), 400, "too long"),
        (issuer.token(), 200, "lead approver"),
    ]:
        page = await visitor.sign_in(token)
        assert (page.status, said in page.text.lower(), await visitor.is_signed_in()) == (status, True, status == 200)

    later = SimpleNamespace(time=lambda: time.time() + 601, monotonic=time.monotonic)
    monkeypatch.setattr("gateway.auth.jwts.time", later)
    monkeypatch.setattr(
        "jwt.api_jwt.datetime", SimpleNamespace(now=lambda tz: datetime.fromtimestamp(later.time(), tz))
    )
    assert not await visitor.is_signed_in()


async def test_cookie_is_secure_under_tls(gateways, tmp_path):
    ca, cert, key = issue(tmp_path)
    url = (await gateways.start(top=f"tls: {{cert: {cert}, key: {key}}}")).url
    async with httpx.AsyncClient(base_url=url, verify=ssl.create_default_context(cafile=ca), trust_env=False) as http:
        visitor = await signed_in(SimpleNamespace(http=http))
        assert (
            await visitor.submit(await visitor.open(LINKS.to("tools")), "stop", headers={"origin": url})
        ).status == 200
        assert [cookie.secure for cookie in http.cookies.jar] == [True]


async def test_link_signs_in_once_and_holds_no_token(gateways):
    first, second = [await gateways.start(top=PEOPLE) for _ in range(2)]
    assert (await first.api("POST", "/v1/console/link", token="bot-token")).status_code == 403
    path = (await first.api("POST", "/v1/console/link", token="lead-token")).json()["path"]
    assert "lead-token" not in path

    assert "Sign out" in (await Visitor(first).open(path)).text
    assert "Sign out" in (await Visitor(first).open(path)).text, "a browser that is signed in needs no link"
    for stale in (path, path[:-9], f"{path}é"):
        assert "onceward console again" in (await Visitor(second).open(stale)).text.replace("`", "")
    assert not await Visitor(second).is_signed_in()
    assert "Sign out" in (await Visitor(second).sign_in("lead-token", path)).text


async def test_link_expires(gateways):
    gateway = await gateways.start()
    path = (await gateway.api("POST", "/v1/console/link")).json()["path"]
    gateways.clock.skip("3m")
    assert (await Visitor(gateway).open(path)).status == 403

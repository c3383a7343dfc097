import pytest

from tests.support.gateways import TWO_AGENTS
from tests.support.upstream import lose_reply


async def test_health_and_the_description_need_no_token(gateways):
    agent = await gateways.start(top=TWO_AGENTS)
    responses = [await agent.http.get(path) for path in ("/healthz", "/readyz", "/v1/openapi.json")]
    assert [response.status_code for response in responses] == [200] * 3
    assert "post" in responses[2].json()["paths"]["/v1/operations/{id}/resolve"]


@pytest.mark.parametrize("action", ["resolve", "release"])
@pytest.mark.parametrize(
    ("top", "token", "status"), [("", None, 401), ("", "guess", 401), (TWO_AGENTS, "ann-token", 403)]
)
async def test_agent_cannot_decide_its_own_operation_even_on_loopback(gateways, upstream, action, top, token, status):
    agent = await gateways.start(top=top)
    upstream.next("pay", lose_reply)
    lost = await agent.call("pay", token=token)

    response = await agent.api(
        "POST", f"/v1/operations/{lost.operation}/{action}", {"outcome": "not_applied"}, token=token
    )

    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert (await agent.operation(lost.operation))["state"] == "unknown"


async def test_agent_sees_only_its_own_and_an_operator_says_whose_run_it_means(gateways):
    agent = await gateways.start(top=TWO_AGENTS)
    anns, bobs = [await agent.call("pay", run="night/1", token=token) for token in ("ann-token", "bob-token")]

    listed = (await agent.api("GET", "/v1/operations", token="bob-token", run="night/1")).json()["items"]
    statuses = [
        (await agent.api("GET", f"/v1/operations/{anns.operation}", token="bob-token")).status_code,
        (await agent.api("GET", "/v1/runs", token="bob-token", principal="ann")).status_code,
        (await agent.api("GET", "/v1/runs/night/1")).status_code,
        (await agent.api("GET", "/v1/runs/night%2F1", principal="ann")).status_code,
    ]

    assert ([item["id"] for item in listed], statuses) == ([bobs.operation], [404, 403, 409, 200])


async def test_lists_filter_and_page_newest_first(gateways):
    agent = await gateways.start()
    made = [
        (await agent.call("pay", key=f"k{n}", step=f"s{n % 2}", run=f"r{n % 3}", group="g")).operation for n in range(5)
    ]

    first = (await agent.api("GET", "/v1/operations", limit=3)).json()
    second = (await agent.api("GET", "/v1/operations", limit=3, cursor=first["next"])).json()

    assert ([item["id"] for item in first["items"] + second["items"]], second["next"]) == (made[::-1], None)
    assert [item["id"] for item in await agent.operations(step="s1", run="r0", tool="pay", state="succeeded")] == [
        made[3]
    ]
    assert [item["id"] for item in await agent.operations(key="k2")] == [made[2]]
    assert await agent.operations(run="' OR 1=1 --") == []
    assert [run["run"] for run in (await agent.api("GET", "/v1/runs", group="g")).json()["items"]] == ["r2", "r1", "r0"]


async def test_operation_shows_what_happened_and_who_decided(gateways, upstream):
    agent = await gateways.start()
    upstream.next("pay", lose_reply)
    lost = await agent.call("pay", {"amount": 1.5}, run="r")
    await agent.call("pay", {"amount": 1.5}, run="r")

    path = f"/v1/operations/{lost.operation}/resolve"
    shown = (await agent.api("POST", path, {"outcome": "applied", "note": "on the statement"})).json()

    assert (shown["state"], shown["check"], shown["arguments"]) == ("succeeded", "unchecked", {"amount": 1.5})
    assert [event["kind"] for event in shown["events"]] == ["sent", "unknown", "refused", "resolved"]
    assert (shown["events"][-1]["actor"], shown["events"][-1]["note"]) == ("operator", "on the statement")
    assert [
        (await agent.api("POST", path, {"outcome": outcome})).status_code for outcome in ("applied", "not_applied")
    ] == [200, 409]


async def test_bad_input_gets_a_problem_document_that_names_the_cause(gateways, upstream):
    agent = await gateways.start()
    upstream.next("pay", lose_reply)
    path = f"/v1/operations/{(await agent.call('pay')).operation}"

    for response, status, cause in [
        (await agent.api("GET", "/v1/operations", stat="unknown"), 400, "'stat'"),
        (await agent.api("GET", "/v1/operations", state="lost"), 400, "unknown"),
        (await agent.api("GET", "/v1/operations", limit=0), 400, "limit"),
        (await agent.api("GET", "/v1/operations", tool="a\0"), 400, "control characters"),
        (await agent.api("GET", "/v1/operations/op_nope"), 404, "op_nope"),
        (await agent.api("GET", "/v1/runs/nope"), 404, "nope"),
        (await agent.api("GET", "/v1/nope"), 404, "no such route"),
        (await agent.api("DELETE", path), 405, "DELETE"),
        (await agent.api("POST", f"{path}/resolve", {"outcome": "maybe"}), 400, "outcome"),
        (await agent.api("POST", f"{path}/resolve", {"outcome": "applied", "note": "\0"}), 400, "note"),
        (await agent.api("POST", f"{path}/release", {}), 409, "You can resolve it as applied"),
        (await agent.http.get("/v1/runs", headers={"origin": "https://evil.example"}), 403, "Origin"),
    ]:
        assert (response.status_code, response.json()["status"], cause in response.json()["detail"]) == (
            status,
            status,
            True,
        ), cause

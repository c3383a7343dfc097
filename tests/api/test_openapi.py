"""/v1/openapi.json is valid, and describes what every route really takes and answers."""

import json
import subprocess
import sys

import openapi_spec_validator
import pytest
from jsonschema import Draft202012Validator

from gateway.ledger import stops
from gateway.operator.api import openapi, views
from gateway.operator.api.app import ROUTES
from tests.console import scenery
from tests.support.client import OPERATOR_TOKEN
from tests.support.trip import PLAN


@pytest.fixture(scope="module")
def document():
    return json.loads(json.dumps(openapi.describe(ROUTES)))


def operations_of(document):
    return {(method.upper(), path): it for path, methods in document["paths"].items() for method, it in methods.items()}


def test_document_is_valid_and_names_a_schema_for_every_body(document):
    openapi_spec_validator.validate(document)

    for route, described in operations_of(document).items():
        assert described["responses"]["200"]["content"], f"{route} needs `gives`"
        for body in (*described["responses"].values(), described.get("requestBody", {"content": {}})):
            for media_type, content in body["content"].items():
                assert "$ref" in content["schema"] or "json" not in media_type, route


class Tour:
    """Calls routes, and holds each request and answer against the document."""

    def __init__(self, agent, document, names):
        self.agent, self.document, self.names, self.answered = agent, document, names, set()

    def check(self, content, value):
        Draft202012Validator(content["schema"] | {"components": self.document["components"]}).validate(value)

    async def call(self, method, path, body=None, *, status=200, token=OPERATOR_TOKEN, query=None, **names):
        described = operations_of(self.document)[method, path]
        if body is not None:
            self.check(described["requestBody"]["content"]["application/json"], body)
        response = await self.agent.api(method, path.format(**self.names | names), body, token=token, **query or {})
        assert response.status_code == status, (path, response.text)
        media_type = response.headers["content-type"]
        content = described["responses"]["200" if status == 200 else "default"]["content"][media_type]
        for text in response.text.split("\n")[:-1] if media_type == "application/jsonl" else [response.text]:
            self.check(content, value := json.loads(text))
        self.answered |= {(method, path)} if status == 200 else set()
        return value


async def test_real_answers_of_every_route_fit_the_document(gateways, upstream, document):
    agent = await scenery.open_gateway(gateways, upstream)
    made = await scenery.fill(agent, upstream, gateways.clock)
    await agent.call("book", {"room": 3}, run="new", group="g")
    tour = Tour(agent, document, {"id": made.held, "operation": made.held, "run": "trip", "group": "g"})

    await tour.call("POST", "/v1/writes/stop", {"note": "a while"})
    for method, path in operations_of(document):
        if method == "GET":
            await tour.call(method, path)
    await tour.call("POST", "/v1/writes/resume", {})
    for run in ("overbooked", "payout", "looping"):
        await tour.call("GET", "/v1/runs/{run}/settlement", run=run)
        await tour.call("GET", "/v1/runs/{run}/record", run=run, query={"contents": "true"})
    for path in ("/v1/runs/{run}", "/v1/runs/{run}/settlement", "/v1/operations/{id}"):
        assert "withheld" in await tour.call("GET", path, token=None)
    await tour.call("GET", "/v1/approvals", query={"brief": "true"})
    await tour.call("GET", "/v1/costs", query={"by": "run"})
    await tour.call("GET", "/v1/operations/{id}", id="op_none", status=404)

    digest = (await tour.call("GET", "/v1/approvals/{operation}"))["digest"]
    await tour.call("POST", "/v1/approvals/{operation}", {"decision": "approve", "digest": digest})
    failure = (await tour.call("GET", "/v1/runs/{run}/failures", run="payout"))["items"][0]["id"]
    await tour.call("POST", "/v1/runs/{run}/failures", {"failure": failure, "class": "tool"}, run="payout")
    await tour.call("POST", "/v1/operations/{id}/check", id=made.contradicted)
    await tour.call("POST", "/v1/operations/{id}/accept", {"by_hand": False}, id=made.contradicted)
    await tour.call("POST", "/v1/operations/{id}/resolve", {"outcome": "applied"}, id=made.unknown)
    await tour.call("POST", "/v1/operations/{id}/release", {}, id=made.unknown)
    await tour.call("PUT", "/v1/runs/{run}", PLAN, run="planned", query={"principal": "bot"})
    await tour.call("POST", "/v1/runs/{run}/usage", scenery.USAGE)
    await tour.call("POST", "/v1/runs/{run}/turns", {"turn": "t1"})
    await tour.call("POST", "/v1/runs/{run}/turns", run="looping")
    await tour.call("POST", "/v1/runs/{run}/compensate", {"dry_run": True})
    await tour.call("POST", "/v1/runs/{run}/stop", {})
    await tour.call("POST", "/v1/runs/{run}/resume", {"budget": {"cost": 1.5, "duration": "2h"}})
    await tour.call("POST", "/v1/traces", {"resourceSpans": []})
    await tour.call("POST", "/v1/traces", status=415)
    for path in ("settlement", "stop", "resume"):
        await tour.call("POST", f"/v1/groups/{{group}}/{path}")
    for path in ("/v1/runs/{run}/settlement", "/v1/runs/{run}/certificate", "/v1/keys/rotate", "/v1/console/link"):
        await tour.call("POST", path)
    await tour.call("POST", "/v1/erasures", {"subject": "ann", "note": "she asked"})
    await tour.call("GET", "/v1/erasures")
    await agent.gateway.ledger.write(lambda tx: stops.doubt_ledger(tx, "It was restored."))
    await tour.call("POST", "/v1/ledger/accept", {})

    assert operations_of(document).keys() - tour.answered == set(), "call each new route here"


async def test_answer_that_differs_from_its_model_is_given_and_logged(gateways, monkeypatch, caplog):
    agent = await gateways.start()
    await agent.call("pay")
    in_brief = views.operation_in_brief
    monkeypatch.setattr(views, "operation_in_brief", lambda *it, **more: in_brief(*it, **more) | {"new": "hush"})

    assert (await agent.operations())[0]["new"] == "hush"

    (fault,) = (record for record in caplog.records if record.msg == "answer_unlike_schema")
    assert fault.fields["places"] == ["items.0.new: extra_forbidden"]
    caplog.records.remove(fault)


@pytest.mark.external
def test_start_builds_no_schema():
    script = "import gateway.server, gateway.operator.api.routing as it; print(it.adapter_for.cache_info().currsize)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "0\n"

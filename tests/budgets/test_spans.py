"""Usage that arrives as OTLP spans."""

import asyncio
import gzip
import itertools
import json
import os

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from gateway.core.identity import RunContext
from gateway.db.sql import Statement
from gateway.features.costs import otlp, span_store
from gateway.ledger import runs
from tests.auth.test_jwts import issuer  # noqa: F401
from tests.support.client import OPERATOR_TOKEN
from tests.support.faults import connect, locked, query
from tests.support.gateways import TWO_AGENTS

PRICES = "prices: {house: {input: 1000, output: 2000, cache_read: 100}}\n"
TRACE = "ab" * 16
ROOT, AGENT, STEP, OTHER = "01" * 8, "02" * 8, "03" * 8, "04" * 8


def span(tokens=100, *, run=None, conversation=None, operation="chat", more=None, times=(20, 30), **ids):
    named = {"onceward.run": run, "gen_ai.conversation.id": conversation, "gen_ai.operation.name": operation}
    usage = {"gen_ai.usage.input_tokens": tokens, "gen_ai.request.model": "house" if operation == "chat" else None}
    return {
        "traceId": ids.get("trace", TRACE),
        "spanId": ids.get("id", os.urandom(8).hex()),
        "parentSpanId": ids.get("parent", ROOT),
        "startTimeUnixNano": str(times[0]),
        "endTimeUnixNano": str(times[1]),
        "attributes": [
            {"key": key, "value": {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}}
            for key, value in (named | usage | (more or {})).items()
            if value is not None
        ],
    }


def agent_span(tokens, **options):
    return span(tokens, **{"operation": "invoke_agent", "id": AGENT, "times": (10, 40)} | options)


async def export(agent, *spans, token=None, scope="framework", **query):
    body = {"resourceSpans": [{"scopeSpans": [{"scope": {"name": scope}, "spans": spans}]}]}
    response = await agent.api("POST", "/v1/traces", body, token=token, **query)
    assert response.status_code == 200, response.text
    return response.json()


def within(trace=TRACE):
    return {"traceparent": f"00-{trace}-{ROOT}-01"}


async def tokens(agent, by="run"):
    found = (await agent.api("GET", "/v1/costs", by=by)).json()["items"]
    return {it[by]: it["input_tokens"] + it["output_tokens"] for it in found}


@pytest.mark.parametrize("compression", list(Compression))
async def test_real_exporter_spends_the_budget_and_leaves_no_prompt(gateways, caplog, compression):
    agent = await gateways.start(top=PRICES + TWO_AGENTS + "\nbudgets: {run: {cost: 0.5}}")
    exporter = OTLPSpanExporter(
        f"{agent.url}/v1/traces", headers={"authorization": "Bearer ann-token"}, compression=compression
    )
    provider = TracerProvider(resource=Resource({"onceward.run": "r"}), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    attributes = {
        "gen_ai.request.model": "house",
        "gen_ai.response.model": "house-0125",
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.usage.cache_read.input_tokens": 600,
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.input.messages": "hush-hush",
    }

    provider.get_tracer("framework").start_span("chat hush-hush", attributes=attributes).end()
    await asyncio.to_thread(provider.shutdown)

    usage = await agent.usage("r")
    assert (usage["tokens"], usage["cost"], usage["estimated"]) == (1020, 0.5, False)
    assert (await agent.call("pay", run="r", token="ann-token")).verdict == "budget_exhausted"
    stored = [query(gateways.ledger_url, f"SELECT * FROM {table}") for table in ("spans", "usages")]
    assert "hush-hush" not in repr([stored, [vars(record) for record in caplog.records]])


async def test_older_attribute_names_are_read(gateways):
    agent = await gateways.start(top=PRICES)
    older = {"prompt_tokens": 1000, "completion_tokens": "20", "cache_read_input_tokens": 600}
    await export(agent, span(None, run="r", more={f"gen_ai.usage.{name}": count for name, count in older.items()}))
    assert (await agent.usage("r"))["cost"] == 0.5


async def test_cache_writes_are_billed_at_their_own_price(gateways):
    agent = await gateways.start(top="prices: {house: {input: 1000, output: 0, cache_creation: 3000}}")
    await export(agent, span(1000, run="r", more={"gen_ai.usage.cache_write.input_tokens": 500}))
    assert (await agent.usage("r"))["cost"] == 2


async def test_span_sent_twice_counts_once(gateways):
    replicas, sent = [await gateways.start() for _ in range(2)], span(run="r")

    await asyncio.gather(*(export(replica, sent, sent) for replica in replicas * 2))
    gateways.clock.skip("48h")
    await export(replicas[0], sent)

    assert await tokens(replicas[0]) == {"r": 100}


@pytest.mark.parametrize("tool", ["look", "pay"])
@pytest.mark.parametrize("conversation", [None, "made up"])
async def test_span_joins_the_run_whose_calls_carry_its_trace_before_or_after(gateways, tool, conversation):
    agent = await gateways.start("look: read")

    await export(agent, span(1, conversation=conversation))
    await agent.call(tool, run="r", meta=within())
    await export(agent, span(10, conversation=conversation))

    assert await tokens(agent) == {"r": 11}


async def test_span_that_came_first_stops_the_call_that_claims_it(gateways):
    agent = await gateways.start(top="budgets: {run: {tokens: 100}, principal: {tokens: 1000}}")
    await export(agent, span(conversation="made up"))

    assert (await agent.call("pay", run="r", meta=within())).verdict == "budget_exhausted"
    assert (await agent.api("GET", "/v1/runs/r")).json()["principal_budgets"]["tokens"]["used"] == 100


async def test_runs_that_share_a_trace_keep_their_own_conversations(gateways):
    agent = await gateways.start()

    await export(agent, span(1, conversation="a"), span(10, conversation="b"), span(100, run="c", conversation="a"))
    before = await tokens(agent)
    for run in "ab":
        await agent.call("pay", run=run, meta=within())

    assert before == await tokens(agent) == {"a": 1, "b": 10, "c": 100}


async def test_spans_and_calls_that_race_on_two_replicas_all_meet(gateways):
    one, other = await gateways.start(), await gateways.start()
    traces = [os.urandom(16).hex() for _ in range(20)]

    await asyncio.gather(
        *(export(one, span(trace=trace)) for trace in traces),
        *(other.call("pay", run=trace, meta=within(trace)) for trace in traces),
    )

    assert await tokens(one) == dict.fromkeys(traces, 100)


@pytest.mark.parametrize("parent", [AGENT, STEP])
async def test_agent_span_is_not_added_to_its_children_in_any_order(gateways, parent):
    agent = await gateways.start(top=PRICES + "budgets: {principal: {tokens: 100000}}")

    for number, order in enumerate(itertools.permutations(range(3))):
        trace = os.urandom(16).hex()
        children = [span(count, trace=trace, parent=parent) for count in (100, 200)]
        family = [agent_span(300, trace=trace, run=f"r{number}"), *children]
        for index in order:
            await export(agent, family[index])
        usage = await agent.usage(f"r{number}")
        assert (order, usage["tokens"], usage["cost"], usage["unpriced"]) == (order, 300, 0.3, [])

    assert await tokens(agent, "model") == {"house": 1800}
    assert (await agent.api("GET", "/v1/runs/r0")).json()["principal_budgets"]["tokens"]["used"] == 1800


async def test_lone_agent_span_counts_beside_one_that_has_children(gateways):
    agent = await gateways.start()
    lone = agent_span(None, id=OTHER, run="r", more={"gen_ai.aggregated_usage.input_tokens": 7})

    for sent in (span(100, parent=AGENT, run="r"), lone, agent_span(100, run="r"), span(20, run="r")):
        await export(agent, sent)

    assert await tokens(agent) == {"r": 127}


async def test_call_that_two_libraries_instrument_counts_once(gateways):
    agent = await gateways.start()
    await export(agent, span(id=STEP, run="r"), span(parent=STEP), span(id=OTHER, run="r"), span(5, parent=OTHER))
    assert await tokens(agent) == {"r": 205}


async def test_spans_of_the_gateway_and_spans_with_no_usage_are_ignored(gateways):
    agent = await gateways.start()

    answers = [await export(agent, span(run="r"), scope="onceward"), await export(agent, span(None, run="r"), span(0))]

    assert answers == [{}, {}]
    assert query(gateways.ledger_url, "SELECT id FROM runs UNION SELECT id FROM spans") == []


async def test_spans_never_reach_the_run_of_another_principal(gateways):
    agent = await gateways.start(top=TWO_AGENTS)
    await export(agent, span(1), token="bob-token")
    await agent.call("pay", run="r", meta=within(), token="ann-token")

    await export(agent, agent_span(1000), token="ann-token")
    await export(agent, span(10), span(100, run="r", parent=AGENT), token="bob-token")

    assert await tokens(agent, "principal") == {"ann": 1000, "bob": 100}
    assert (await agent.api("POST", "/v1/traces", {}, token=None)).status_code == 401
    asking = await agent.api("POST", "/v1/traces", {}, token="bob-token", principal="ann")
    assert asking.status_code == 403


async def test_operator_exports_for_whoever_has_the_run(gateways):
    agent = await gateways.start(top=TWO_AGENTS)
    await agent.call("pay", run="r", meta=within(), token="ann-token")

    answer = await export(agent, span(1), span(10, run="r"), span(run="new"), token=OPERATOR_TOKEN)
    await export(agent, span(1000, run="new"), token=OPERATOR_TOKEN, principal="bob")

    assert await tokens(agent, "principal") == {"ann": 11, "bob": 1000}
    assert answer["partialSuccess"]["rejectedSpans"] == "1"
    assert "?principal=" in answer["partialSuccess"]["errorMessage"]


async def test_export_of_several_transactions_counts_each_span_once_in_its_run(gateways, monkeypatch):
    monkeypatch.setattr("gateway.operator.api.traces._SPANS_PER_TRANSACTION", 7)
    agent = await gateways.start(top=PRICES + "budgets: {principal: {tokens: 2000, per: 1h}}")
    traces = [f"{number:032x}" for number in range(1, 11)]
    await export(agent, *(agent_span(1000, trace=trace, run=f"r{n % 3}") for n, trace in enumerate(traces)))
    parts = [span(n + 1, trace=trace, parent=AGENT) for n, trace in enumerate(traces) for _ in range(3)]

    await export(agent, *parts)
    await export(agent, *parts)

    assert await tokens(agent) == {"r0": 66, "r1": 45, "r2": 54}
    assert await tokens(agent, "model") == {"house": 165}
    assert (await agent.api("POST", "/v1/runs/r0/turns", {})).json()["allowed"]
    await export(agent, span(1000, run="a"), span(835, run="b"))
    assert not (await agent.api("POST", "/v1/runs/r0/turns", {})).json()["allowed"]


async def test_exports_that_come_together_are_counted_in_separate_transactions(gateways, monkeypatch):
    agent, real, seen = await gateways.start(), span_store.receive, []
    monkeypatch.setattr(span_store, "receive", lambda tx, **given: seen.append(tx) or real(tx, **given))

    await asyncio.gather(*(export(agent, span(1, run="r")) for _ in range(8)))

    assert (await tokens(agent), len(set(seen))) == ({"r": 8}, 8)


async def test_old_waiting_spans_of_a_long_trace_follow_a_late_name(gateways, monkeypatch):
    monkeypatch.setattr(span_store, "COMPARED", 2)
    monkeypatch.setattr(span_store, "_LATEST", Statement(span_store._LATEST.clause.limit(2)))
    agent = await gateways.start()
    await export(agent, *(span(1, parent=AGENT) for _ in range(5)))

    await export(agent, agent_span(1000, run="r"))

    assert await tokens(agent) == {"r": 5}


async def test_pinned_jwt_stays_in_its_run(gateways, issuer):  # noqa: F811
    agent = await gateways.start(top=issuer.section("tools: pay, run_claim: run"))
    await export(agent, agent_span(1000, run="other"), token=issuer.token())

    sent = span(1, parent=AGENT), span(10, conversation="other"), span(100, run="other")
    answer = await export(agent, *sent, token=issuer.token(run="mine"))

    assert await tokens(agent) == {"mine": 11, "other": 1000}
    assert "pinned" in answer["partialSuccess"]["errorMessage"]


async def test_waiting_spans_are_bounded_and_expire(gateways, monkeypatch):
    monkeypatch.setattr("gateway.features.costs.span_store.MOST_WAITING", 2)
    agent = await gateways.start()

    crowded = await export(agent, span(1), span(1), span(1), span(10, run="r"))
    gateways.clock.skip("61m")
    await agent.call("pay", run="r", meta=within())
    later = await export(agent, span(trace="cd" * 16))

    assert (crowded["partialSuccess"]["rejectedSpans"], later) == ("1", {})
    assert await tokens(agent) == {"r": 10}
    assert query(gateways.ledger_url, "SELECT count(*) FROM spans") == [(2,)]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (span(-5), "gen_ai.usage.input_tokens must be a whole number"),
        (span("many"), "gen_ai.usage.input_tokens must be a whole number"),
        (span(run="a\x00b"), "onceward.run must not contain control characters"),
        (span(trace="q6urq6urq6urq6urq6urqw=="), "written in hex"),
    ],
)
async def test_bad_span_is_rejected_by_cause_and_the_rest_count(gateways, bad, cause):
    agent = await gateways.start()

    answer = (await export(agent, bad, span(run="r")))["partialSuccess"]

    assert (answer["rejectedSpans"], await tokens(agent)) == ("1", {"r": 100})
    assert cause in answer["errorMessage"]


async def test_partial_success_is_in_protobuf_too(gateways):
    agent, request = await gateways.start(), trace_service_pb2.ExportTraceServiceRequest()
    attribute = request.resource_spans.add().scope_spans.add().spans.add().attributes.add()
    attribute.key, attribute.value.int_value = "gen_ai.usage.input_tokens", 5

    headers = {"content-type": otlp.PROTOBUF}
    response = await agent.http.post("/v1/traces", content=request.SerializeToString(), headers=headers)

    assert trace_service_pb2.ExportTraceServiceResponse.FromString(response.content).partial_success.rejected_spans == 1


async def test_bad_export_gets_a_status_that_names_the_cause(gateways):
    agent, large = await gateways.start(), b" " * (otlp.MOST_BYTES + 1)
    crowd = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [{}] * (otlp.MOST_SPANS + 1)}]}]})
    cases = [
        ("text/plain", "", b"{}", 415, "Content-Type"),
        (otlp.JSON, "br", b"{}", 415, "Content-Encoding"),
        (otlp.JSON, "gzip", b"{}", 400, "not valid gzip"),
        (otlp.JSON, "deflate", b"x", 400, "not valid deflate"),
        (otlp.JSON, "", b'{"resourceSpans": 5}', 400, "$.resourceSpans"),
        (otlp.JSON, "", large, 413, "larger than the limit"),
        (otlp.JSON, "", crowd, 413, "20000 spans"),
        (otlp.PROTOBUF, "gzip", gzip.compress(large, 1), 413, "decompressed"),
        (otlp.PROTOBUF, "", b"\xff", 400, "not an OTLP trace export"),
    ]
    for media_type, encoding, body, status, cause in cases:
        headers = {"content-type": media_type, "content-encoding": encoding}
        response = await agent.http.post("/v1/traces", content=body, headers=headers)
        said = (
            Status.FromString(response.content).message if media_type == otlp.PROTOBUF else response.json()["message"]
        )
        assert (response.status_code, cause in said) == (status, True), said


async def test_outage_asks_the_exporter_to_try_again(gateways, monkeypatch):
    agent, sent = await gateways.start(), span(run="r")
    body = {"resourceSpans": [{"scopeSpans": [{"spans": [sent]}]}]}

    async with locked(gateways.ledger_url):
        with monkeypatch.context() as patch:
            patch.setattr("gateway.db.ledger.TIMEOUT_SECONDS", 0.2)
            refused = await agent.api("POST", "/v1/traces", body)
    await export(agent, sent)

    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert await tokens(agent) == {"r": 100}


async def test_call_pays_for_spans_only_if_it_carries_a_trace(gateways):
    agent = await gateways.start()

    def statements(tx):
        run, ran, real, counts = runs.enter(tx, RunContext("anonymous", "r")), [], tx.execute, []
        tx.execute = lambda statement, values: ran.append(statement) or real(statement, values)
        for trace in (None, TRACE, TRACE):
            span_store.count_usage(tx, run, RunContext("anonymous", "r", trace=trace))
            counts.append(len(ran) - sum(counts))
        del tx.execute
        return counts

    assert await agent.gateway.ledger.write(statements) == [0, 3, 1]


@pytest.mark.postgres
async def test_runs_do_not_wait_for_each_other_to_add_to_a_total(gateways):
    agent = await gateways.start()
    await export(agent, span(run="a"))

    with connect(gateways.ledger_url) as other_replica:
        other_replica.execute("BEGIN; SELECT * FROM principal_costs FOR UPDATE")
        await export(agent, span(run="b"))

    assert await tokens(agent, "model") == {"house": 200}

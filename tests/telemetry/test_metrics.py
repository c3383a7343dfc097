from opentelemetry.trace import SpanKind
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from gateway.operator.api import monitor
from gateway.telemetry import export
from gateway.telemetry.metrics import OTHER, Metrics
from tests.support.faults import query
from tests.support.upstream import Gate, commit_then_fail, lose_reply


async def scrape(agent):
    response = await agent.http.get("/metrics")
    assert response.status_code == 200
    return [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]


def values(samples, name, **labels):
    return [it.value for it in samples if it.name == f"onceward_{name}" and labels.items() <= it.labels.items()]


def seen_as(samples, label):
    return {it.labels.get(label) for it in samples} - {None, ""}


async def test_counters_that_alerts_watch_start_at_zero(gateways):
    agent = await gateways.start(top="budgets: {run: {calls: 0}}")

    before = await scrape(agent)
    await agent.call("pay")

    assert values(before, "budget_stops_total") == values(before, "loops_total", action="blocked") == [0]
    assert values(await scrape(agent), "budget_stops_total") == [1]


async def test_last_figures_stand_while_the_ledger_fails(gateways, upstream):
    agent = await gateways.start()
    upstream.next("pay", lose_reply)
    await agent.call("pay")

    scrapes = [await scrape(agent)]
    for old, new in (("operations", "gone"), ("gone", "operations")):
        query(gateways.ledger_url, f"ALTER TABLE {old} RENAME TO {new}")
        scrapes.append(await scrape(agent))

    assert [values(it, "ledger_up") for it in scrapes] == [[1], [0], [1]]
    assert [values(it, "unknown_operations") + values(it, "decisions_total") for it in scrapes] == [[1, 1]] * 3


async def test_scrape_does_not_wait_for_a_ledger_that_hangs(gateways, monkeypatch):
    agent, gate = await gateways.start(), Gate()
    read = agent.gateway.ledger.read
    monkeypatch.setattr("gateway.operator.api.monitor._READ_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(agent.gateway.ledger, "read", lambda it: gate(it) if it is monitor.unknowns else read(it))

    assert (values(await scrape(agent), "ledger_up"), gate.reached.is_set()) == ([0], True)


async def test_no_peer_can_multiply_labels(gateways, upstream, monkeypatch):
    async def numbered(seen):
        return seen.rpc_error(1000 + seen.arguments["n"], "no")

    monkeypatch.setattr("gateway.telemetry.metrics.MOST_NAMES", 3)
    monkeypatch.setattr("gateway.operator.api.monitor.MOST_NAMES", 3)
    agent = await gateways.start("default: read", top="prices: {'*': {input: 1, output: 1}}")
    upstream.always("invented", commit_then_fail)
    upstream.always("numbered", numbered)

    await agent.call("invented")
    for n in range(32):
        await agent.call(f"tool{n}", run=f"secret{n}", usage={"model": f"model{n}", "input_tokens": n})
        await agent.call("numbered", {"n": n})
        await agent.ask(f"method/{n}")
    samples = await scrape(agent)

    assert seen_as(samples, "gen_ai_tool_name") == {"tool0", "tool1", "tool2", OTHER}
    assert seen_as(samples, "model") == {"model31", "model30", "model29", OTHER}
    assert len(seen_as(samples, "mcp_method_name") - {"tools/call", OTHER}) == 30
    assert len(seen_as(samples, "error_type") - {"tool_error", OTHER}) == 20
    assert "secret" not in str(samples)


async def test_callers_and_upstreams_are_timed_in_the_documented_buckets(gateways):
    agent = await gateways.start()
    for _ in range(2):
        await agent.call("pay", key="k")
    samples = await scrape(agent)

    counts = {it.name: it.value for it in samples if it.name.endswith("_duration_seconds_count")}
    assert counts == {
        "mcp_server_operation_duration_seconds_count": 2,
        "mcp_client_operation_duration_seconds_count": 1,
    }
    assert seen_as(samples, "le") == set("0.01 0.02 0.05 0.1 0.2 0.5 1 2 5 10 30 60 120 300 +Inf".split())


def timed(calls, *, by_the_sdk):
    """The series of /metrics after these calls. A collector makes the SDK keep the durations."""
    provider = export.meter_provider(registry := CollectorRegistry(), exporting=False)
    metrics = Metrics(provider.get_meter("onceward"), None if by_the_sdk else registry)
    for upstream, tool, error, seconds in calls:
        metrics.timed(upstream, "tools/call", tool, SpanKind.SERVER, error, seconds)
    samples = [sample for family in registry.collect() for sample in family.samples]
    provider.shutdown()
    return {(it.name, *sorted(pair for pair in it.labels.items() if pair[1])): it.value for it in samples}


def test_durations_read_the_same_with_a_collector_as_without():
    calls = [("shop", "pay", error, seconds) for error in (None, "-32602") for seconds in (0, 0.01, 0.011, 1, 301)]

    assert timed(calls, by_the_sdk=False) == timed(calls, by_the_sdk=True) != {}


def test_series_past_the_limit_are_summed(monkeypatch):
    monkeypatch.setattr("gateway.telemetry.metrics._MOST_SERIES", 2)

    series = timed([("shop", f"tool{n}", None, 1) for n in range(5)], by_the_sdk=False)

    assert sorted(value for (name, *_), value in series.items() if name.endswith("_count")) == [1, 1, 3]

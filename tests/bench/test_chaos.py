"""The audit fails on each fault that it looks for, and real gateways pass it."""

from collections import Counter
from dataclasses import replace

import aiohttp
import pytest

from bench import gateways, intents
from bench.chaos import audit, report, upstream
from bench.chaos.audit import Entry
from bench.chaos.clients import Answer, Clients, Told, understand
from bench.chaos.schedule import Fault, schedule
from bench.chaos.trial import Trial

BOOKS = {"paid": ["effect-1"], "doubtful": ["effect-2"]}
ANSWERS = {
    "paid": Answer(Told.RESULT, "effect-1", "op1"),
    "doubtful": Answer(Told.UNKNOWN),
    "unsent": Answer(Told.UNKNOWN),
}
LEDGER = {
    "op0": Entry("paid", "not_applied", bound=False),
    "op1": Entry("paid", "succeeded", "effect-1"),
    "op2": Entry("doubtful", "unknown"),
    "op3": Entry("unsent", "unknown"),
}
SOUND = Trial("sqlite", 2, 1, 2, Counter(), Counter({Told.RESULT: 2}), Counter(), [1], 2, 0, None, [])


def without(mapping, name):
    return {key: value for key, value in mapping.items() if key != name}


def test_unknown_operations_break_no_promise():
    found = audit.audit(BOOKS, ANSWERS, LEDGER)
    assert (found.unknown, found.unknown_with_effect) == (["doubtful", "unsent"], ["doubtful"])
    assert not report.failures(replace(SOUND, findings=found))


@pytest.mark.parametrize(
    ("books", "ledger", "broken"),
    [
        (BOOKS | {"paid": ["effect-1", "effect-3"]}, LEDGER, {"duplicates": ["paid"]}),
        (without(BOOKS, "paid"), LEDGER, {"lost": ["paid"]}),
        (BOOKS, LEDGER | {"op1": Entry("paid", "unknown")}, {"lost": ["paid"]}),
        (BOOKS, LEDGER | {"op1": Entry("paid", "succeeded", "effect-2")}, {"lost": ["paid"]}),
        (BOOKS, LEDGER | {"op1": replace(LEDGER["op1"], bound=False)}, {"lost": ["paid"]}),
        (BOOKS, without(LEDGER, "op1"), {"lost": ["paid"], "missing": ["paid"]}),
        (BOOKS, without(LEDGER, "op2"), {"missing": ["doubtful"]}),
        (BOOKS, LEDGER | {"op2": Entry("doubtful", "not_applied")}, {"missing": ["doubtful"]}),
        (BOOKS, LEDGER | {"op3": Entry("unsent", "sent")}, {"left_sent": ["unsent"]}),
    ],
)
def test_a_planted_fault_fails_the_audit(books, ledger, broken):
    found = audit.audit(books, ANSWERS, ledger)
    assert found.broken == broken
    assert report.failures(replace(SOUND, findings=found))


@pytest.mark.parametrize(
    "change", [{"told": Counter({Told.UNKNOWN: 2})}, {"in_flight_at_kills": [0, 0, 1]}, {"oddities": ["HTTP 500"]}]
)
def test_a_run_that_proves_little_fails(change):
    assert report.failures(replace(SOUND, **change))


@pytest.mark.parametrize("policy", ["verify", "forward_key"])
@pytest.mark.parametrize(
    ("answer", "entry", "effects", "failures"),
    [
        (Told.APPLIED, Entry("paid", "succeeded"), BOOKS["paid"], []),
        (Told.APPLIED, Entry("paid", "succeeded"), None, ["lost", "no effect"]),
        (Told.APPLIED, Entry("paid", "unknown"), BOOKS["paid"], ["lost", "left for an operator"]),
        (Told.APPLIED, Entry("paid", "succeeded", contradicted=True), BOOKS["paid"], ["left for an operator"]),
        (Told.UNKNOWN, Entry("paid", "succeeded"), BOOKS["paid"], ["left for an operator"]),
        (Told.UNKNOWN, Entry("paid", "not_applied"), None, ["left for an operator", "no effect"]),
    ],
)
def test_exactly_once_allows_no_doubt_and_no_write_left_undone(policy, answer, entry, effects, failures):
    found = audit.audit({"paid": effects} if effects else {}, {"paid": Answer(answer, "", "op1")}, {"op1": entry})
    assert [it.partition(":")[0] for it in report.failures(replace(SOUND, findings=found, policy=policy))] == failures


def test_an_answer_that_no_caller_should_get_is_not_retried():
    assert understand(500, b"Internal Server Error").told is Told.UNEXPECTED


def test_a_seed_fixes_the_schedule_and_kills_are_spread():
    planned = schedule(10_000, 20, seed=1)
    assert planned == schedule(10_000, 20, seed=1) != schedule(10_000, 20, seed=2)
    assert {fault for _, fault in planned} == set(Fault)
    assert Counter(position // 900 for position, fault in planned if fault is Fault.KILL) == dict.fromkeys(range(10), 2)


@pytest.mark.external
async def test_the_audit_catches_a_real_gateway_that_forgets(tmp_path):
    async with upstream.serving(tmp_path / "books", seed=1, error_share=0) as server, aiohttp.ClientSession() as http:

        async def work(name):
            ledger = f"sqlite:///{tmp_path}/{name}.db"
            settings = {
                "ledger": ledger,
                "loops": False,
                "upstreams": {"shop": {"url": server.url(0), "tools": intents.POLICY}},
            }
            async with gateways.serving(settings, tmp_path, name, forked=True) as gateway:
                clients = Clients(http, lambda: {0: gateway.url}, count=4, seed=1)
                await clients.work(8, doors=1)
            return clients.answers, audit.read_ledger(ledger)

        answers, ledger = await work("first")
        assert not audit.audit(upstream.read_books(tmp_path / "books"), answers, ledger).broken
        _, new_ledger = await work("second")
    found = audit.audit(upstream.read_books(tmp_path / "books"), answers, new_ledger)
    assert len(found.duplicates) == len(found.lost) == 8


@pytest.mark.external
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("ledger", "policy", "writes", "clients"),
    [("postgres", "verify", 1000, 24), ("sqlite", "compare", 400, 4), ("sqlite", "forward_key", 1000, 24)],
)
def test_nothing_is_left_for_an_operator_after_crashes(ledger, policy, writes, clients, benchmark):
    (figures,) = benchmark(
        "chaos", f"--ledger {ledger} --policy {policy} --operations {writes} --clients {clients} --kills 2"
    )
    assert (figures["Effects at the upstream"], figures["Left for an operator"], figures[Fault.KILL]) == (writes, 0, 2)
    assert figures["Tool errors, about half of them after the effect"]


@pytest.mark.external
@pytest.mark.timeout(600)
@pytest.mark.parametrize("ledger", ["postgres", "sqlite"])
def test_the_promises_hold_through_crashes(ledger, benchmark):
    options = f"--ledger {ledger} --ledger none --policy once --operations 2000 --kills 4"
    figures, unprotected = benchmark("chaos", options)
    assert (figures["Operations"], figures[Fault.KILL], figures[Fault.LONG_PAUSE]) == (2000, 4, 1)
    assert ledger == "sqlite" or (figures[Fault.POSTGRES_CRASH], figures[Fault.LOST_COMMIT]) == (1, 1)
    assert unprotected["Duplicate effects"] > figures["Duplicate effects"] == 0

"""`policy suggest` says what a learned read saw, and writes a probe only where it can be trusted."""

import json
import re
import textwrap

import pytest

from tests.learning.shop import Shop
from tests.support.commands import onceward

PAY = ("pay_order", {"order_id": "O1"})
LEARN = "{tool: get_order, args: {id: args.order_id}}"


@pytest.fixture
def shop(trial):
    trial.serve(*(shop := Shop()).tools())
    return shop


def configure(trial, fields, more=""):
    fields = textwrap.indent(textwrap.dedent(fields), "    ")
    trial.file.write_text(f"upstreams:\n  shop:\n    url: {trial.upstream.url}\n    default: deny\n{fields}\n{more}")


async def test_a_learned_read_resends_nothing_and_is_not_trusted_before_a_success(trial, shop):
    await trial.init()
    drafted = trial.file.read_text()
    assert "no success seen yet. Not good enough" in await trial.suggest("--write")
    assert trial.file.read_text() == drafted
    async with trial.gateway() as agent:
        assert await trial.outcome(agent, trial.lose_request, *PAY) == "stuck"


async def test_what_was_seen_is_reported_and_only_learn_is_rewritten_while_a_gateway_serves(trial, shop):
    configure(trial, f"tools:\n  get_order: read\n  pay_order:  # Mine.\n    learn: {LEARN}\n    window: 1h")
    before = trial.file.read_text()
    async with trial.gateway() as agent:
        for order in ("O1", "O2"):
            await agent.call("pay_order", {"order_id": order})
        assert re.search(r"changed `status`.* in 2 of 2 successes, within [\d.]+ s", await trial.suggest())
        assert trial.file.read_text() == before
        assert "Wrote 1 probe" in await trial.suggest("--write")
    assert re.sub("verify: .*", f"learn: {LEARN}", trial.file.read_text()) == before
    verify = trial.rule("pay_order").verify
    assert verify.compare and verify.absent_after >= 15_000 and ("request_id",) in verify.ignore


async def test_a_read_that_missed_one_success_is_not_trusted(trial, shop):
    configure(
        trial, "tools: {get_customer: read, add_store_credit: {learn: {tool: get_customer, args: [customer_id]}}}"
    )
    await trial.learn_from(*(("add_store_credit", {"customer_id": f"C{n}", "amount": n}) for n in (5, 0)))
    assert re.search("in 1 of 2 successes.*Not good enough", await trial.suggest("--write"))
    assert trial.rule("add_store_credit").verify is None


async def test_a_second_refund_that_the_status_cannot_show_is_not_sent_twice(trial):
    refunded = set()

    def get_order(order_id: str):
        return {"status": "refunded" if order_id in refunded else "paid"}

    def refund_order(order_id: str, amount: int):
        refunded.add(order_id)

    trial.serve(get_order, refund_order)
    await trial.init()
    await trial.learn_from(("refund_order", {"order_id": "A", "amount": 1}))
    await trial.suggest("--write")
    async with trial.gateway() as agent:
        assert await trial.outcome(agent, trial.lose_request, "refund_order", {"order_id": "B", "amount": 1}) == "right"
        assert await trial.outcome(agent, trial.lose_reply, "refund_order", {"order_id": "B", "amount": 2}) == "stuck"


async def test_a_record_beyond_a_full_page_is_not_made_twice(trial):
    tickets = []

    def list_tickets(limit: int = 2):
        return tickets[:limit]

    def create_ticket(subject: str):
        tickets.append({"id": len(tickets), "subject": subject})

    trial.serve(list_tickets, create_ticket)
    await trial.init()
    await trial.learn_from(("create_ticket", {"subject": "first"}))
    await trial.suggest("--write")
    async with trial.gateway() as agent:
        assert await trial.outcome(agent, trial.lose_request, "create_ticket", {"subject": "second"}) == "right"
        assert await trial.outcome(agent, trial.lose_reply, "create_ticket", {"subject": "third"}) == "stuck"


async def test_a_rule_in_a_policy_file_is_edited_there_and_keeps_its_variables(trial, shop, monkeypatch):
    monkeypatch.setenv("PREFIX", "args")
    own = trial.file.with_name("own.yaml")
    own.write_text(
        "tools:\n  get_order: read\n  pay_order: {learn: {tool: get_order, args: {id: '${PREFIX}.order_id'}}}"
    )
    configure(trial, "policy: own.yaml")
    monkeypatch.setattr("tests.learning.harness.ENVIRONMENT", {"PREFIX": "args"})
    await trial.learn_from(PAY)
    assert json.loads(await trial.suggest("--write", "--json"))["written"] == [str(own)]
    assert trial.rule("pay_order").verify and "${PREFIX}" in own.read_text()


@pytest.mark.parametrize(("name", "why"), [("pay_*", "is the pattern"), ("pay_order", "same policy file")])
async def test_one_tools_evidence_makes_no_probe_for_others(trial, shop, name, why):
    own = trial.file.with_name("own.yaml")
    own.write_text(rules := f"tools: {{get_order: read, '{name}': {{learn: {LEARN}}}}}")
    configure(trial, "policy: own.yaml", f"  other: {{url: '{trial.upstream.url}/other', policy: ./own.yaml}}")
    async with trial.gateway() as agent:
        await agent.call(*PAY, path="/mcp/shop")
    assert why in await trial.suggest("--write", "--upstream", "shop")
    assert own.read_text() == rules


async def test_check_finds_a_learned_read_that_can_never_be_made(trial, shop):
    rules = """
        tools:
          get_order: read
          refund: {learn: [{tool: pay_order, args: [order_id]}, {tool: get_order, upstream: gone}]}
          pay_order: {learn: {tool: get_order, args: {id: args.order}}}
          add_item: {verify: {tool: get_order, args: {id: args.order_id}, compare: true,
                              absent: before.total > 0, absent_after: 1m}}
    """
    configure(trial, rules)
    findings = json.loads((await onceward("policy", "check", trial.file, "--live", "--json")).stdout)["findings"]
    assert [finding["text"].partition(",")[0] for finding in findings] == [
        "learn calls pay_order",
        'learn: there is no upstream "gone"',
        "learn names the argument order",
    ]

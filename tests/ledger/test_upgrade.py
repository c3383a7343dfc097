"""Work that an earlier release left unfinished goes on after the upgrade, on either database."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from gateway.config.fields import SQLITE_PREFIX
from tests.ledger.busy_specimen import FOLDER, RULES, call
from tests.support.client import until
from tests.support.commands import onceward
from tests.support.faults import connect
from tests.support.shop import decide, open_shop
from tests.support.trip import statuses


@pytest.fixture(params=sorted(FOLDER.iterdir()), ids=lambda folder: folder.name)
def old(request, gateways, upstream):
    """Lays the specimen out as the test's ledger, and gives what is known of it."""
    database = "sqlite" if gateways.ledger_url.startswith(SQLITE_PREFIX) else "postgres"
    script = (request.param / f"{database}.sql").read_text()
    with connect(gateways.ledger_url) as connection:
        if database == "sqlite":
            connection.executescript(script)
        else:
            connection.execute(script)
    known = SimpleNamespace(**json.loads((request.param / f"{database}.json").read_text()))
    gateways.clock.set(known.written_at)
    open_shop(upstream)
    upstream.effects.extend(map(tuple, known.effects))
    known.new_effects = lambda: upstream.effects[len(known.effects) :]
    return known


async def test_each_retry_meets_its_old_operation(gateways, old):
    agent = await gateways.start(RULES, upstream="default: once")
    expected = {
        "planned": "replayed",
        "keyed": "replayed",
        "unnamed": "replayed",
        "held": "approval_required",
        "held with probes": "approval_required",
        "unknown": "outcome_unknown",
        "unknown keyed": "outcome_unknown",
        "missed": "replayed",
        "missed repeatable": "replayed",
    }

    answers = {name: await call(agent, name) for name in expected}

    assert {name: (it.verdict, it.operation) for name, it in answers.items()} == {
        name: (verdict, old.operations[name]) for name, verdict in expected.items()
    }
    assert old.new_effects() == []


async def test_restarted_agent_meets_its_unfinished_operations_from_a_new_run(gateways, old):
    agent = await gateways.start(RULES)

    for name in ("held", "unknown", "missed", "keyed"):
        assert (name, (await call(agent, name, run=f"new {name}")).operation) == (name, old.operations[name])
    assert (await call(agent, "unknown", key="a new key")).verdict == "outcome_unknown"
    assert old.new_effects() == []


async def test_approvals_given_before_and_after_the_upgrade_each_send_once(gateways, old):
    agent = await gateways.start(RULES)
    for name in ("held", "held with probes"):
        assert (await decide(agent, old.operations[name])).status_code == 200

    for name in ("held", "approved", "held with probes", "approved with probes"):
        answers = await asyncio.gather(*(call(agent, name) for _ in range(3)))
        assert sorted((it.verdict, it.operation) for it in answers) == [
            (verdict, old.operations[name]) for verdict in ("executed", "replayed", "replayed")
        ]
    assert old.new_effects() == [
        ("wire", {"to": "ann"}),
        ("wire", {"to": "bob"}),
        ("refund", {"id": 1}),
        ("refund", {"id": 2}),
    ]


async def test_plan_still_binds_its_run(gateways, old):
    agent = await gateways.start(RULES)

    assert (await agent.call("charge", {"amount": 3}, run="planned")).verdict == "denied"
    assert (await agent.call("notify", {"to": "ann"}, run="planned", step="notify")).verdict == "executed"
    assert await statuses(agent, "planned") == ["executed", "executed"]


async def test_old_write_is_undone_once(gateways, old):
    agent = await gateways.start(RULES)

    await agent.act("/v1/runs/planned/compensate")

    async def undone():
        return (await statuses(agent, "planned"))[0] == "compensated"

    await until(undone)
    assert old.new_effects() == [("cancel", {"id": 1})]


async def test_old_key_signs_new_certificates_and_verifies_old_ones(gateways, old, tmp_path):
    agent = await gateways.start(RULES)
    (tmp_path / "keys.json").write_text(json.dumps(old.keys))
    certificates = [old.certificate, await agent.act("/v1/runs/certified/certificate")]

    assert (await agent.api("GET", "/v1/keys")).json() == old.keys
    for certificate in certificates:
        (path := tmp_path / "certificate.json").write_text(json.dumps(certificate, separators=(",", ":")))
        result = await onceward("certificate", "verify", path, "--key", tmp_path / "keys.json", "--require-complete")
        assert result.exit_code == 0, result.output

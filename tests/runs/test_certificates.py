"""A certificate says no more than was seen, and cannot be changed unnoticed."""

import base64
import hashlib
import json
from pathlib import Path

import pytest
from securesystemslib.dsse import Envelope
from securesystemslib.signer import SSlibKey

from gateway.runs import envelopes
from tests.support.commands import onceward
from tests.support.shop import TRIP, VERIFY, mail_is_down, rules
from tests.support.trip import PLAN, certified, declare, travel
from tests.support.upstream import lose_request

SPECIMENS = sorted((Path(__file__).parent / "specimens").iterdir(), key=lambda folder: int(folder.name))


async def saved(agent, folder, name="certificate.json"):
    (folder / "keys.json").write_text((await onceward("certificate", "keys", gateway=agent)).stdout)
    assert (await onceward("runs", "certify", "r", "-o", folder / name, gateway=agent)).exit_code == 0
    return folder / name


async def verify(path, key, *flags):
    result = await onceward("certificate", "verify", path, "--key", key, "--json", *flags)
    return result.exit_code, json.loads(result.stdout)


async def test_complete_run_verifies_offline_and_with_another_library_and_no_byte_can_change(gateways, tmp_path):
    agent = await gateways.start(TRIP)
    await declare(agent), await travel(agent)
    path = await saved(agent, tmp_path)
    await agent.stop()

    status, report = await verify(path, tmp_path / "keys.json", "--require-complete")

    assert (status, report["complete"], report["expiry"]) == (0, True, {"expired": False, "expires": None})
    raw, (public,) = path.read_bytes(), envelopes.public_keys((tmp_path / "keys.json").read_bytes())
    key = SSlibKey(report["signer"]["key"], "ed25519", "ed25519", {"public": public.hex()})
    assert Envelope.from_dict(json.loads(raw)).verify([key], 1)
    changed = (raw[:at] + bytes([raw[at] ^ bit]) + raw[at + 1 :] for at in range(len(raw)) for bit in (1, 2))
    assert not any(envelopes.verify(it, [public]).integrity for it in changed)


def test_latest_format_has_a_specimen():
    assert SPECIMENS[-1].name == str(envelopes.FORMAT), "make one with `python -m tests.runs.specimen`"


@pytest.mark.parametrize("folder", SPECIMENS, ids=lambda folder: folder.name)
@pytest.mark.parametrize(("outcome", "left"), [("complete", []), ("incomplete", ["unknown"])])
async def test_specimen_still_verifies_and_says_what_it_said(folder, outcome, left):
    _, report = await verify(folder / f"{outcome}.json", folder / "keys.json")

    assert (report["integrity"], report["signer"]["trusted"], report["outcome"]) == (True, True, outcome)
    assert ([it["kind"] for it in report["outstanding"]], bool(report["expiry"]["expires"])) == (left, bool(left))


@pytest.mark.parametrize("flaw", ["unknown", "end_state", "unconfirmed"])
async def test_run_with_a_flaw_is_never_complete_and_its_certificate_expires(gateways, upstream, flaw):
    agent = await gateways.start(TRIP)
    wrong_room = {"end": [PLAN["end"][0] | {"args": {"room": 8}}]}
    await declare(agent, PLAN | (wrong_room if flaw == "end_state" else {}))
    if flaw == "unknown":
        upstream.next("notify", lose_request)
    await travel(agent)
    extra = await agent.call("print", run="r") if flaw == "unconfirmed" else None

    said = await certified(agent)

    assert (said["complete"], [it["kind"] for it in said["outstanding"]]) == (False, [flaw])
    assert said["expires"] > said["issued_at"]
    if extra:
        await agent.act(f"/v1/operations/{extra.operation}/accept")
        assert (await certified(agent))["complete"]


async def test_expiry_and_a_foreign_signer_are_reported_apart(gateways, tmp_path):
    gateways.clock.set(gateways.clock() - 25 * 3_600_000)
    agent = await gateways.start()
    await agent.call("print", run="r")
    path = await saved(agent, tmp_path)

    status, report = await verify(path, base64.b64encode(bytes(range(32))).decode())

    assert (status, report["integrity"], report["signer"]["trusted"], report["expiry"]["expired"]) == (
        1,
        True,
        False,
        True,
    )
    assert (await verify(path, tmp_path / "keys.json"))[0] == 1


async def test_replicas_share_keys_and_old_certificates_outlast_a_rotation(gateways, tmp_path):
    one, other = await gateways.start(TRIP), await gateways.start(TRIP)
    await travel(one)
    old = await saved(one, tmp_path, "old.json")
    await onceward("certificate", "rotate", gateway=other)
    new = await saved(one, tmp_path, "new.json")

    reports = [await verify(path, tmp_path / "keys.json") for path in (old, new)]

    assert [status for status, _ in reports] == [0, 0]
    assert reports[0][1]["signer"] != reports[1][1]["signer"]


async def test_named_ranges_hold_when_windows_have_passed_and_the_run_is_resumed(gateways, upstream):
    agent = await gateways.start(TRIP)
    (
        await agent.call("print", run="r", step="first"),
        await agent.call("post", run="r"),
        await agent.call("book", {"room": 7}, run="r"),
    )
    await agent.act("/v1/runs/r/compensate", back_to=(await agent.operations(tool="post"))[0]["id"])
    said = await certified(agent)
    await agent.act("/v1/runs/r/resume")
    gateways.clock.skip("2d")

    verdicts = [
        (await agent.call(*call, run="r")).verdict for call in (("post",), ("book", {"room": 7}), ("book", {"room": 8}))
    ]

    assert [(it["why"], len(it["steps"])) for it in said["must_not_resume"]] == [("executed", 2), ("compensated", 1)]
    assert verdicts == ["denied", "released", "executed"]


async def test_digest_of_the_events_can_be_worked_out_from_the_record(gateways):
    agent = await gateways.start(TRIP)
    await declare(agent), await travel(agent)
    said = await certified(agent)

    lines = map(json.loads, (await agent.api("GET", "/v1/runs/r/record")).text.splitlines())
    events = [
        json.dumps(it, sort_keys=True, separators=(",", ":"), ensure_ascii=False) + "\n"
        for it in lines
        if it["type"] == "event"
    ]

    assert hashlib.sha256("".join(events[: said["events"]]).encode()).hexdigest() == said["events_digest"]


@pytest.mark.parametrize("fate", ["held", "failed"])
async def test_step_with_an_open_write_is_not_complete(gateways, upstream, fate):
    agent = await gateways.start(
        rules(VERIFY, "many_per_step: true", "no_effect: true", 'approval: {when: "args.id == 9"}')
    )
    await agent.call("refund", {"id": 7}, run="r", step="refunds")
    upstream.next("refund", mail_is_down)
    await agent.call("refund", {"id": 9 if fate == "held" else 8}, run="r", step="refunds")
    assert (upstream.count("refund"), (await certified(agent))["complete"]) == (1, False)

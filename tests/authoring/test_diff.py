"""`policy diff` shows every edit that can change how a call is treated. It and `policy check` need no secret."""

import json
from dataclasses import fields

import pytest

from gateway import shipped
from gateway.config.config import Config
from gateway.tools.authoring import policy_diff
from tests.support.commands import onceward

CONFIG = """
listen: 0.0.0.0:8484
ledger: ${LEDGER_URL}
tls: {cert: /run/secrets/tls.crt, key: /run/secrets/tls.key}
webhooks: [{url: "${HOOK_URL}", secret: "${HOOK_SECRET}"}]
budgets: {run: {writes: 20}}
prices: {house: {input: 3, output: 15}}
principals:
  bot: {token: "${BOT_TOKEN}", tools: ["*"]}
  lead: {token: "${LEAD_TOKEN}", role: approver}
upstreams:
  files: {command: [files, "${FILES_ROOT}"], cwd: "${FILES_ROOT}", env: {KEY: "${FILES_KEY}"}, policy: preset:time}
  shop:
    url: https://shop.example/mcp?key=hush
    headers: {authorization: "Bearer ${SHOP_TOKEN}"}
    default: once
    tools:
      get_*: read
      "*_order": idempotent
      get_secret: deny
      refund:
        approval: {when: args.amount > 100}
        sums: [{of: args.amount, max: 1000}]
        cases:
          - {when: args.amount == 0, effect: read}
          - {when: args.amount < 5, window: 1h}
"""
FIRST, SECOND = "{when: args.amount == 0, effect: read}", "{when: args.amount < 5, window: 1h}"


@pytest.fixture
def diff(tmp_path):
    async def run(written, edited, *more, text=CONFIG):
        assert written in text
        (tmp_path / "old.yaml").write_text(text)
        (tmp_path / "new.yaml").write_text(text.replace(written, edited))
        return await onceward("policy", "diff", tmp_path / "old.yaml", tmp_path / "new.yaml", *more)

    return run


def changes_in(done):
    report = json.loads(done.stdout)
    assert done.exit_code == report["differs"]
    of_tools = [f"{tool['tool']}: {change['setting']}" for tool in report["tools"] for change in tool["changes"]]
    return [change["setting"] for change in report["settings"]] + of_tools


@pytest.mark.parametrize(
    ("written", "edited", "expected"),
    [
        ("> 100", "> 500", ["refund: approval.when"]),
        ("max: 1000", "max: 1000.5", ["refund: sums[0].max"]),
        ("< 5", "< 50", ["refund: cases[1].when"]),
        ("window: 1h", "window: 2h", ["refund: cases[1].window"]),
        (f"{FIRST}\n          - {SECOND}", f"{SECOND}\n          - {FIRST}", ["refund: cases[0]", "refund: cases[1]"]),
        ("default: once", "default: deny", ["(any other tool): effect"]),
        ("      get_secret: deny\n", "", ["get_secret: effect"]),
        ("get_*: read", "get_*: deny", ["get_*: effect"]),
        ("get_*: read", "get_?*: read\n      get_: read", []),
        ('"*_order"', '"*_order": idempotent\n      "*_x": idempotent\n      "*_y"', ["*_x: effect", "*_y: effect"]),
        ("get_*: read", "get_****: read", ["*_order and get_*: effect"]),
        ("writes: 20", "writes: 2", [f"{at}budgets.run.writes" for at in ("", "principals.bot.", "principals.lead.")]),
        ("input: 3", "input: 4", ["prices.house.input"]),
        ('tools: ["*"]', "tools: [refund], autonomy: draft", ["principals.bot.autonomy", "principals.bot.tools"]),
        ("role: approver", "role: operator", ["principals.lead.role"]),
        ("default: once", "default: once\n    mode: observe", ["upstreams.shop.mode"]),
        ("key=hush", "key=hush2", ["upstreams.shop.url"]),
        ("budgets:", "loops: false\nelicit: false\nbudgets:", ["loops", "elicit"]),
        ("window: 1h", "window: 60m", []),
        ("get_*: read", "# Reads.\n      get_*: {effect: READ, scope: run}\n      get_more: read", []),
        ("0.0.0.0:8484", "0.0.0.0:9000", []),
    ],
)
async def test_edit_shows_as_what_it_changes(diff, written, edited, expected):
    done = await diff(written, edited, "--json")
    assert changes_in(done) == expected
    assert "hush" not in done.stdout


async def test_presets_and_policy_files_are_compared_by_their_rules(diff, tmp_path):
    assert "write_file: effect" in changes_in(await diff("preset:time", "preset:filesystem", "--json"))
    assert (
        await onceward("policy", "diff", "preset:time", tmp_path / "old.yaml", "--upstream", "files")
    ).exit_code == 0
    assert (await onceward("policy", "diff", "preset:time", tmp_path / "old.yaml")).exit_code == 2
    shop = shipped.folder("policies") / "examples" / "shop.yaml"
    assert (await onceward("policy", "diff", "preset:stripe", shop)).exit_code == 1


@pytest.mark.parametrize(
    ("written", "edited", "expected"),
    [
        ("> 100", "> 500", [(1, "approval_required", "executed")]),
        ('tools: ["*"]', "tools: [refund]", [(3, "forwarded", "not_granted")]),
        ('tools: ["*"]', "autonomy: draft", [(0, "executed", "approval_required")]),
        ("max: 1000", "max: 2000", []),
    ],
)
async def test_recorded_calls_that_would_be_decided_differently_are_named(diff, tmp_path, written, edited, expected):
    calls = [*({"tool": "refund", "args": {"amount": amount}} for amount in (50, 200, 600)), {"tool": "get_stock"}]
    (tmp_path / "calls.jsonl").write_text("\n".join(json.dumps(it | {"run": "r", "principal": "bot"}) for it in calls))

    done = await diff(written, edited, tmp_path / "calls.jsonl", "--upstream", "shop", "--json")

    assert [(it["call"], it["old"], it["new"]) for it in json.loads(done.stdout)["calls"]["changed"]] == expected


async def test_text_shows_both_thresholds_and_a_bad_file_exits_with_2(diff):
    assert "approval.when  args.amount > 100  ->  args.amount > 500" in (await diff("> 100", "> 500")).stdout
    done = await diff("approval:", "aproval:")
    assert done.exit_code == 2 and "new.yaml:22" in done.stderr


def test_each_field_of_the_configuration_is_compared_or_known_not_to_matter():
    assert {field.name for field in fields(Config)} == {*policy_diff.PLAIN_SETTINGS, *policy_diff.OTHER_FIELDS}


@pytest.mark.parametrize(
    ("written", "edited", "status", "said"),
    [
        ("", "", 0, "BOT_TOKEN, FILES_KEY"),
        ("role: approver", "rol: approver", 2, 'did you mean "role"'),
        ("LEAD_TOKEN", "BOT_TOKEN", 2, "the same token"),
        ("max: 1000", 'max: "${MOST}"', 2, "MOST is not set"),
        ("writes: 20", 'writes: "${MOST}"', 2, "MOST is not set"),
        ("when: args.amount > 100", "by: bot", 2, "an agent cannot approve"),
    ],
)
async def test_check_needs_no_secret_and_still_finds_mistakes(tmp_path, written, edited, status, said):
    (tmp_path / "onceward.yaml").write_text(CONFIG.replace(written, edited))
    done = await onceward("policy", "check", tmp_path / "onceward.yaml")
    assert (done.exit_code, said in done.stderr) == (status, True), done.output

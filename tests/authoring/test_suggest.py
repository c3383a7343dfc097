"""`onceward policy suggest` drafts the rules that are missing, and leaves the rest of the file alone."""

import json
from pathlib import Path

import pytest

from gateway.config.load import load_file
from tests.support.commands import onceward

FILE = Path("onceward.yaml")


@pytest.fixture
def config(write, upstream, tools):
    tools += ({"name": name, "inputSchema": {"type": "object"}} for name in ("get_order", "send_invoice", "xyzzy"))
    return lambda fields="": write("onceward.yaml", f"# Mine.\nupstreams:\n  shop:\n    url: {upstream.url}\n{fields}")


def effects():
    policy = load_file(FILE).upstreams["shop"].policy
    rules = {tool: policy.rule_for(tool) for tool in ("get_order", "send_invoice", "xyzzy")}
    return {tool: rule.effect for tool, rule in rules.items() if rule.origin}


async def test_drafts_are_shown_and_written_only_when_asked(config):
    config()
    before = FILE.read_text()
    shown = await onceward("policy", "suggest")
    assert (shown.exit_code, FILE.read_text()) == (0, before)
    assert (
        shown.stdout.index("xyzzy") < shown.stdout.index("send_invoice: once") < shown.stdout.index("get_order: read")
    )

    assert "Wrote 2 rules to onceward.yaml" in (await onceward("policy", "suggest", "--write")).stdout
    assert effects() == {"get_order": "read", "send_invoice": "once"}
    written = FILE.read_text()
    assert written.startswith(before)
    assert "nothing to write" in (await onceward("policy", "suggest", "--write")).stdout
    assert FILE.read_text() == written


async def test_rules_of_patterns_and_policy_files_are_left_as_they_are(config, write):
    write("own.yaml", "tools: {'get_*': deny}  # Mine too.\n")
    config("    policy: [preset:git, own.yaml]\n")
    report = json.loads((await onceward("policy", "suggest", "--write", "--json")).stdout)
    assert report["written"] == ["onceward.yaml"]
    assert effects() == {"get_order": "deny", "send_invoice": "once"}


async def test_a_read_is_only_offered_for_a_rule_that_a_person_wrote(config, tools):
    tools.append({"name": "list_invoices"})
    config("    tools: {send_invoice: once, get_order: read, list_invoices: read}\n")
    before = FILE.read_text()
    assert "send_invoice  learn: {tool: list_invoices}" in (await onceward("policy", "suggest", "--write")).stdout
    assert FILE.read_text() == before


async def test_no_tool_is_let_through_where_the_default_denies_it(config):
    config("    default: deny\n")
    assert (await onceward("policy", "suggest", "--write")).exit_code == 0
    assert effects() == {}


async def test_a_tool_whose_annotations_are_trusted_is_left_to_them(config, tools):
    tools[1]["annotations"] = {"idempotentHint": True}
    config("    trust_annotations: true\n")
    await onceward("policy", "suggest", "--write")
    assert effects() == {"get_order": "read"}


async def test_a_server_that_is_down_does_not_hold_up_the_others(config):
    config("  gone:\n    command: [no-such-server]\n")
    result = await onceward("policy", "suggest", "--write", "-c", FILE)
    assert result.exit_code == 1 and "cannot list the tools of gone" in result.stderr
    assert effects() == {"get_order": "read", "send_invoice": "once"}


async def test_a_tools_name_stays_a_name(config, tools):
    tools[:] = [{"name": name} for name in ("get_*", "get_a\n    default: read\x1b[2J", "get_${HOME}")]
    config()
    result = await onceward("policy", "suggest", "--write")
    policy = load_file(FILE).upstreams["shop"].policy
    assert "\x1b" not in result.stdout and policy.default.effect == "once" and effects() == {}


async def test_a_policy_file_is_no_configuration(write):
    result = await onceward("policy", "suggest", "-c", write("own.yaml", "tools: {pay: once}"))
    assert result.exit_code == 2 and "names no server" in result.stderr

"""What users and ledgers depend on, and a rename in the code would change without a sound.

Each test compares with a file in this folder. After a change that is meant, run it with RECORD=1 and read the diff.
"""

import json
import os
import re
from pathlib import Path

import typer

from gateway import shipped
from gateway.cli.main import app
from gateway.config.load import load_file, load_rules
from gateway.core.refusals import Cause
from tests.support.shop import BEFORE, VERIFY, claim_success, open_shop, rules
from tests.support.upstream import commit_then_fail, lose_reply

HERE = Path(__file__).parent


def check(name, found):
    path = HERE / f"{name}.json"
    if os.environ.get("RECORD"):
        path.write_text(json.dumps(found, indent=1, ensure_ascii=False) + "\n")
    assert json.loads(json.dumps(found)) == json.loads(path.read_text())


def test_digests_of_rules_and_of_the_policy():
    """Ledgers store them, and an approval is void once its rule's digest changes."""
    config = load_file(HERE / "every_field.yaml", environment={})
    (layer,) = config.upstreams["shop"].policy.layers
    digests = {name: [variant.digest for variant in rule.variants] for name, rule in layer.rules.items()}
    example = load_rules(shipped.folder("policies") / "examples/shop.yaml")
    check("digests", digests | {"(policy)": config.digest, "(example)": example.digest})


def test_causes_keep_their_stored_names():
    check("causes", {cause.name.lower(): [cause.reason, cause.retry] for cause in Cause})


async def test_openapi(gateways):
    described = (await (await gateways.start()).api("GET", "/v1/openapi.json")).json()
    check("openapi", described | {"servers": None})


def test_help():
    def described(command):
        options = {"/".join(it.opts): getattr(it, "help", None) for it in command.params}
        inner = {name: described(it) for name, it in getattr(command, "commands", {}).items()}
        return {"help": command.help, "options": options} | ({"commands": inner} if inner else {})

    check("help", described(typer.main.get_command(app)))


async def test_answers_and_receipts(gateways, upstream):
    open_shop(upstream)
    tools = (
        f"{rules(VERIFY, BEFORE)}\nwipe: deny\nwire: {{approval: true}}\ntry: {{mode: shadow}}\nsee: {{mode: observe}}"
    )
    agent = await gateways.start(tools, top="budgets: {run: {calls: 4}}", upstream="default: once")
    upstream.next("mail", lose_reply), upstream.next("book", commit_then_fail)
    upstream.next("refund", lose_reply), upstream.next("refund", claim_success)
    scenes = {
        "read": [("get_order", 1, None)] * 5,
        "repeat": [("charge", 1, None)] * 2,
        "key": [("charge", 2, "k"), ("charge", 2, "k"), ("charge", 3, "k")],
        "lost": [("mail", 1, None), ("mail", 1, None), ("mail", 2, None)],
        "error": [("book", 1, None)] * 2,
        "probed": [("refund", 1, None), ("refund", 1, None), ("refund", 2, None)],
        "refused": [("wipe", 1, None), ("wire", 1, None)],
        "shadow": [("try", 1, None)] * 2,
        "observe": [("see", 1, None)] * 2,
    }
    answers = {
        run: [(await agent.call(tool, {"id": n}, run=run, key=key, request_id=1)).message for tool, n, key in calls]
        for run, calls in scenes.items()
    }
    text = re.sub(r"op_\w{26}", "OPERATION", json.dumps(answers).replace(agent.url, "URL"))
    check("answers", json.loads(re.sub(r"\d{4}-[\d-]+T[\d:.]+Z", "TIME", text)))

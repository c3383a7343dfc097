"""A setting that is added to the rule's schema needs nothing else, and leaves stored digests as they are."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gateway

TESTS = Path(__file__).parents[1]
SETTINGS = """
from gateway.config.fields import Count, Duration, Section

class Cooldown(Section):
    wait: Duration
    free_calls: Count = 0
"""
LINE = "    cooldown: Annotated[Cooldown | None, OrFalse] = None\n"
POLICY = """
tools:
  plain: once
  pay: {cooldown: {wait: 2s}}
  ship: {cooldown: {wait: 2s, free_calls: 1}}
  mail:
    cooldown: {wait: 2s}
    cases: [{when: args.a, window: 1h}, {when: args.b, cooldown: {wait: 3s}}, {when: args.c, cooldown: false}]
"""
SCRIPT = """
import json, pathlib, sys
from gateway.config.load import load_file, load_rules
from gateway.config.sections import PolicyFile
from gateway.tools.authoring.editors import json_schema

(upstream,) = load_rules(pathlib.Path("policy.yaml")).upstreams.values()
print(json.dumps({
    "waits": [rule.cooldown and rule.cooldown.wait for rule in upstream.policy.rule_for("mail").variants],
    "digests": [upstream.policy.rule_for(tool).digest for tool in ("plain", "pay", "ship")],
    "policy": load_file(pathlib.Path(sys.argv[1]), environment={}).digest,
    "schema": list(json_schema(PolicyFile, "")["definitions"]["Cooldown"]["properties"]),
}))
"""


def test_one_line_in_the_schema_is_enough(tmp_path):
    copy = shutil.copytree(Path(gateway.__file__).parent, tmp_path / "gateway", ignore=shutil.ignore_patterns("static"))
    (copy / "features" / "cooldown").mkdir()
    (copy / "features" / "cooldown" / "settings.py").write_text(SETTINGS)
    rules = copy / "config" / "rules.py"
    source = rules.read_text().replace("    poll: bool", LINE + "    poll: bool")
    rules.write_text("from gateway.features.cooldown.settings import Cooldown\n" + source)
    (tmp_path / "policy.yaml").write_text(POLICY)

    command = [sys.executable, "-c", SCRIPT, TESTS / "pinned" / "every_field.yaml"]
    found = json.loads(subprocess.check_output(command, cwd=tmp_path))

    pinned = json.loads((TESTS / "pinned" / "digests.json").read_text())
    assert found["waits"] == [2000, 2000, 3000, None]
    assert found["schema"] == ["wait", "free_calls"]
    assert (found["digests"][0], found["policy"]) == (pinned["plain"][0], pinned["(policy)"])
    assert len(set(found["digests"])) == 3

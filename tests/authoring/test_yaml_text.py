import pytest

from gateway.config import yaml_text
from gateway.config.document import read_document
from gateway.config.load import load_rules
from gateway.tools.authoring import initial_config
from gateway.tools.authoring.client_config import ServerEntry
from gateway.tools.authoring.drafting.draft import Draft
from gateway.tools.authoring.suggestions import rule_lines
from gateway.tools.authoring.surveying import SurveyedServer
from gateway.tools.reliability.autonomy import RuleChange, policy_changes

NAMES = [
    *"a,b a:b a: \u201ca\u201d a\u200bb a\xadb \ufeffa".split(),
    *"* a? [p]ay ${HOME} << null 404 - !a &a #a \xe9 \U0001f600".split(),
    *["a\xa0b", "a: b", " a ", "x\n  pay: read", "a\u2028\x85\x7f'\"\\ #", "long," * 50],
]


def of_init():
    server = ServerEntry("s", {"url": "http://127.0.0.1:1"}, ())
    drafts = dict.fromkeys(NAMES, Draft({"effect": "once"}, "a reason\n      pay: read"))
    return initial_config.config_text([SurveyedServer(server, drafts=drafts)], {})


def of_the_console():
    return "tools:\n" + rule_lines(dict.fromkeys(NAMES, Draft({"effect": "once"}, "a reason")), 2)


def of_the_report():
    return policy_changes([RuleChange(None, name, None, ["a reason"], False) for name in NAMES], None)[0]["yaml"]


@pytest.mark.parametrize("suggested", [of_init, of_the_console, of_the_report])
def test_suggested_rules_load_and_name_only_their_tools(tmp_path, suggested):
    (path := tmp_path / "rules.yaml").write_text(text := suggested(), encoding="utf-8")
    (upstream,) = load_rules(path, {}).upstreams.values()
    assert [name for name in NAMES if upstream.policy.rule_for(name).origin is None] == []
    assert [name for name in ("pay", "ab") if upstream.policy.rule_for(name).origin] == []
    assert text.replace("\n", "").isprintable()


def test_values_are_read_back_as_they_were(tmp_path):
    values = {"rule": {"a,b": [name for name in NAMES if "$" not in name]}}
    (path := tmp_path / "values.yaml").write_text(yaml_text.mapping(values), encoding="utf-8")
    document = read_document(path, "values.yaml", {})
    assert (document.problems, document.data) == ([], values)

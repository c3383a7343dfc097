"""Each YAML example passes the check that a reader would give its kind of file."""

import re

import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

from gateway.cli.main import app
from gateway.features.plans.settings import Plan
from gateway.tools.authoring.plan_files import read_plan
from tests.docs.test_manual import CHECKOUT, PAGES

FENCED = r"^```ya?ml\n(.*?)^```"
IN_A_SCRIPT = r"\.yaml <<'END'\n(.*?)^END"
FILES = sorted([*(CHECKOUT / "docs").rglob("*.yaml"), *(CHECKOUT / "policies" / "examples").glob("*.yaml")])
EXAMPLES = {str(path.relative_to(CHECKOUT)): path.read_text() for path in FILES} | {
    f"{path.name}-{number}": fenced or scripted
    for path in PAGES
    for number, (fenced, scripted) in enumerate(re.findall(f"{FENCED}|{IN_A_SCRIPT}", path.read_text(), re.M | re.S), 1)
}


def test_every_kind_of_example_is_found():
    assert {"README.md-1", "docs/tutorial/plan.yaml"} <= EXAMPLES.keys()
    assert any(text.startswith("task: refund-order") for text in EXAMPLES.values())


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_is_in_order(name, tmp_path):
    text, path = EXAMPLES[name], tmp_path / "example.yaml"
    path.write_text(text)
    fields = YAML(typ="safe", pure=True).load(text).keys()
    if fields <= Plan.model_fields.keys():
        assert read_plan(path).keys() == fields
    else:
        secrets = {variable: variable for variable in re.findall(r"\$\{(\w+)\}", text)}
        result = CliRunner().invoke(app, ["policy", "check", str(path)], env=secrets)
        assert (result.exit_code, result.output) == (0, f"{path} is in order.\n")

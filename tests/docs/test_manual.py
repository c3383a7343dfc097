"""The manual's links lead somewhere, and it names all that the code offers."""

import ast
import json
import re
from enum import StrEnum
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gateway.auth.authentication import METADATA_PATH
from gateway.cli.main import app
from gateway.config import config, rules, sections, team
from gateway.config.config import Topic
from gateway.core.operation import State
from gateway.core.refusals import Cause
from gateway.features.approvals import settings as approvals
from gateway.features.budgets import settings as budgets
from gateway.features.costs import settings as costs
from gateway.features.costs.settings import Usage
from gateway.features.loops import settings as loops
from gateway.features.modes import settings as mode_settings
from gateway.features.plans import settings as plan_settings
from gateway.features.probes import settings as probes
from gateway.features.undo import settings as undo
from gateway.operator.api import app as api_app
from gateway.operator.api import openapi
from gateway.operator.api.app import ROUTES
from gateway.pipeline import request
from gateway.runs import failures, steps
from gateway.upstreams.stdio.child import INHERITED

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]
SOURCE = "".join(path.read_text() for path in (CHECKOUT / "gateway").rglob("*.py"))
SECTIONS = {
    "Top level": ("configuration", sections.ConfigFile),
    "Capture": ("configuration", rules.Capture),
    "Sums": ("budgets", budgets.Sum),
    "Loops": ("budgets", loops.LoopRule),
    "Prices": ("budgets", costs.PriceSection),
    "Webhooks": ("operating", sections.WebhookSection),
    "Upstreams": ("configuration", sections.UpstreamSection),
    "Rules": ("configuration", sections.RuleSection),
    "Business keys": ("configuration", rules.BusinessKey),
    "Limits": ("configuration", config.Limits),
    "Principals": ("configuration", sections.PrincipalSection),
    "JWTs": ("configuration", sections.JwtSection),
    "Slack": ("teams", team.SlackSection),
    "Single sign-on": ("teams", team.Sso),
    "forward_key": ("checks", rules.ForwardKey),
    "verify": ("checks", probes.Verify),
    "before": ("checks", probes.Before),
    "Approvals": ("checks", approvals.Approval),
    "Owners": ("checks", approvals.OwnersSection),
    "undo": ("runs", undo.Undo),
    "The plan": ("runs", plan_settings.Plan),
    "Steps": ("runs", plan_settings.Step),
    "Start and end conditions": ("runs", plan_settings.Condition),
}


def page(name):
    return (CHECKOUT / "docs" / f"{name}.md").read_text()


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.M | re.S)


def quoted(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def first_column(name, heading):
    """What is in backticks in the first cell of each row under this heading."""
    (section,) = re.findall(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", page(name), re.M | re.S)
    return quoted(" ".join(re.findall(r"^\|([^|]*)\|", section, re.M)))


def calls_in(path):
    """The function's name and the first argument of each call that starts with a string."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            yield ast.unparse(node.func), node.args[0].value


def reference():
    return quoted("".join(prose(CHECKOUT / "docs" / f"{name}.md") for name, _ in SECTIONS.values()))


def fields_in(shape):
    if isinstance(shape, dict):
        yield from shape.get("properties", ())
    for inner in shape.values() if isinstance(shape, dict) else shape if isinstance(shape, list) else ():
        yield from fields_in(inner)


@pytest.mark.parametrize("heading", SECTIONS)
def test_reference_lists_exactly_the_fields_of_a_section(heading):
    name, section = SECTIONS[heading]
    assert first_column(name, heading) == set(
        section.field_names() if hasattr(section, "field_names") else section.model_fields
    )


@pytest.mark.parametrize("kind", ["config", "policy"])
def test_reference_names_every_field_of_the_printed_schema(kind):
    printed = json.loads(CliRunner().invoke(app, ["policy", "schema", kind]).stdout)
    fields = set(fields_in(printed))
    assert {"tools", "absent_after"} <= fields
    assert fields - reference() == set()


def test_reference_names_every_choice():
    classes = [
        it
        for module in (rules, config, team, approvals, mode_settings, undo)
        for it in vars(module).values()
        if isinstance(it, type)
    ]
    choices = {choice.value for it in classes if issubclass(it, StrEnum) for choice in it}
    assert "hold_run" in choices
    assert choices - reference() == set()


def test_every_refusal_is_listed_with_its_retry():
    assert first_column("calling", "Refusals") == {cause.reason for cause in Cause}
    retries = dict(re.findall(r"^\| `(\w+)` \|([^|]*)\|[^|]*\|$", page("calling"), re.M))
    assert [cause.name for cause in Cause if cause.retry not in quoted(retries[cause.reason])] == []


def test_webhook_events_are_listed():
    assert first_column("operating", "Events") == set(Topic)


def test_tiers_statuses_and_failure_classes_are_listed():
    assert first_column("checks", "Tiers") == set(approvals.Tier)
    assert first_column("runs", "Statuses") == set(steps.StepStatus)
    assert first_column("runs", "Failure classes") == {*failures.Class, failures.CANNOT_TELL}


def test_policy_findings_are_listed():
    calls = [call for path in (CHECKOUT / "gateway" / "tools" / "authoring").glob("*.py") for call in calls_in(path)]
    assert first_column("adopting", "Check a policy") - {"kind"} == {
        kind for name, kind in calls if name == "PolicyFinding"
    }


def test_usage_fields_are_listed():
    assert first_column("budgets", "Usage") == set(Usage.model_fields)


def test_decision_table_has_every_state():
    assert first_column("promises", "The decision") == set(State)


def test_routes_are_listed():
    unguarded = {path for name, path in calls_in(Path(api_app.__file__)) if name == "StarletteRoute"}
    paths = openapi.describe(ROUTES)["paths"]
    served = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    others = {f"{'POST' if path.startswith('/slack/') else 'GET'} {path}" for path in (*unguarded, METADATA_PATH)}
    assert first_column("operating", "Routes") == served | others


def test_log_events_are_listed():
    calls = [call for path in (CHECKOUT / "gateway").rglob("*.py") for call in calls_in(path)]
    assert first_column("operating", "The log") == {
        event for name, event in calls if re.search(r"^logs\.|\.log(\.add_line)?$", name)
    }


def test_meta_keys_headers_and_notes_are_named():
    source = (CHECKOUT / "gateway" / "pipeline" / "request.py").read_text()
    both_ways = set(re.findall(r'_meta_or_header\(request, "onceward/(\w+)"', source))
    names = {
        *(f"onceward/{name}" for name in both_ways),
        *(f"onceward-{name}" for name in both_ways),
        *re.findall(r'"(onceward/\w+)"', SOURCE),
        *re.findall(r'(?:meta|headers)\.get\("([^"]+)"', source),
        *re.findall(r'"([^"]+)" in meta', source),
        *request._CHAT_KEYS,
    }
    assert {"onceward-turn", "onceward/receipt", "idempotency-key"} <= names
    assert [name for name in names if not re.search(rf'[`"]{re.escape(name)}[`"]', page("calling"), re.I)] == []
    notes = set(re.findall(r"\[onceward:(\w+)\]", SOURCE)) - {cause.reason for cause in Cause}
    assert first_column("calling", "Notes to the model") == {f"[onceward:{note}]" for note in notes}


def test_environment_variables_are_listed():
    listed = {name.removesuffix("NAME") for name in first_column("commands", "Environment")}
    assert listed == {*re.findall(r"\bONCEWARD_[A-Z_]+", SOURCE), "OTEL_*"}
    standard = set(re.findall(r"\bOTEL_[A-Z_]*[A-Z]\b", SOURCE))
    assert standard and {*standard, *INHERITED} <= set(
        re.findall(r"`(\w+)", page("operating") + page("budgets") + page("configuration"))
    )


def test_readme_leads_to_what_is_defended_and_what_is_not():
    assert "](docs/promises.md#what-it-defends-against)" in PAGES[0].read_text()
    assert re.search(r"^## What it does not defend against\n\n- ", page("promises"), re.M)


def test_architecture_names_files_that_exist():
    named = {name for name in quoted(page("architecture")) if "/" in name}
    assert named
    assert [name for name in named if not any(CHECKOUT.glob(f"gateway/{name}")) and not any(CHECKOUT.glob(name))] == []


def test_readme_links_to_every_page():
    assert [path.name for path in PAGES[1:] if f"]({path.relative_to(CHECKOUT)})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("path", [*PAGES, CHECKOUT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_relative_links_resolve(path):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(path)):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], link

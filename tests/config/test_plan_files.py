import json

import pytest

from gateway.config.document import BadConfig
from gateway.tools.authoring.plan_files import read_plan


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "plan").write_text(text, encoding="utf-8")
        return read_plan(tmp_path / "plan")

    return read


def test_json_that_escapes_an_emoji_gives_the_emoji(read):
    plan = {"goal": "Say 😀", "steps": [{"id": "a", "tool": "say", "args": {"😀": "😀"}}]}
    assert json.dumps(read(json.dumps(plan)), ensure_ascii=False) == json.dumps(plan, ensure_ascii=False)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("forbidden: [\u201crefund\u201d]", "curly quote"),
        ("steps: [{id: a, tool: b, args: {room:12}}]", "no space after it"),
        ("steps: {a: {tool: b}}", "steps: expected a list"),
        ("end: {tool: b, require: 'true'}", "end: expected a list"),
        ("steps: [{id: book, tool: b}, {id: tell, tool: b, after: Book}]", 'did you mean "book"?'),
    ],
)
def test_mistake_is_named(read, text, problem):
    with pytest.raises(BadConfig) as raised:
        read(text)
    assert problem in str(raised.value)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("steps:\n- id: a", ":3: steps[0].tool: this field is required"),
        ("strict: perhaps", ":2: strict: expected true or false"),
        ("mode: live", ":2: mode: expected 'shadow'"),
        ("goal: [a]", ":2: goal: expected text"),
        ("goal: " + "a" * 4001, ":2: goal: it is longer than the limit of 4000"),
        ('goal: "\\0"', ":2: goal: it must not contain a NUL"),
        ('goal: "\\ud800"', ":2: goal: it holds half of a surrogate pair"),
        ("steps: [{id: a, tool: b, args: [c]}]", ":2: steps[0].args: expected entries"),
        ("end: [" + "{tool: b, require: 'true'}," * 51 + "]", ":2: end: it has 51 entries, and the limit is 50"),
        ("stepz: []", ':2: unknown field "stepz"'),
        ("allowed:", ":2: allowed is empty"),
        ("steps:\n- id: a\n  tol: b", ':4: steps[0]: unknown field "tol"'),
        ("steps:\n- {id: a, tool: b}\n- {id: a, tool: b}", ":4: two steps have the id"),
        ("steps:\n- id: a\n  tool: b\n  after: c\n- {id: d, tool: b}", ':5: the step "a" comes after "c"'),
        ("steps:\n- {id: ab, tool: b, after: ab}\n- {id: a, tool: b}", ":3: these steps wait for each other"),
    ],
    ids=lambda value: value[:40],
)
def test_mistake_is_put_in_our_words_and_on_its_line(read, text, problem):
    with pytest.raises(BadConfig) as raised:
        read(f"task: t\n{text}")
    assert problem in str(raised.value)

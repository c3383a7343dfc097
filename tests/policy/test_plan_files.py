import json

import pytest

from gateway.authoring.plan_files import read_plan
from gateway.policy.document import BadConfig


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

"""Edits keep every shape of file, and change only what they were asked to."""

import codecs
import json
import re
import textwrap

import pytest

from gateway.config.document import read_document
from gateway.tools.authoring.config_saving import save_config
from gateway.tools.authoring.yaml_editing import Replacement, YamlFile
from gateway.tools.input_files import BadInput

TOOLS = ("upstreams", "a", "tools")
NEW = 'get_x: read  # why\n"x, y": {effect: read, poll: true}  # because\n'
ADDED = {"get_x": "read", "x, y": {"effect": "read", "poll": True}}
B = "  b: {url: 'http://b'}\n"
SHAPES = {
    "block": "# top\nupstreams:\n  a:\n    url: http://a  # one\n    tools:\n      pay: once  # mine\n\n# two\n" + B,
    "no tools": "upstreams:\n  a:\n    url: http://a\n" + B,
    "no last line end": "upstreams:\n  a:\n    url: http://a  # one",
    "empty": "upstreams:\n  a:\n    tools:  # one\n      # two\n    url: http://a\n",
    "empty and last": "upstreams:\n  a:\n    url: http://a\n    tools:",
    "null": "upstreams:\n  a:\n    tools: ~  # one\n    url: http://a\n",
    "empty braces": "upstreams:\n  a:\n    tools: {}  # one\n    url: http://a\n",
    "flow": "upstreams:\n  a:\n    tools: {pay: once}  # one\n    url: http://a\n",
    "flow with a last comma": "upstreams:\n  a:\n    url: http://a\n    tools: {\n      pay: once,  # one\n    }\n",
    "flow with a comma in a comment": "upstreams:\n  a:\n    url: http://a\n    tools: {pay: once  # a, b\n     }\n",
    "flow upstream": "upstreams:\n  a: {url: 'http://a'}  # one\n" + B,
    "all flow": "{upstreams: {a: {url: 'http://a', tools: {}}}}",
    "left out in flow": "upstreams: {a: {tools: , url: 'http://a'}}\n",
    "left out last in flow": "upstreams: {a: {url: 'http://a', env: }}\n",
    "document marks": "%YAML 1.2\n---\nupstreams:\n    'a':\n        url: http://a\n...\n",
    "indented root": "  upstreams:\n   a:\n    url: http://a\n    tools:\n",
    "list last": "upstreams:\n  a:\n    command:\n    - x\n    - y\n" + B,
    "text last": "upstreams:\n  a:\n    url: http://a\n    tools:\n      pay:\n        allow: |+\n          true\n\n"
    + B,
    "text at the end": "upstreams:\n  a:\n    url: http://a\n    tools:\n      pay:\n        allow: >\n          true",
    "wide characters": "# \U0001f600 é\nupstreams:\n  a:\n    url: http://a  # \U0001f600\n    tools: {é: once}\n",
    "anchored rule": "upstreams:\n  a:\n    url: http://a\n    tools:\n      pay: &r {effect: once}\n      tip: *r\n",
    "alias": "upstreams:\n  b: {tools: &t {pay: once}}\n  a:\n    url: http://a\n    tools: *t  # one\n",
    "alias in flow": "upstreams:\n  b: {url: 'http://b', tools: &t {pay: once}}\n  a: {url: 'http://a', tools: *t}\n",
    "alias of nothing": "upstreams:\n  b: {url: 'http://b', tools: &t {}}\n  a: {url: 'http://a', tools: *t}\n",
    "anchor": "upstreams:\n  a:\n    url: http://a\n    tools: &t  # one\n      pay: once\n  b: {tools: *t}",
    "empty anchor": "upstreams:\n  a:\n    url: http://a\n    tools: &t {}\n  b: {url: 'http://b', tools: *t}",
    "anchor on nothing": "upstreams:\n  a:\n    url: http://a\n    tools: &t\n  b: {url: 'http://b', tools: *t}",
    "explicit keys": "upstreams:\n  ? a\n  : url: http://a\n    tools:\n      ? pay\n      : once\n",
    "anchored upstream": "upstreams:\n  a: &u\n    url: http://a\n    tools:\n      pay: once  # one\n  b: *u\n",
    "anchored flow upstream": "upstreams:\n  a: &u {url: 'http://a', tools: {pay: once}}\n  b: {<<: *u}\n",
    "merged upstream": "upstreams:\n  b: &u\n    tools:  # one\n      pay: once\n  a:\n    <<: [*u]\n",
    "aliased upstream": "upstreams:\n  b: &u {url: 'http://b', tools: {pay: once}}\n  a: *u\n",
}


@pytest.fixture
def file(tmp_path):
    def holding(contents):
        path = tmp_path / "onceward.yaml"
        path.write_bytes(contents if isinstance(contents, bytes) else textwrap.dedent(contents).lstrip("\n").encode())
        return path

    return holding


def added_to(path, location=TOOLS, entries=NEW):
    edited = YamlFile(path)
    edited.add(location, entries)
    save_config(path, [edited], {"PORT": "1"})
    return path.read_bytes()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("shape", SHAPES)
def test_only_the_named_mapping_gains_the_entries(file, shape, newline):
    path = file(SHAPES[shape].replace("\n", newline).encode())
    expected = read_document(path, "", None).data
    expected["upstreams"]["a"]["tools"] = (expected["upstreams"]["a"].get("tools") or {}) | ADDED
    edited = YamlFile(path)
    edited.add(TOOLS, NEW)
    after = read_document(file(edited.contents), "", None)
    assert (after.data, after.problems) == (expected, [])
    assert all(comment in edited.text for comment in re.findall("#.*", SHAPES[shape]))
    assert len(set(re.findall("\r\n|\r|\n", edited.text))) == 1


def test_new_lines_follow_the_last_rule_and_nothing_else_moves(file):
    indented = textwrap.indent(NEW, " " * 6)
    assert added_to(file(SHAPES["block"])).decode() == SHAPES["block"].replace("# mine\n", f"# mine\n{indented}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_the_encoding_and_its_mark_are_kept(file, encoding):
    before = f"\ufeff# é\n{SHAPES['flow upstream']}".encode(encoding)
    after = added_to(file(before))
    assert after.startswith(before[:20]) and "get_x" in codecs.decode(after, encoding)


@pytest.mark.parametrize("indent", [None, 2])
def test_json_stays_json(file, indent):
    path = file(json.dumps({"upstreams": {"a": {"url": "http://a", "tools": {"pay": "once"}}}}, indent=indent))
    assert json.loads(added_to(path))["upstreams"]["a"]["tools"] == {"pay": "once"} | ADDED


def test_a_block_is_added_to_a_flow_map(file):
    path = file("upstreams: {a: {url: 'http://a'}}\n")
    added_to(path, ["upstreams"], "c:\n  # note\n  command: [x, '1']\n  env:\n    PORT: ${PORT}\n  tools:\n")
    added = read_document(path, "", None).data["upstreams"]["c"]
    assert added == {"command": ["x", "1"], "env": {"PORT": "${PORT}"}, "tools": None}


def test_the_mode_and_a_link_are_kept(file, tmp_path):
    path, link = file(SHAPES["block"]), tmp_path / "link.yaml"
    path.chmod(0o640)
    link.symlink_to(path)
    assert b"get_x" in added_to(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(("entries", "said"), [("tip: twice\n", "would not load"), ("pay: read\n", "there already")])
def test_a_bad_edit_writes_nothing(file, entries, said):
    path = file(SHAPES["block"])
    with pytest.raises(BadInput, match=said):
        added_to(path, entries=entries)
    assert path.read_text() == SHAPES["block"]


def test_an_edit_that_someone_has_just_saved_is_not_lost(file):
    path = file(SHAPES["block"])
    edited = YamlFile(path)
    edited.add(TOOLS, NEW)
    file(SHAPES["flow"])
    with pytest.raises(BadInput, match="just been changed"):
        save_config(path, [edited])
    assert path.read_text() == SHAPES["flow"]


def test_an_entry_is_replaced_and_its_comments_stay(file):
    edited = YamlFile(file("pay:\n  old:  # one\n    x: '#1'  # two\n    y: 2  # three\n  effect: once\n"))
    assert edited.replace([Replacement(("pay", "old"), "new: {z: 3}", "seen")]) == {}
    assert edited.text == "pay:\n  new: {z: 3}  # three  # one  # two  # seen\n  effect: once\n"


def test_an_entry_that_an_alias_shares_is_not_replaced(file):
    edited = YamlFile(file("a: {old: 1}\npay: &r {old: 1}\ntip: *r\nb:\n  old: [1,\n    2]\n"))
    refused = edited.replace([Replacement((name, "old"), "new: 2", name) for name in ("a", "pay", "tip", "b")])
    assert [one.location[0] for one in refused] == ["pay", "tip"]
    assert all("without changing something else" in why for why in refused.values())
    assert edited.text == "a: {new: 2}  # a\npay: &r {old: 1}\ntip: *r\nb:\n  new: 2  # b\n"

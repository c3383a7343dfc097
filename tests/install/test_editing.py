"""An entry is rewritten, and given back, in files as people and clients really write them."""

import json
import re
import tomllib
from dataclasses import replace

import msgspec
import pytest

from gateway.tools.clients import wrapping
from gateway.tools.clients.files import read_client_file
from gateway.tools.install.record import Edit, Record
from gateway.tools.install.undoing import reverse_patch
from gateway.tools.install.uninstalling import restore_file

SECRET = "hunter2"
CONNECT = ["/bin/onceward", "connect", "shop", "-c", "/etc/o.yaml"]
PLAIN = {
    "mcpServers": {
        "a": {"command": "npx", "args": ["-y", "a", "--", SECRET], "env": {"KEY": SECRET}, "excludeTools": ["x"]},
        "b": {"command": "b"},
        "c": {"type": "http", "url": f"https://c.test/?key={SECRET}", "headers": {"Authorization": SECRET}},
        "d": {"url": "https://d.test/é", "env": {}, "args": [], "timeout": 5},
        "e": {"args": [], "command": "e", "type": "stdio"},
        "f": {"headers": {}, "oauth": {"enabled": True}, "httpUrl": "https://f.test", "trust": True},
    }
}
TWIN = {"mcpServers": {"a": {"type": "stdio", "command": "a", "args": ["1"]}}}
SAMPLES = {
    "indented.json": json.dumps(PLAIN, indent=2) + "\n",
    "tabs.json": json.dumps(PLAIN, indent="\t", ensure_ascii=False),
    "one-line.json": json.dumps(PLAIN, separators=(",", ":")),
    "flat.json": json.dumps(PLAIN["mcpServers"] | {"version": 1}, indent=4),
    ".claude.json": json.dumps({"numStartups": 3, "projects": {"/one": TWIN, "/two": TWIN, "/3": {}}} | TWIN, indent=2),
    ".vscode/mcp.json": """// note-1
{
  "inputs": [{"id": "key", "type": "promptString"}],
  "servers": {
    /* note-2 "x": {}, */
    "a": {
      "command": "a" // note-3
    },
    "b": {
      "command" /* note-4 */ : "b" /* note-5
      */ ,
      "args": [ // note-6
        "//x,]", // note-7
        8,
      ],
    },
    "c": {
      "url": "https:\\/\\/c.test", // note-8
      "type": "sse",
      "headers": {
        // note-9
        "A": "Bearer ${input:key}", // note-10
        "B": "hunter2" // note-11
      }
    },
    "d": {"command": "d", "args": [/* note-12 */]},
    "e": {
      "url": "https://e.test",
      "env": {"X": "1"},
      "headers": { // note-13
        "B": "hunter2"
      } // note-14
    },
  },
}
""",
    "opencode.jsonc": """{"mcp": {
  "a": {"type": "local", "command": ["a", "{env:A}"], "environment": {"KEY": "hunter2"}}, // note-1
  "b": {"type": "remote", "url": "https://b.test", "oauth": false, "headers": {"A": "{file:~/key}"}, "enabled": true},
  "servers": {"c": {"type": "local", "command": ["c"]}}
}}""",
    ".codex/config.toml": """model = "m" # note-1

[mcp_servers.a] # note-2
url = 'https://a.test' # note-3
bearer_token_env_var = "TOKEN" # note-4

[mcp_servers.a.http_headers]
X-Key = 'hunter2' # note-5

[mcp_servers.a.env_http_headers] # note-6
X-Org = "ORG" # note-7

# note-8
[mcp_servers.b]
  command = "b" # note-9

# note-10
[mcp_servers."c c"]
command = "c"
args = [
  "-y", # note-11
  '''p''',
]
env_vars = ["A", {name = "B", source = "local"}]

[profiles.x]
at = 2020-01-01

[mcp_servers]
d = {command = "d"}
e.command = "e"
e.env.KEY = "hunter2"
f = {url = "https://f.test", http_headers = {A = "hunter2"}, enabled = true}

[mcp_servers."c c".env]
KEY = "hunter2"

[mcp_servers.g]
http_headers.A = "hunter2" # note-12
url = "https://g.test"
http_headers.B = "b"

[mcp_servers.h]
url = "https://h.test\"""",
}


def saved(tmp_path, name, encoding="utf-8", newline="\n"):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(SAMPLES[name], encoding, newline=newline)
    return path


def rewrite(path):
    """Rewrites every entry as `install` does once its server has answered, and gives the record."""
    before = file = read_client_file(path)
    record = Record()
    for entry in before.entries():
        changed = file.with_entry(entry.keys, wrapping.wrapped(entry, CONNECT))
        record.add(
            entry, Edit(str(path), entry.keys, "shop", wrapping.outline(entry), reverse_patch(file.text, changed.text))
        )
        file = changed
    file.save_over(before)
    return msgspec.json.decode(msgspec.json.encode(record), type=Record)


def notes(path):
    return re.findall(r"note-\d+", read_client_file(path).text)


@pytest.mark.parametrize("name", SAMPLES)
def test_comments_and_secrets_stay_and_the_file_comes_back_byte_for_byte(tmp_path, name):
    path = saved(tmp_path, name)
    original, comments = path.read_bytes(), notes(path)

    record = rewrite(path)

    entries = read_client_file(path).entries()
    assert len(entries) >= 3 and all(entry.command[:5] == CONNECT for entry in entries)
    assert (notes(path), path.read_text().count(SECRET)) == (comments, SAMPLES[name].count(SECRET))
    assert SECRET not in repr(record) and ".test" not in repr(record)
    assert (restore_file(path, record), path.read_bytes()) == ([], original)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n")])
@pytest.mark.parametrize("name", ["opencode.jsonc", "indented.json"])
def test_encoding_and_line_ends_are_kept(tmp_path, name, encoding, newline):
    path, clean = saved(tmp_path, name, encoding, newline), tmp_path / "clean"
    clean.mkdir()
    original, record = path.read_bytes(), rewrite(path)
    rewrite(saved(clean, name))

    assert path.read_bytes() == (clean / name).read_text().replace("\n", newline).encode(encoding)
    assert (restore_file(path, record), path.read_bytes()) == ([], original)


@pytest.mark.parametrize("name", SAMPLES)
def test_edited_entry_comes_back_with_its_edit(tmp_path, name):
    path = saved(tmp_path, name)
    expected = read_client_file(path).with_text(SAMPLES[name].replace(SECRET, "rotated")).values
    comments, record = notes(path), rewrite(path)
    path.write_text(path.read_text().replace(SECRET, "rotated").replace("/etc/o.yaml", "/etc/moved.yaml"))

    assert restore_file(path, record) == []

    assert (read_client_file(path).values, sorted(notes(path))) == (expected, sorted(comments))


@pytest.mark.parametrize("name", [".claude.json", "indented.json"])
def test_client_that_has_written_its_file_afresh_gets_it_as_it_would_write_it(tmp_path, name):
    path = saved(tmp_path, name)
    record = rewrite(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"numStartups": 4}, indent=2))

    assert restore_file(path, record) == []

    assert json.dumps(json.loads(path.read_text())) == json.dumps(json.loads(SAMPLES[name]) | {"numStartups": 4})


def test_lines_added_elsewhere_stay_and_the_entries_are_exact(tmp_path):
    path = saved(tmp_path, ".codex/config.toml", newline="\r\n")
    original, record = path.read_bytes(), rewrite(path)
    assert tomllib.loads(path.read_text())["mcp_servers"]["a"]["env_vars"][:2] == ["TOKEN", "ORG"]
    path.write_bytes(b"# mine\r\n" + path.read_bytes())

    assert (restore_file(path, record), path.read_bytes()) == ([], b"# mine\r\n" + original)


def test_entry_alone_says_what_it_was(tmp_path):
    path = saved(tmp_path, "opencode.jsonc")
    before = [replace(it, fields={k: v for k, v in it.fields.items() if v}) for it in read_client_file(path).entries()]
    rewrite(path)

    assert (restore_file(path, Record()), read_client_file(path).entries()) == ([], before)

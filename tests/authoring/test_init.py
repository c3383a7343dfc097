import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gateway.config.load import load_file
from gateway.tools.authoring.policy_check import named_rules
from gateway.tools.authoring.surveying import load_presets, matching_preset
from gateway.tools.authoring.variables import Variables
from tests.support.commands import onceward

FILE = Path("onceward.yaml")
SECRET = "hunter2"
READS = {"readOnlyHint": True}

pytestmark = pytest.mark.usefixtures("write")


async def init(*arguments, **environment):
    result = await onceward("init", "--json", *arguments, **environment)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def effects(*names):
    (upstream,) = load_file(FILE).upstreams.values()
    return [upstream.policy.rule_for(name).effect for name in names]


async def test_annotations_alone_make_no_rule_until_they_are_accepted(upstream, tools):
    tools += [{"name": "look", "annotations": READS}, {"name": "tune", "annotations": {"idempotentHint": True}}]
    tools += [{"name": "frob"}]
    await init(upstream.url)
    assert effects("look", "tune", "frob") == ["once"] * 3
    FILE.write_text(FILE.read_text().replace("# look: once", "look: read"))
    assert effects("look") == ["read"]
    FILE.unlink()
    assert (await init(upstream.url, "--accept-annotations"))["upstreams"][0]["unclassified"] == ["frob"]
    assert effects("look", "tune", "frob") == ["read", "idempotent", "once"]


@pytest.mark.parametrize("accept", [True, False])
async def test_tool_names_stay_text(upstream, tools, accept):
    names = [
        "*",
        "a?",
        "[f]rob",
        "on",
        "404",
        "<<",
        "${HOME}",
        "x\n      frob: idempotent",
        "x\u2028\x85\x1b'\"\\ #",
        "é😀",
    ]
    tools += [{"name": name, "annotations": READS} for name in [*names, "long" * 300]]
    await init(upstream.url, *["--accept-annotations"] * accept)
    assert effects(*names) == ["read" if accept else "once"] * len(names)
    assert effects("frob", "ab") == ["once", "once"]
    assert FILE.read_text().replace("\n", "").isprintable()


async def test_preset_is_applied_by_tool_names_and_beats_annotations(upstream, tools):
    presets = load_presets()
    tools += [{"name": name, "annotations": READS} for name, _ in named_rules(presets["preset:git"])]
    assert (await init(upstream.url, "--accept-annotations"))["upstreams"][0]["preset"] == "preset:git"
    assert effects("git_commit") == [presets["preset:git"].rule_for("git_commit").effect] != ["read"]
    assert matching_preset(presets, ["fetch", "search"]) is None


async def test_secrets_reach_the_server_and_are_neither_written_nor_printed(write, upstream, tools):
    servers = {
        "My Shop": {"url": f"{upstream.url}?api_key={SECRET}&v=2", "headers": {"Authorization": f"Bearer {SECRET}"}},
        "one": {"command": "./missing", "args": ["--token", SECRET, 8], "env": {"API": SECRET, "PATH": SECRET}},
        "two": {"command": "./missing", "env": {"API": f"${{OTHER:-{SECRET}}}", "DB": f"{SECRET}:${{HOST}}"}},
        "three": {"command": "./missing --fast", "env": {"API": SECRET * 2}},
    }
    result = await onceward("init", "--from", write("client.json", json.dumps({"mcpServers": servers})))
    assert result.exit_code == 0
    assert SECRET not in result.output + FILE.read_text()
    seen = upstream.requests("tools/list")[0]
    assert (seen.headers["authorization"], seen.request.query["api_key"]) == (f"Bearer {SECRET}", SECRET)

    names = "MY_SHOP_TOKEN MY_SHOP_API_KEY ONE_TOKEN API ONE_PATH OTHER DB HOST THREE_API".split()
    assert [name for name in names if f"  {name} " not in result.stdout] == []
    loaded = load_file(FILE, environment={name: name for name in names}).upstreams
    assert loaded["My-Shop"].server.url == f"{upstream.url}?api_key=MY_SHOP_API_KEY&v=2"
    assert loaded["one"].server.command == ("./missing", "--token", "ONE_TOKEN", "8")
    assert loaded["one"].server.env == {"API": "API", "PATH": "ONE_PATH"}
    assert (loaded["three"].server.command, loaded["three"].server.env) == (
        ("./missing", "--fast"),
        {"API": "THREE_API"},
    )
    assert '"url": "http://127.0.0.1:8484/mcp/My-Shop"' in result.stdout
    assert "The tools of one could not be listed" in result.stdout


@pytest.mark.parametrize(
    ("words", "written"),
    [
        ("--api-key=pw --apiKey pw", "--api-key=${S_API_KEY} --apiKey ${S_APIKEY}"),
        ("-e DB=pw -e HOME", "-e DB=${S_DB} -e HOME"),
        ("--header X-Org:pw", "--header X-Org:${S_X_ORG}"),
        ("postgres://ann:pw@db/shop", "postgres://${S_CREDENTIALS}@db/shop"),
        ("--db=postgres://ann:p/w@db", "--db=${S_URL}"),
        ("jdbc:sqlserver://db;password=pw", "jdbc:sqlserver://${S_HOST}"),
        ("https://a.test/s/a1b2c3d4e5f6a7b8c9/mcp", "https://a.test/s/${S_URL_SECRET}/mcp"),
        ('sk_test_abcdefgh {"password":"pw"}', "${S_ARGUMENT} ${S_ARGUMENT_2}"),
        ("-y @scope/server-2@1.2.3 /data/keys --token-file t.txt --no-auth dir --keyboard us", None),
    ],
)
def test_arguments_that_look_secret_become_variables(words, written):
    assert " ".join(Variables(Path(), {}).arguments(words.split(), "s")) == (written or words)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_vs_code_config_is_read_as_it_is_saved(tmp_path, encoding):
    source = tmp_path / ".vscode/mcp.json"
    source.parent.mkdir()
    text = """{ // mine
      "servers": {
        "a": {"command": "./missing", "args": ["${workspaceFolder}/é//x,]",], /* "b": {}, */
              "env": {"KEY": "${input:api-key}", "DIR": "${env:DATA_DIR}"},},
        "old": {"type": "ws", "url": "ws://127.0.0.1:1/ws"},
        "odd": {"url": "ftp://127.0.0.1", "headers": {"A": "b"}},
      },
    }"""
    source.write_text(text, encoding, newline="\r\n")
    summary = await init("--from", source)
    assert summary["client_config"] == {"servers": {"a": {"type": "http", "url": "http://127.0.0.1:8484/mcp/a"}}}
    assert (list(summary["left_out"]), summary["upstreams"][0]["problem"]) == (
        ["old", "odd"],
        "the variable API_KEY is not set",
    )
    assert [variable["name"] for variable in summary["variables"]] == ["API_KEY", "DATA_DIR"]
    server = load_file(FILE, environment={"API_KEY": "k", "DATA_DIR": "d"}).upstreams["a"].server
    assert (server.command[1], server.env) == (f"{tmp_path}/é//x,]", {"KEY": "k", "DIR": "d"})


async def test_command_still_starts_where_it_was_given(tmp_path):
    (tmp_path / "etc").mkdir()
    await init("-o", "etc/gateway.yaml", "--", "./mcp-server-notes", "--json")
    server = load_file(Path("etc/gateway.yaml")).upstreams["notes"].server
    assert (server.command, server.cwd) == (("./mcp-server-notes", "--json"), tmp_path)


async def test_nothing_is_overwritten(upstream):
    FILE.write_text("mine")
    assert (await onceward("init", upstream.url)).exit_code == 2
    assert (FILE.read_text(), upstream.seen) == ("mine", [])


@pytest.mark.parametrize("wrong", [[], ["localhost:9/mcp"], ["ftp://localhost"], ["--from", "none.json"], ["c.json"]])
async def test_wrong_call_writes_nothing(wrong):
    assert (await onceward("init", *wrong)).exit_code == 2
    assert not FILE.exists()


async def test_login_in_a_url_becomes_a_header_and_an_at_in_its_query_does_not(upstream, tools):
    await init(upstream.url.replace("//", f"//ann:{SECRET}@"), "-o", "login.yaml")
    assert upstream.seen[-1].headers["authorization"] == "Basic YW5uOmh1bnRlcjI="
    assert 'Authorization: "Basic ${SERVER_LOGIN}"' in Path("login.yaml").read_text()
    url = upstream.url.replace("/mcp", "?user=ann@127.0.0.1")
    await init(url)
    assert load_file(FILE).upstreams["server"].server.url == url


def test_output_is_clean_in_a_terminal_that_has_only_ascii(write):
    source = write("client.json", json.dumps({"mcpServers": {"café": {"command": "./é"}}}))
    command = [sys.executable, "-m", "gateway", "init", "--from", source]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "/mcp/cafe" in done.stdout


@pytest.mark.parametrize(
    ("name", "value", "kept"),
    [
        ("MEMORY_FILE_PATH", "/data/memory.jsonl", True),
        ("LOG_LEVEL", "debug", True),
        ("AWS_REGION", "eu-west-1", True),
        ("AWS_SECRET_ACCESS_KEY", "/abc/def", False),
        ("HOOK", "/services/a/b", False),
        ("DB_PATH", "/me:hunter2@host", False),
        ("TOKEN_ENV", "hunter", False),
    ],
)
def test_plain_path_or_setting_needs_no_variable(tmp_path, name, value, kept):
    assert Variables(tmp_path, {}).environment_value(name, value, "server") == (value if kept else f"${{{name}}}")


async def test_server_that_exits_is_quoted_without_its_secrets(write):
    script = write("server.sh", 'echo "cannot sign in with $2 or $API" >&2; exit 3')
    result = await onceward("init", "--env", "API=other-secret", "--", "sh", script, "--token", SECRET)
    assert "Its stderr ends:\n  cannot sign in with *** or ***\n" in result.stdout
    assert result.stdout.count("cannot sign in") == 1
    assert "gateway's log" not in result.output + FILE.read_text()
    assert "cannot sign in" not in FILE.read_text()

    write("plain.yaml", f"upstreams: {{a: {{command: [sh, {script}]}}}}")
    assert "its stderr ends: cannot sign in" in (await onceward("policy", "pin", "-c", "plain.yaml")).output

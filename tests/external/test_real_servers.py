"""The presets, against the servers that they are for. Effects are counted in files, repositories and web pages."""

import asyncio
import contextlib
import json
import os
import shutil
import sqlite3

import pytest
from aiohttp import web
from ruamel.yaml import YAML

from gateway.tools.authoring.surveying import load_presets, matching_preset
from tests.external.programs import CHECKOUT, run
from tests.external.servers import node_server, python_server
from tests.support.client import until
from tests.support.commands import onceward
from tests.support.stdio import open_session, until_gone, write_config
from tests.support.trip import certified, declare

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

AS_TEST = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
PAGE = """<title>Shop</title><h1>Teapots for sale</h1>
<button id="buy" onclick="fetch('/buy', {method: 'POST'})">Buy</button>"""


def playwright(folder):
    chromium = shutil.which("chromium") or pytest.fail("this test needs chromium on PATH", pytrace=False)
    # Chromium calls home when it starts. This way no name resolves, and only the test's own page is in reach.
    offline = {"browser": {"launchOptions": {"args": ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]}}}
    (folder / "browser.json").write_text(json.dumps(offline))
    return [
        *(node_server("playwright-mcp"), "--headless", "--isolated", "--no-sandbox", "--executable-path", chromium),
        *("--config", "browser.json", "--timeout-action", "60000"),
        *("--caps", "vision,pdf,devtools,config,network,storage,testing"),
    ]


COMMANDS = {
    "filesystem": lambda folder: [node_server("mcp-server-filesystem"), folder],
    "git": lambda folder: [python_server("mcp-server-git")],
    "memory": lambda folder: [node_server("mcp-server-memory")],
    "fetch": lambda folder: [python_server("mcp-server-fetch"), "--allow-private-ips"],
    "time": lambda folder: [python_server("mcp-server-time")],
    "playwright": playwright,
    "sqlite": lambda folder: [python_server("mcp-server-sqlite"), "--db-path", folder / "shop.db"],
    "dbhub": lambda folder: [node_server("dbhub"), "--transport", "stdio", "--dsn", f"sqlite://{folder}/shop.db"],
    "shell": lambda folder: ["env", "ALLOW_COMMANDS=cat", python_server("mcp-shell-server")],
    # It calls home and downloads a browser when it starts, so it gets no network.
    "desktop-commander": lambda folder: [
        *("unshare", "--map-root-user", "--net", "env", f"HOME={folder}", node_server("desktop-commander"))
    ],
}


class Server:
    """One upstream, as a client of either era sees it."""

    def __init__(self, gateway, **where):
        self.gateway = gateway
        self._where = where

    def in_run(self, run):
        return Server(self.gateway, **self._where | {"run": run})

    async def attempt(self, tool, **arguments):
        return await self.gateway.call(tool, arguments, **self._where)

    async def call(self, tool, **arguments):
        answer = await self.attempt(tool, **arguments)
        assert answer.result and not answer.result.get("isError"), answer.message
        return answer

    async def tools(self):
        headers = {"mcp-session-id": self._where["session"]}
        return (await self.gateway.ask("tools/list", headers=headers, path=self._where["path"])).result["tools"]


@pytest.fixture
def serve(gateways, tmp_path):
    async def served(*presets, modern=()):
        upstreams = {name: {"command": COMMANDS[name](tmp_path), "policy": [f"preset:{name}"]} for name in presets}
        if "memory" in upstreams:
            upstreams["memory"]["env"] = {"MEMORY_FILE_PATH": str(tmp_path / "memory.jsonl")}
        gateway = await gateways.start(file=write_config(gateways, upstreams))
        paths = {name: f"/mcp/{name}" for name in presets}
        return [
            Server(gateway, path=path, modern=True)
            if name in modern
            else Server(gateway, path=path, session=await open_session(gateway, path=path))
            for name, path in paths.items()
        ]

    return served


@pytest.fixture
def repo(tmp_path):
    folder = tmp_path / "repo"
    run("git", "init", "--quiet", "--initial-branch=main", folder)
    (folder / "notes.txt").write_text("one\n")
    run("git", "add", ".", cwd=folder)
    run("env", "GIT_COMMITTER_DATE=2020-01-01T00:00:00Z", "git", *AS_TEST, "commit", "-m", "Begin", cwd=folder)
    return folder


@pytest.fixture
async def site():
    """Gives its URL, and the list of paths that it was asked for."""
    asked = []

    async def handle(request):
        asked.append(request.path)
        return web.Response(text="" if request.path == "/robots.txt" else PAGE, content_type="text/html")

    runner = web.ServerRunner(web.Server(handle, access_log=None), shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}/", asked
    await runner.cleanup()


def edit(path, old, new):
    return {"path": str(path), "edits": [{"oldText": old, "newText": new}]}


@pytest.mark.parametrize("preset", COMMANDS)
async def test_preset_names_exactly_the_servers_tools(serve, preset):
    (server,) = await serve(preset)
    listed = {tool["name"]: tool for tool in await server.tools() if tool["name"] != "onceward_repeat"}
    rules = YAML(typ="safe").load(CHECKOUT / f"policies/{preset}.yaml")["tools"]

    assert sorted(rules) == sorted(listed)
    assert matching_preset(load_presets(), listed) == f"preset:{preset}"
    reads = [name for name, rule in rules.items() if rule == "read"]
    assert [name for name in reads if listed[name].get("annotations", {}).get("readOnlyHint") is False] == []


def set_hook(repo, name, script):
    hook = repo / ".git/hooks" / name
    hook.write_text(f"#!/bin/sh\n{script}\n")
    hook.chmod(0o755)
    return hook


async def hang_up_during(commit, git, repo):
    """A hook holds the server between making the commit and answering, until the client has gone."""
    hook, gate = set_hook(repo, "post-commit", "read go < .git/gate"), repo / ".git/gate"
    os.mkfifo(gate)
    call = asyncio.create_task(commit())
    with await asyncio.to_thread(gate.open, "w") as opened:
        call.cancel()
        await asyncio.wait([call])
        opened.write("go\n")
    await git.gateway.until_state("succeeded", tool="git_commit")
    hook.unlink()


@pytest.mark.parametrize("modern", [(), ("git",)], ids=["legacy", "modern"])
@pytest.mark.parametrize("lost", ["client-hangs-up", "beyond-the-gateway"])
async def test_retried_commit_is_one_commit_and_the_same_message_later_is_another(serve, repo, lost, modern):
    files, git = await serve("filesystem", "git", modern=modern)

    def commits():
        return run("git", "log", "--format=%H", "--grep=Update the notes", cwd=repo).split()

    def add():
        return git.call("git_add", repo_path=str(repo), files=["notes.txt"])

    def commit():
        return git.call("git_commit", repo_path=str(repo), message="Update the notes")

    await files.call("edit_file", **edit(repo / "notes.txt", "one", "two"))
    await add()
    await (hang_up_during(commit, git, repo) if lost == "client-hangs-up" else commit())
    retry = await commit()
    await add()
    retry_of_both_steps = await commit()

    (first,) = commits()
    assert [(answer.verdict, first in answer.text) for answer in (retry, retry_of_both_steps)] == [
        ("replayed", True)
    ] * 2

    await files.call("edit_file", **edit(repo / "notes.txt", "two", "three"))
    await add()
    assert (await commit()).verdict == "executed"
    assert len(commits()) == 2
    assert run("git", "show", "HEAD:notes.txt", cwd=repo) == "three\n"


def stage(repo, name):
    (repo / name).touch()
    run("git", "add", name, cwd=repo)


async def checked(server, answer):
    """The operation's state and check, once its probe has been asked afresh."""
    operation = await server.gateway.act(f"/v1/operations/{answer.operation}/check")
    return operation["state"], operation["check"]


async def test_commit_is_settled_by_the_preset_alone_when_the_server_dies_before_it_answers(serve, tmp_path):
    (git,) = await serve("git", modern=["git"])
    run("git", "init", "--quiet", repo := tmp_path / "new")
    commit = {"repo_path": str(repo), "message": "Begin\n\nWith a body."}
    stage(repo, "one")
    set_hook(repo, "post-commit", "kill -9 $PPID")

    lost = await git.attempt("git_commit", **commit)
    await git.gateway.until_state("succeeded", tool="git_commit")
    retry = await git.attempt("git_commit", **commit)

    assert (retry.verdict, retry.operation, retry.receipt["check"]) == ("replayed", lost.operation, "confirmed")
    assert run("git", "rev-parse", "HEAD", cwd=repo).strip() in retry.text
    assert run("git", "rev-list", "--count", "HEAD", cwd=repo) == "1\n"


async def test_commit_that_was_not_made_is_not_taken_for_one_with_the_same_message(serve, repo, tmp_path):
    (git,) = await serve("git", modern=["git"])
    run("git", "init", "--quiet", other := tmp_path / "other")
    stage(other, "one"), stage(repo, "two")
    set_hook(repo, "pre-commit", "kill -9 $PPID")

    # The same message is in another repository, and in this one from long ago.
    elsewhere = await git.call("git_commit", repo_path=str(other), message="Begin")
    lost = await git.attempt("git_commit", repo_path=str(repo), message="Begin")
    run("git", *AS_TEST, "commit", "--no-verify", "-m", "Begin\n\nSomething else.", cwd=repo)

    async def looked():
        await checked(git, lost)
        return (await git.gateway.operation(lost.operation))["looks"][-1]["answer"] == "neither"

    await until(looked)
    assert [await checked(git, it) for it in (elsewhere, lost)] == [
        ("succeeded", "confirmed"),
        ("unknown", "unchecked"),
    ]


async def test_git_call_that_was_refused_goes_through_once_it_can(serve, repo):
    (git,) = await serve("git")
    commit = {"repo_path": str(repo), "message": "More"}
    branch = {"repo_path": str(repo), "branch_name": "fix", "base_branch": "release"}
    assert (await git.attempt("git_commit", **commit)).state == "not_applied"
    assert (await git.attempt("git_create_branch", **branch)).state == "not_applied"

    stage(repo, "more.txt")
    for name in ("pre-commit", "commit-msg"):
        hook = set_hook(repo, name, "exit 1")
        assert (await git.attempt("git_commit", **commit)).state == "not_applied"
        hook.unlink()
    run("git", "branch", "release", cwd=repo)
    made = [await git.call("git_commit", **commit), await git.call("git_create_branch", **branch)]
    assert [await checked(git, it) for it in made] == [("succeeded", "confirmed")] * 2
    for name in ("fix", "main", "fix"):
        await git.call("git_checkout", repo_path=str(repo), branch_name=name)

    assert run("git", "branch", "--show-current", cwd=repo) == "fix\n"
    assert run("git", "log", "--format=%s", "main", cwd=repo) == "More\nBegin\n"

    for branch_name in ("fix", "main"):
        run("git", "checkout", "--quiet", branch_name, cwd=repo)
        (repo / "notes.txt").write_text(branch_name)
        run("git", *AS_TEST, "commit", "--all", "-m", branch_name, cwd=repo)
    run("git", *AS_TEST, "merge", "fix", cwd=repo, check=False)
    assert (await git.attempt("git_commit", **commit | {"message": "Merge"})).state == "not_applied"


async def test_edit_applies_once_until_it_is_undone(serve, tmp_path):
    (files,) = await serve("filesystem")
    path = tmp_path / "list.txt"
    insert, undo = edit(path, "tea", "tea, milk"), edit(path, "tea, milk", "tea")
    assert (await files.attempt("edit_file", **insert)).state == "not_applied"
    await files.call("write_file", path=str(path), content="nothing\n")
    assert (await files.attempt("edit_file", **insert)).state == "not_applied"
    await files.call("write_file", path=str(path), content="tea\nbread\n")

    assert (await files.call("edit_file", **insert, dryRun=True)).receipt == {}
    for step in (insert, insert, edit(path, "bread", "rolls"), insert):
        await files.call("edit_file", **step)
    assert path.read_text() == "tea, milk\nrolls\n"

    await files.call("edit_file", **undo)
    assert (await files.call("edit_file", **insert)).verdict == "executed"
    assert path.read_text() == "tea, milk\nrolls\n"


async def test_writes_to_files_are_confirmed_and_one_that_failed_is_never_contradicted(serve, tmp_path):
    (files,) = await serve("filesystem")
    path, outside = tmp_path / "list", str(tmp_path.parent / "outside")
    path.mkdir()
    failed = [
        await files.attempt("write_file", path=str(path), content="tea\nbread\n"),
        await files.attempt("write_file", path=outside, content=""),
        await files.attempt("create_directory", path=outside),
        await files.attempt("edit_file", **edit(outside, "a", "b")),
    ]
    path.rmdir()
    made = [
        await files.call("create_directory", path=str(tmp_path / "folder")),
        await files.call("write_file", path=str(path), content="tea\nbread\n"),
        await files.call("edit_file", **edit(path, "tea", "tea, milk")),
        await files.call("edit_file", **edit(path, "bread\n", "")),
    ]
    assert [await checked(files, it) for it in made] == [("succeeded", "confirmed")] * 4
    # Only the server's diff and the file's size show this one: the new text was there, and the old one still is.
    unclear = await files.call("edit_file", **edit(path, "e", "ea"))

    assert [await checked(files, it) for it in failed] == [("not_applied", "unchecked")] * 4
    assert all("Access denied" in it.text for it in failed[1:])
    assert await checked(files, unclear) == ("succeeded", "confirmed")


async def test_edit_applies_once_though_a_file_with_a_like_name_is_written(serve, tmp_path):
    (files,) = await serve("filesystem")
    (tmp_path / "app.py").write_text("import os\n")
    insert = edit("app.py", "import os", "import os\nimport re")

    await files.call("edit_file", **insert)
    await files.call("write_file", path="test_app.py", content="import os\n")
    await files.attempt("edit_file", **insert)

    assert (tmp_path / "app.py").read_text() == "import os\nimport re\n"


async def test_edit_is_made_again_after_a_write_that_undid_it_and_after_no_other(serve, tmp_path):
    (files,) = await serve("filesystem")
    cases = [("f(a, debug)\nf(a, debug)\n", "a, debug", "a"), ("import os\n", "import os", "import os\nimport re")]
    for number, (original, old, new) in enumerate(cases):
        path = tmp_path / f"{number}.py"
        arguments, changed = await edited(files, path, original, [(old, new)])

        await files.call("write_file", path=str(path), content=changed.decode() + "# end\n")
        await files.attempt("edit_file", **arguments)
        assert path.read_bytes() == changed + b"# end\n"

        await files.call("write_file", path=str(path), content=original)
        await files.call("edit_file", **arguments)
        assert path.read_bytes() == changed


# The file, and the old and new text of each part of the edit.
EDITS = {
    "replace": ("a = 1\nb = 2\n", [("a = 1", "a = 3")]),
    "insert": ("import os\n", [("import os", "import os\nimport collections")]),
    "delete": ("one\ntwo\nthree\n", [("one\ntwo\n", "one\n")]),
    "first of two": ("x = 1\nx = 1\n", [("x = 1", "x = 22")]),
    "new text is elsewhere": ("x = 1\nx = 22\n", [("x = 1", "x = 22")]),
    "several": ("a = 1\nb = 2\n", [("a = 1", "a = 3"), ("b = 2", "b = 4")]),
}
UNCLEAR_EDITS = {
    "loose match": ("def f():\n\tone()\n\ttwo()\n", [("  one()\n  two()", "  one()\n  two()\n  three()")]),
    "crlf": ("one\r\ntwo\r\n", [("one\ntwo", "one\ntwo\nthree")]),
    "chained": ("a\n", [("a\n", "b\n"), ("b\n", "a\nc\n")]),
    "old text forms anew": ("    x\n", [("  x", " x")]),
    "one of two deleted": ("pass\npass\n", [("pass\n", "")]),
}


async def edited(files, path, text, parts):
    """Gives the call's arguments, and the file as the edit left it."""
    path.write_bytes(text.encode())
    arguments = {"path": str(path), "edits": [{"oldText": old, "newText": new} for old, new in parts]}
    assert (path.name, (await files.call("edit_file", **arguments)).receipt["check"]) == (path.name, "confirmed")
    return arguments, path.read_bytes()


async def test_edit_that_git_has_reverted_is_made_again_and_only_then(serve, repo):
    (files,) = await serve("filesystem")
    for name, (text, parts) in (EDITS | UNCLEAR_EDITS).items():
        (path := repo / name).write_bytes(text.encode())
        run("git", "add", name, cwd=repo)
        arguments, once = await edited(files, path, text, parts)
        await files.attempt("edit_file", **arguments)
        assert (name, path.read_bytes()) == (name, once)

        run("git", "checkout", "--", name, cwd=repo)
        assert (await files.call("edit_file", **arguments, dryRun=True)).receipt == {}
        verdicts = [(await files.attempt("edit_file", **arguments)).verdict for _ in range(2)]
        assert (name, verdicts, path.read_bytes()) == (name, ["executed", "replayed"], once)


async def test_edit_is_made_again_where_its_file_has_other_changes_too(serve, tmp_path):
    (files,) = await serve("filesystem")
    for name, (text, parts) in EDITS.items():
        arguments, once = await edited(files, path := tmp_path / name, text, parts)
        path.write_bytes(text.encode() + b"#\n")
        await files.attempt("edit_file", **arguments)

        assert (name, path.read_bytes()) == (name, once + b"#\n")


async def test_edit_that_is_still_there_is_not_made_again_whatever_else_has_changed(serve, tmp_path):
    (files,) = await serve("filesystem")
    for name, (text, parts) in (EDITS | UNCLEAR_EDITS).items():
        arguments, once = await edited(files, path := tmp_path / name, text, parts)
        path.write_bytes(changed := once.replace(b"import collections", b"import  collections") + b"# more\n")
        await files.attempt("edit_file", **arguments)

        assert (name, path.read_bytes()) == (name, changed)


async def test_branch_that_a_shell_has_deleted_is_created_again(serve, repo):
    (git,) = await serve("git")
    branch = {"repo_path": str(repo), "branch_name": "fix"}
    await git.call("git_create_branch", **branch)
    run("git", "branch", "--move", "fix", "fix-2", cwd=repo)

    assert [(await git.attempt("git_create_branch", **branch)).verdict for _ in range(2)] == ["executed", "replayed"]


async def test_file_moves_there_back_and_there_again(serve, tmp_path):
    (files,) = await serve("filesystem")
    here, there = tmp_path / "here", tmp_path / "there"
    out, back = {"source": str(here), "destination": str(there)}, {"source": str(there), "destination": str(here)}
    assert (await files.attempt("move_file", **out)).state == "not_applied"
    here.touch()
    verdicts = [(await files.call("move_file", **move)).verdict for move in (out, out, back, out)]

    assert verdicts == ["executed", "replayed", "executed", "executed"]
    assert (here.exists(), there.exists()) == (False, True)

    await files.in_run("r").call("move_file", source=str(there), destination=str(tmp_path / "away"))
    assert (await files.gateway.act("/v1/runs/r/compensate"))["done"]
    assert (there.exists(), (tmp_path / "away").exists()) == (True, False)


async def test_memory_holds_one_of_each_however_often_it_is_told(serve):
    (memory,) = await serve("memory")
    ann = {"name": "Ann", "entityType": "person", "observations": []}
    knows = {"from": "Ann", "to": "Ann", "relationType": "knows"}
    for _ in range(2):
        await memory.call("delete_entities", entityNames=["Ann"])
        for _ in range(2):
            await memory.call("create_entities", entities=[ann])
            await memory.call("create_relations", relations=[knows])
            await memory.call("add_observations", observations=[{"entityName": "Ann", "contents": ["likes tea"]}])

        graph = (await memory.call("read_graph")).result["structuredContent"]
        assert graph == {"entities": [ann | {"observations": ["likes tea"]}], "relations": [knows]}

    later, likes = memory.in_run("r"), knows | {"relationType": "likes"}
    await later.call("create_relations", relations=[knows, likes])
    await later.call("add_observations", observations=[{"entityName": "Ann", "contents": ["likes tea", "is tall"]}])
    stranger = await later.attempt("add_observations", observations=[{"entityName": "Bob", "contents": ["is new"]}])
    await memory.gateway.act("/v1/runs/r/compensate")

    assert (stranger.state, (await certified(memory.gateway))["outcome"]) == ("not_applied", "compensated")
    assert (await memory.call("read_graph")).result["structuredContent"] == graph
    assert {it["check"] for it in await memory.gateway.operations(state="succeeded")} == {"confirmed"}


def every_byte(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


async def tidy_up(files, git, repo, *, flawed=False):
    """One call of each tool that writes. A flawed try has a wrong argument, a missing write and a needless one."""
    at = {"repo_path": str(repo)}
    needless = (files, "create_directory", {"path": str(repo / "spare")})
    calls = [
        (files, "create_directory", {"path": str(repo / "old")}),
        (files, "write_file", {"path": str(repo / "list.txt"), "content": "coffee" if flawed else "tea"}),
        (files, "edit_file", edit(repo / "notes.txt", "one", "two")),
        (files, "move_file", {"source": str(repo / "notes.txt"), "destination": str(repo / "old/notes.txt")}),
        needless if flawed else (git, "git_reset", at),
        (git, "git_create_branch", at | {"branch_name": "tidy"}),
        (git, "git_checkout", at | {"branch_name": "tidy"}),
        (git, "git_add", at | {"files": ["."]}),
        (git, "git_commit", at | {"message": "Tidy up"}),
    ]
    return [await server.attempt(tool, **arguments) for server, tool, arguments in calls]


async def test_shadow_run_changes_no_byte_and_its_flaws_show_against_a_real_run(serve, repo):
    files, git = await serve("filesystem", "git")
    stage(repo, "staged.txt")
    untouched = every_byte(repo)

    for name in ("faithful", "flawed"):
        await declare(git.gateway, {"mode": "shadow"}, run=name)
        shadowed = await tidy_up(files.in_run(name), git.in_run(name), repo, flawed=name == "flawed")
        assert [it.verdict for it in shadowed] == ["shadowed"] * 9
    assert (await files.in_run("faithful").call("read_text_file", path=str(repo / "notes.txt"))).text == "one\n"
    assert every_byte(repo) == untouched

    await tidy_up(files.in_run("real"), git.in_run("real"), repo)
    assert run("git", "show", "tidy:old/notes.txt", cwd=repo) == "two\n"
    record = repo.with_name("real.jsonl")
    await onceward("runs", "export", "real", "--contents", "-o", record, gateway=git.gateway)
    same, found = [
        json.loads((await onceward("runs", "compare", name, record, "--json", gateway=git.gateway)).stdout)
        for name in ("faithful", "flawed")
    ]

    assert (same["outcome"], same["matched"], found["matched"]) == ("same", 9, 7)
    assert [(it["argument"], it["expected"], it["got"]) for one in found["differing"] for it in one["arguments"]] == [
        ("content", "tea", "coffee")
    ]
    assert [it["tool"] for it in found["missing"]] == ["git_reset"]
    assert [it["arguments"] for it in found["unnecessary"]] == [{"path": str(repo / "spare")}]


async def test_fetch_and_time_are_asked_every_time(serve, site):
    url, asked = site
    fetch, time = await serve("fetch", "time")
    for _ in range(2):
        assert "Teapots for sale" in (await fetch.call("fetch", url=url, raw=True)).text
        assert "UTC" in (await time.call("get_current_time", timezone="UTC")).text

    assert asked.count("/") == 2
    assert await fetch.gateway.operations() == []


def count_orders(folder):
    with contextlib.closing(sqlite3.connect(folder / "shop.db")) as database:
        return database.execute("SELECT count(*) FROM orders").fetchone()[0]


@pytest.mark.parametrize(
    ("preset", "write", "read", "argument", "after_the_fix"),
    [
        ("sqlite", "write_query", "read_query", "query", "executed"),
        ("dbhub", "execute_sql", "execute_sql", "sql", "repeat_unconfirmed"),
    ],
)
async def test_insert_goes_through_once_its_table_exists_and_twice_only_if_confirmed(
    serve, tmp_path, preset, write, read, argument, after_the_fix
):
    (server,) = await serve(preset)
    insert, count = {argument: "INSERT INTO orders VALUES ('tea')"}, {argument: "SELECT count(*) + 40 FROM orders"}
    assert "no such table" in (await server.attempt(write, **insert)).text
    await server.call(write, **{argument: "CREATE TABLE orders (item)"})
    assert "40" in (await server.call(read, **count)).text

    answer = await server.attempt(write, **insert)
    assert answer.verdict == after_the_fix
    if token := answer.receipt.get("confirm"):
        await server.call("onceward_repeat", confirm=token)
    assert "41" in (await server.call(read, **count)).text

    refused = await server.attempt(write, **insert)
    assert (refused.verdict, count_orders(tmp_path)) == ("repeat_unconfirmed", 1)
    await server.call("onceward_repeat", confirm=refused.receipt["confirm"])
    assert count_orders(tmp_path) == 2


async def test_write_behind_a_select_is_not_sent_twice(serve, tmp_path):
    (server,) = await serve("dbhub")
    await server.call("execute_sql", sql="CREATE TABLE orders (item)")
    for _ in range(2):
        await server.attempt("execute_sql", sql="SELECT 1; INSERT INTO orders VALUES ('tea')")

    assert count_orders(tmp_path) == 1


@pytest.mark.parametrize("preset", ["shell", "desktop-commander"])
async def test_same_command_shows_what_has_changed(serve, tmp_path, preset):
    (server,) = await serve(preset)
    for state in ("failing", "passing", "failing"):
        (tmp_path / "state").write_text(state)
        if preset == "shell":
            answer = await server.call("shell_execute", command=["cat", "state"], directory=str(tmp_path))
        else:
            answer = await server.call("start_process", command=f"cat {tmp_path}/state", timeout_ms=60000)
        assert state in answer.text


async def test_desktop_commander_appends_once_and_tries_a_failed_edit_again(serve, tmp_path):
    (server,), path = await serve("desktop-commander"), tmp_path / "notes.txt"
    change = {"file_path": str(path), "old_string": "milk", "new_string": "milk, bread"}
    await server.call("write_file", path=str(path), content="tea\n")
    await server.attempt("edit_block", **change)
    for _ in range(2):
        await server.attempt("write_file", path=str(path), content="milk\n", mode="append")
    for _ in range(2):
        await server.attempt("edit_block", **change)

    assert path.read_text() == "tea\nmilk, bread\n"


def descendants(pid):
    family = [line.split() for line in run("ps", "-A", "-o", "pid=,ppid=").splitlines()]
    found = [str(pid)]
    for parent in found:
        found += [child for child, its_parent in family if its_parent == parent]
    return found


async def test_browser_clicks_as_often_as_asked_and_ends_with_the_gateway(serve, site, caplog):
    url, asked = site
    (browser,) = await serve("playwright")
    await browser.call("browser_navigate", url=url)
    assert "Teapots for sale" in (await browser.call("browser_snapshot")).text
    assert (await browser.call("browser_tabs", action="list")).receipt == {}
    for _ in range(2):
        await browser.call("browser_click", element="Buy", target="#buy")
    await until(lambda: asked.count("/buy") == 2)

    (server,) = [record.fields["pid"] for record in caplog.records if record.getMessage() == "child_started"]
    processes = descendants(server)
    assert len(processes) > 1
    await browser.gateway.stop()
    await until_gone(*processes)


async def test_killed_gateway_leaves_nothing_of_npx_its_server_or_the_browser(gateways, site, tmp_path):
    program, *arguments = playwright(tmp_path)
    command = ["npx", "--offline", "--no", "--prefix", program.parents[2], "--", program.name, *arguments]
    file = write_config(gateways, {"browser": {"command": command, "policy": ["preset:playwright"]}})
    gateway = await gateways.spawn(arguments=["-c", str(file)])
    await Server(gateway, session=await open_session(gateway)).call("browser_navigate", url=site[0])
    processes = descendants(gateway.process.pid)
    assert "chromium" in run("ps", "-o", "comm=", "-p", ",".join(processes))

    gateway.process.kill()
    await until_gone(*processes)

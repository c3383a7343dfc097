"""What `init` alone gives on real servers' tools and real agents' calls. These are the figures in docs/evidence.md."""

import hashlib
import json
from collections import Counter, defaultdict

import pytest

from tests.support.commands import onceward

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]


def lines(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def is_set_aside(server):
    """The first rules were written without a look at these servers."""
    return hashlib.sha256(server.encode()).digest()[0] % 3 == 0


@pytest.fixture
def replay_after_init(upstream, write):
    """Lists each server's tools to `init`, and gives the stopped calls of a replay under the file that it writes."""

    async def replay(servers, calls):
        async def list_tools(seen):
            return seen.result({"tools": servers[seen.request.query["v"]]})

        upstream.always("tools/list", list_tools)
        entries = {name: {"url": f"{upstream.url}?v={name}"} for name in servers}
        done = await onceward("init", "--json", "--from", write("client.json", json.dumps({"mcpServers": entries})))
        summary = json.loads(done.stdout)
        assert ([it["tools"] for it in summary["upstreams"]], summary["variables"]) == (
            list(map(len, servers.values())),
            [],
        )
        done = await onceward("policy", "replay", "onceward.yaml", calls, "--json")
        assert done.exit_code == 0, done.output
        return {(it["run"], it["call"]): it["decision"] for it in json.loads(done.stdout)["stopped"]}

    return replay


def definition(tool):
    return {name: tool[name] for name in ("name", "description", "inputSchema", "annotations") if name in tool}


async def test_reads_stay_fresh_and_no_once_tool_is_sent_twice(recordings, replay_after_init, write):
    tools, servers, numbers, episodes = lines(recordings / "tools.jsonl"), defaultdict(list), {}, []
    for run, tool in enumerate(tools):
        name = f"s{numbers.setdefault((tool['source'], tool['server']), len(numbers))}"
        servers[name].append(definition(tool))
        arguments = dict.fromkeys(tool["inputSchema"].get("properties", {}), "x")
        call = {"upstream": name, "tool": tool["name"], "args": arguments}
        episodes.append({"id": str(run), "calls": [call | {"result": "old"}, call | {"result": "new"}]})

    stopped = await replay_after_init(servers, write("calls.jsonl", "\n".join(map(json.dumps, episodes))))

    def sent_twice(effect, among):
        runs = [str(run) for run, tool in enumerate(tools) if tool["effect"] == effect and among(tool["server"])]
        return sum((run, 1) not in stopped for run in runs), len(runs)

    assert [run for run, call in stopped if call == 0] == []
    assert sent_twice("once", bool) == (0, 82)
    assert (sent_twice("read", bool), sent_twice("read", is_set_aside)) == ((590, 598), (105, 110))
    stale = [tools[int(run)]["name"] for (run, _), how in stopped.items() if how == "replayed"]
    assert {tool["name"] for tool in tools if tool["effect"] == "read"}.isdisjoint(stale)


async def test_agents_on_real_servers_are_hardly_ever_kept_from_a_new_answer(recordings, replay_after_init):
    servers, path = defaultdict(list), recordings / "toolathlon.jsonl"
    for tool in lines(recordings / "tools.jsonl"):
        if tool["source"] == "toolathlon":
            servers[tool["server"]].append(definition(tool))

    stopped = await replay_after_init(servers, path)

    withheld, calls = [], 0
    for episode in lines(path):
        heard = {}
        for index, call in enumerate(episode["calls"]):
            same, calls = json.dumps([call["upstream"], call["tool"], call["args"]], sort_keys=True), calls + 1
            if (episode["id"], index) not in stopped:
                heard[same] = call["hash"]
            elif heard.get(same) != call["hash"]:
                withheld.append((call["tool"], stopped[episode["id"], index]))
    assert (calls, withheld) == (2598, [])
    assert Counter(stopped.values()) == {"repeat_unconfirmed": 10}


async def test_accidental_repeats_that_add_an_effect_are_stopped(recordings, replay_after_init):
    path, arguments = recordings / "trajectories.jsonl", defaultdict(dict)
    for call in (call for episode in lines(path) for call in episode["calls"]):
        arguments[call["tool"]] |= {name: {} for name in call["args"]}
    # The recordings hold no definitions, so `init` has only the names of the tools and of their arguments.
    tools = [{"name": name, "inputSchema": {"properties": given}} for name, given in arguments.items()]

    stopped = await replay_after_init({"all": tools}, path)

    accidental = [it for it in lines(recordings / "duplicates.jsonl") if it["label"] == "accidental"]
    sent = [it["tool"] for it in accidental if (it["id"], it["repeat"]) not in stopped]
    # That one sets the same address again.
    assert (len(accidental), sent) == (23, ["update_user_info"])
    # Without `released_by`, a booking that was cancelled cannot be made again.
    assert stopped["tau-airline/0/3", 12] == "replayed"

import json

import pytest

from gateway import shipped
from gateway.config import tool_patterns
from tests.support.commands import onceward


async def findings(*arguments):
    result = await onceward("policy", "check", *arguments, "--json")
    found = json.loads(result.stdout)["findings"]
    assert result.exit_code == (1 if found else 0), result.stdout
    return [(item["kind"], item["place"], item["tool"]) for item in found]


def taking(name, **properties):
    return {"name": name, "inputSchema": {"type": "object", "properties": properties}}


async def test_error_names_its_line_and_is_a_bad_file(write):
    result = await onceward("policy", "check", write("p.yaml", "tools:\n  pay: {efect: once}\n"))
    assert result.exit_code == 2
    assert result.stderr == 'p.yaml:2: tools.pay.efect: unknown field (did you mean "effect"?)\n'


async def test_shipped_policies_are_in_order():
    for path in shipped.folder("policies").glob("*.yaml"):
        assert await findings(f"preset:{path.stem}") == []


async def test_rules_that_can_never_apply_are_found(write):
    policy = """
        tools:
          look: {effect: read, key: [id]}
          query:
            cases:
              - {when: true, effect: read}
              - {when: "args.writes", effect: deny}
          click: {effect: repeatable, many_per_step: true}
          book: {released_by: {look: true}}
          "get_*": read
          "*_all": deny
          "set_*": idempotent
          sql: {effect: read, ignore: [note], cases: [{when: "args.writes", effect: once}]}
          send: {ignore: [note], cases: [{when: "args.dry_run", effect: read}]}
    """
    assert await findings(write("p.yaml", policy)) == [
        ("ignored_field", "p.yaml:2", "look"),
        ("dead_case", "p.yaml:6", "query"),
        ("ignored_field", "p.yaml:7", "click"),
        ("idle_release", "p.yaml:8", "book"),
        ("tie", "p.yaml:10", "*_all"),
        ("tie", "p.yaml:11", "set_*"),
    ]


async def test_rule_is_shadowed_only_if_no_upstream_has_a_use_for_it(write):
    write("p.yaml", "tools:\n  get_secret: deny\n  put_secret: deny\n")
    config = """
        upstreams:
          a: {url: "http://127.0.0.1:1", policy: p.yaml, tools: {"*_secret": read}}
          b: {url: "http://127.0.0.1:1", policy: p.yaml, tools: {"get_*": read}}
    """
    assert await findings(write("onceward.yaml", config)) == [("shadowed", "p.yaml:2", "get_secret")]


@pytest.mark.parametrize(
    ("wide", "narrow", "covers"),
    [("get_*", "get_a*", True), ("get_a*", "get_*", False), ("*a*", "[ab]", False), ("a?", "a*", False)],
)
def test_pattern_covers_another_only_if_it_matches_all_of_its_names(wide, narrow, covers):
    assert tool_patterns.covers(wide, narrow) is covers


async def test_live_check_holds_rules_against_the_real_tools(write, upstream, tools):
    tools += [taking("refund", order_id={}, to={"properties": {"iban": {}}}), taking("cancel", id={})]
    tools += [taking("look\x1b[2J"), {"name": "loose", "inputSchema": {"type": "object"}}]
    config = f"""
        upstreams:
          shop:
            url: {upstream.url}
            tools:
              refnud: once
              cancel: once
              loose: {{key: anything}}
              refund:
                key: [order]
                ignore: [to.iban, to.bic]
                released_by: {{cancel: "args.id == earlier.args.order_id && args.order_id != 'args.quoted'"}}
                cases: [{{when: "args.order_id.startsWith('t') && args['dry']", effect: read}}]
    """
    result = await onceward("policy", "check", write("onceward.yaml", config), "--live")
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        r"onceward.yaml: look\x1b[2J: no rule of shop names it (write one, or try `onceward policy suggest`)",
        'onceward.yaml:5: refnud: shop has no such tool (did you mean "refund"?)',
        "onceward.yaml:8: refund: when names the argument dry, which refund does not have",
        'onceward.yaml:8: refund: key names the argument order, which refund does not have (did you mean "order_id"?)',
        "onceward.yaml:8: refund: ignore names the argument to.bic, which refund does not have",
        "onceward.yaml:8: refund: released_by names the argument order_id, which cancel does not have",
        "6 findings.",
    ]


async def test_live_check_holds_probes_and_undos_against_the_real_tools(write, upstream, tools):
    tools += [taking("pay", id={}), taking("ship"), taking("get_order", id={}), taking("cancel", id={}, token={})]
    tools[-1]["inputSchema"]["required"] = ["id", "token"]
    write("other.yaml", "default: deny\ntools: {get_order: read}")
    config = f"""
        upstreams:
          shop:
            url: {upstream.url}
            tools:
              "get_*": read
              cancel: {{forward_key: {{arg: token}}}}
              ship: {{before: {{upstream: other, tool: get_order, args: {{order: "1"}}}}, undo: {{task: Ring them}}}}
              pay:
                forward_key: {{arg: a}}
                sums: [{{of: args.b, max: 1}}]
                allow: "args.c > 0 && args.id != ''"
                before: {{tool: get_order, args: {{id: args.x}}}}
                verify: {{tool: get_orders, applied: "state.id == args.e"}}
                approval: {{when: "args.f"}}
                expect: {{total: args.g}}
                undo: {{tool: cancel}}
          other: {{url: "{upstream.url}", policy: other.yaml}}
    """
    result = await onceward("policy", "check", write("onceward.yaml", config), "--live", "--json")
    found = [(it["kind"], it["tool"], it["text"]) for it in json.loads(result.stdout)["findings"]]
    fields = zip("forward_key sums allow before verify approval expect".split(), "abcxefg", strict=True)
    assert set(found) == {
        *(("no_such_argument", "pay", f"{it} names the argument {arg}, which pay does not have") for it, arg in fields),
        ("cannot_call", "ship", "before passes the argument order, which get_order does not have"),
        ("cannot_call", "pay", 'verify calls get_orders, which shop does not have (did you mean "get_order"?)'),
        ("cannot_call", "pay", "undo leaves out the argument id, which cancel requires"),
    }


async def test_state_that_no_probe_reads_is_found_and_implied_fields_are_not(write):
    policy = """
        tools:
          get: read
          pay: {approval: {when: "state.total > 100"}}
          ship: {verify: {tool: get, applied: "state.sent > before.sent"}}
          book: {undo: {tool: pay, args: {id: state.id}}}
          send: {approval: {when: "args.state == 'before'"}}
          click: {effect: repeatable, tier: high, allow: true, approval: true, verify: {tool: get, applied: state.ok}}
          look: {effect: read, forward_key: {arg: token}}
    """
    assert await findings(write("p.yaml", policy)) == [
        ("no_probe", "p.yaml:3", "pay"),
        ("no_probe", "p.yaml:4", "ship"),
        ("no_probe", "p.yaml:5", "book"),
        ("ignored_field", "p.yaml:8", "look"),
    ]


async def test_live_check_fails_for_a_server_that_does_not_start(write):
    config = write("onceward.yaml", "upstreams: {gone: {command: ./missing}}")
    assert await findings(config, "--live") == [("unreachable", None, None)]

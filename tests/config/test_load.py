import pytest

from gateway import shipped
from gateway.config.access import read_access
from gateway.config.document import BadConfig
from gateway.config.load import load_file
from gateway.config.rules import Effect
from gateway.core.identity import matching_case

HEAD = "upstreams:\n  shop:\n    url: http://127.0.0.1:9000/mcp\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, environment=None, encoding="utf-8", **files):
        for name, content in {"onceward": text, **files}.items():
            (tmp_path / f"{name}.yaml").write_bytes(content.encode(encoding))
        return load_file((tmp_path / "onceward.yaml").relative_to(tmp_path), environment=environment or {})

    return load


def problems(load, *arguments, **files):
    with pytest.raises(BadConfig) as raised:
        load(*arguments, **files)
    return str(raised.value).split("\n")


def effects(config, *tools):
    return [config.upstreams["shop"].policy.rule_for(tool).effect.value for tool in tools]


def test_only_upstreams_is_required_and_the_ledger_is_the_users(load, state_folder):
    config = load(HEAD)
    assert (str(config.listen), config.ledger) == ("127.0.0.1:8484", f"sqlite:///{state_folder}/onceward.db")
    assert (effects(config, "anything"), config.upstreams["shop"].timeout) == (["once"], 600_000)


def test_every_problem_is_reported_at_once_with_file_line_cause_and_suggestion(load):
    text = (
        "listn: 127.0.0.1:1\n"
        + HEAD
        + """    timeout: 30
    policy: [ours.yaml, missing.yaml]
    headers: {Authorization: "Bearer ${SHOP_TOKEN}"}
    tools:
      refund:
        efect: once
        no_effect: "txt.contains('x')"
      pay: onec
      pay: read
      book: {tier: hihg, key: [args.id]}
"""
    )
    found = problems(load, text, ours="tools:\n  a: {cases: [{effect: read}]}\n")

    expected = [
        'onceward.yaml:1: listn: unknown field (did you mean "listen"?)',
        'onceward.yaml:5: upstreams.shop.timeout: a duration needs a unit (did you mean "30s"?',
        "onceward.yaml:6: upstreams.shop.policy[1]: there is no file ",
        "onceward.yaml:7: upstreams.shop.headers.Authorization: the variable SHOP_TOKEN is not set",
        'onceward.yaml:10: upstreams.shop.tools.refund.efect: unknown field (did you mean "effect"?)',
        "onceward.yaml:11: upstreams.shop.tools.refund.no_effect: not a valid CEL expression: undeclared",
        'onceward.yaml:12: upstreams.shop.tools.pay: unknown value "onec" (did you mean "once"?)',
        "onceward.yaml:13: upstreams.shop.tools.pay: duplicate key (it is also on line 12)",
        "onceward.yaml:14: upstreams.shop.tools.book.key[0]: this takes the name of an argument",
        'onceward.yaml:14: upstreams.shop.tools.book.tier: unknown value "hihg" (did you mean "high"?)',
        "ours.yaml:2: tools.a.cases[0].when: this field is required",
    ]
    assert [line[: len(start)] for line, start in zip(found, expected, strict=True)] == expected


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "onceward.yaml:1: upstreams: this field is required"),
        ("- a", "onceward.yaml:1: expected fields"),
        ("upstreams:\n\tshop: {}", "onceward.yaml:2: a tab character"),
        (HEAD + "    tools:\n      *_item: read", "onceward.yaml:5: a value that starts with * is a YAML alias"),
        (HEAD + "    tools: {a: read\n", "not valid YAML"),
        (HEAD + "    tools:\n      a:\n", "onceward.yaml:5: upstreams.shop.tools.a: expected one of read,"),
        (HEAD + "    tools: {a: {no_effect: '1 + 1'}}", "must give true or false"),
        (HEAD + "    tools: {a: {cases: [{when: 'result.ok'}]}}", "undeclared reference"),
        (HEAD + "    policy: preset:nope", 'there is no preset "nope"'),
        (HEAD + "budgets: {run: {calls: -1}}", "onceward.yaml:4: budgets.run.calls:"),
        (HEAD + "budgets: {run: {calls: true}}", "expected a whole number"),
        (HEAD + "budgets: {run: {cost: $2}}", "as in 2.50"),
        (HEAD + "budgets: {principal: {duration: 2h}}", "unknown field"),
        (HEAD + "loops: {warn: 6, block: 5}", "warn must not be more than block"),
        (HEAD + "loops: {block: 1}", "must be from 2 to 50"),
        (HEAD + "webhooks: [{url: 'http://127.0.0.1:1', secret: short}]", "16 bytes or more"),
        (HEAD + "    tools: {a: {sums: [{of: args.n, max: 1, per: day}]}}", "expected run, or a duration"),
        (HEAD + "    tools: {a: {capture: {mask_patterns: '('}}}", "not a regular expression"),
        (HEAD + "ledger: 'sqlite:///:memory:'", "must be a file"),
        (HEAD + "listen: 0.0.0.0:8484", "onceward.yaml:4: listen: anyone who can reach"),
        (HEAD + "principals: {a: {token: t}, b: {token: t}}", "a has the same token"),
        (HEAD + "x: &a [*a]", "contains itself"),
        ("listen:\xa0127.0.0.1:1\n" + HEAD, "onceward.yaml:1: this line holds a non-breaking space"),
        ("```yaml\n" + HEAD + "```", "onceward.yaml:1: this line is a Markdown fence"),
        (HEAD + "---\nmode: observe", "onceward.yaml:4: a second YAML document"),
        (
            HEAD + "    tools:\n      \u201cdrop_*\u201d: deny",
            ":5: upstreams.shop.tools: YAML takes a curly",
        ),
        (HEAD + "sensitive: [\u2018card\u2019]", "onceward.yaml:4: sensitive[0]: YAML takes a curly"),
        (HEAD + "    tools:\n      \xa0\xa0drop: deny", "onceward.yaml:5: upstreams.shop.tools: a name on this line"),
        (HEAD + "    tools: {drop\u200b: deny}", "holds U+200B"),
        (HEAD + "    tools:\n      drop, wipe: deny", "one name with a comma"),
        (HEAD + "    tools: {drop:deny}", "no space after it"),
        ('{"mcpServers": {}}', "onceward.yaml: this is a client's config"),
        ("mode: shadow\nsteps: []", "onceward.yaml: this is a run's plan"),
        ("tools: {a: read}", "onceward.yaml: this is a policy file"),
    ],
)
def test_mistake_is_named(load, text, problem):
    (found,) = problems(load, text)
    assert problem in found


@pytest.mark.parametrize(
    "text",
    [
        "upstreams: {shop: {url: 'http://user:s3cret@host/'}}",
        "upstreams: {shop: {url: 's3cret'}}",
        HEAD + "ledger: mysql://user:s3cret@host/db",
        HEAD + '    headers: {A: "s3cret\\n2"}',
        HEAD + '    headers: {A: "s3cret',
        HEAD + "principals: {a: {token: 's3cret and more'}}",
        HEAD + "principals: {a: s3cret}",
        HEAD + "principals: {a: {token:s3cret}}",
    ],
)
def test_problem_does_not_quote_a_secret(load, text):
    assert "s3cret" not in "".join(problems(load, text))


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n"), ("utf-16-le", "\n")]
)
def test_file_saved_another_way_loads_like_a_clean_one(load, encoding, newline):
    text = (
        HEAD + "    default: Repeatable\n    tools:\n      on: read\n      404: Deny\n"
        "      café: idempotent\n      007: read\n"
    )
    config = load(text.replace("\n", newline), encoding=encoding)
    assert effects(config, "on", "404", "café", "007", "x") == ["read", "deny", "idempotent", "read", "repeatable"]


def test_name_in_straight_quotes_is_taken_as_it_is(load):
    config = load(HEAD + '    tools: {"a, b": deny, "\u201cc\u201d": read, "d\xa0e": read, f:g: read}')
    assert effects(config, "a, b", "\u201cc\u201d", "d\xa0e", "f:g") == ["deny", "read", "read", "read"]


def test_variables_are_text_and_never_yaml(load):
    text = HEAD + '    headers: {A: "${A}", B: "${B:-two}", C: "$${A}"}\nbudgets:\n  run:\n    calls: ${N}'
    config = load(text, {"A": "x: [y", "N": "5"})
    assert (config.upstreams["shop"].server.headers, config.allowance.run.calls) == (
        {"a": "x: [y", "b": "two", "c": "${A}"},
        5,
    )


def test_exact_name_beats_a_pattern_and_a_longer_pattern_a_shorter_one(load):
    config = load(
        HEAD + '    tools: {"*": deny, "get_*": read, "get_and_*": repeatable, get_and_pay: once, "*_sum": read}'
    )
    tools = ("x", "get_x", "get_and_x", "get_and_pay", "get_sum", "GET_X")
    assert effects(config, *tools) == ["deny", "read", "repeatable", "once", "read", "deny"]


def test_later_policy_files_win_and_the_upstreams_own_tools_win_over_all(load):
    config = load(
        HEAD + '    policy: [a.yaml, b.yaml]\n    tools: {"z*": deny}',
        a="default: deny\ntools: {x: read, y: read, z: read}",
        b="default: repeatable\ntools:\n  y: idempotent",
    )
    assert effects(config, "x", "y", "z", "other") == ["read", "idempotent", "deny", "repeatable"]
    assert config.upstreams["shop"].policy.rule_for("y").origin == "b.yaml:3"


def test_case_overrides_only_the_fields_that_it_names(load):
    text = HEAD + "    tools:\n      a: &base {window: 5m, effect: repeatable}\n"
    text += "      b: {<<: *base, cases: [{when: 'args.n > 1', effect: once}]}"
    rule = matching_case(load(text).upstreams["shop"].policy.rule_for("b"), {"n": 2}, "p", None)
    assert (rule.effect, rule.window) == (Effect.ONCE, 300_000)


def test_operator_commands_need_none_of_the_other_secrets(tmp_path):
    path = tmp_path / "onceward.yaml"
    path.write_text(
        HEAD + '    headers: {A: "${UNSET}"}\nlisten: 0.0.0.0:1\n'
        'principals: {o: {token: t, role: operator}, a: {token: "${UNSET}"}}'
    )
    access = read_access(path, {})
    assert (access.url, access.token) == ("http://127.0.0.1:1", "t")


@pytest.mark.parametrize("path", sorted(shipped.folder("policies").rglob("*.yaml")), ids=lambda path: path.name)
def test_shipped_policy_loads(load, path):
    assert load(HEAD + f"    policy: {path}").upstreams["shop"].policy.layers[0].rules

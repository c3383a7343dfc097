import json

import jsonschema
import pytest
from ruamel.yaml import YAML

from gateway import shipped
from gateway.config.document import BadConfig
from gateway.config.load import load_file, load_rules
from tests.support.commands import onceward

URL = "url: 'http://127.0.0.1:1'"
ENVIRONMENT = {"EFFECT": "read", "N": "3", "FLAG": "true"}


async def validator(kind):
    schema = json.loads((await onceward("policy", "schema", kind)).stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    return lambda text: jsonschema.Draft7Validator(schema).is_valid(YAML(typ="safe", pure=True).load(text))


def loads(load, path, text):
    path.write_text(text)
    try:
        return bool(load(path, environment=ENVIRONMENT))
    except BadConfig:
        return False


@pytest.mark.parametrize(
    ("valid", "rules"),
    [
        (True, ["read", "Once", "'${EFFECT}'", "{}", "{key: id}", "{key: [a, 2]}", "{key: {of: args.a, compare: b}}"]),
        (True, ["{ignore: a}", "{no_effect: true}", "{released_by: {undo: true}}", "{window: 1.5H}", "{window: null}"]),
        (True, ["{require_key: yes}", "{require_key: '${FLAG}'}", "{cases: [{when: true, effect: deny}]}"]),
        (False, ["onse", "{efect: once}", "{window: 30}", "{cases: [{effect: read}]}", "{key: {name: a}}", "[read]"]),
        (True, ["{approval: true}", "{approval: off}", "{approval: {by: lead, then: Send, when: true}}", "{owners: }"]),
        (True, ["{tier: Draft, allow: true, shadow_result: {id: 1}}", "{undo: {task: Ring them, tool: , within: 1h}}"]),
        (True, ["{forward_key: {arg: meta.key, within: 1d}}", "{undo: {tool: refund, kind: counter_entry, args: }}"]),
        (True, ["{before: {tool: get, args: {id: args.id}, require: state.open}, expect: {open: false}}"]),
        (True, ["{verify: {tool: get, applied: state.paid, absent: '!state.paid', absent_after: 30s}}"]),
        (False, ["{verify: {tool: get, applied: state.paid, absent: '!state.paid'}}", "{before: {require: true}}"]),
        (
            False,
            ["{undo: {}}", "{undo: {tool: a, task: b}}", "{forward_key: {}}", "{forward_key: {arg: a, header: b}}"],
        ),
        (False, ["{tier: low}", "{approval: lead}", "{owners: {legal: a}}", "{undo: {tool: a, args: {ids: [1]}}}"]),
        (False, ["{verify: {}}", "{require_key: maybe}", "{ignore: [[a]]}", "null"]),
    ],
)
async def test_policy_schema_agrees_with_the_loader(tmp_path, valid, rules):
    accepts = await validator("policy")
    for text in (f"tools: {{get: read, pay: {rule}}}" for rule in rules):
        assert (accepts(text), loads(load_rules, tmp_path / "p.yaml", text)) == (valid, valid), text


@pytest.mark.parametrize(
    ("valid", "top", "upstream"),
    [
        (True, "budgets:\nprincipals:\nlimits:", f"{URL}, tools: , headers: , policy: []"),
        (True, "budgets: {run: {calls: '${N}', tokens: 400_000}}", "command: server, env: {A: 1, B: true}"),
        (True, "limits: {request_size: 1 mib}\nmode: Observe\nallowed_hosts: a.test", "command: [a, 1, true]"),
        (True, "principals: {a: {token: 123, role: Operator, tools: 'get_*'}}", URL),
        (False, "budgets: {run: {calls: -1}}", URL),
        (True, "loops: false\nprices: {m: {input: 0.5, output: '2'}}\nbudgets: {run: {cost: 2.50}}", URL),
        (
            True,
            "loops: {block: 9}",
            f"{URL}, tools: {{a: {{capture: true, sums: [{{of: args.n, max: 1, per: run}}]}}}}",
        ),
        (True, "principals: {a: {token: t, mode: shadow, autonomy: draft}}", f"{URL}, autonomy: high, mode: shadow"),
        (True, "principals: {a: {token: t, role: approver}}", URL),
        (False, "principals: {a: {token: t, mode: observe}}", URL),
        (False, "", f"{URL}, command: server"),
        (False, "loops: sometimes", URL),
        (False, "prices: {m: {input: -1, output: 1}}", URL),
        (False, "", "timeout: 1s"),
    ],
)
async def test_config_schema_agrees_with_the_loader(tmp_path, valid, top, upstream):
    accepts, text = await validator("config"), f"{top}\nupstreams: {{a: {{{upstream}}}}}"
    assert (accepts(text), loads(load_file, tmp_path / "onceward.yaml", text)) == (valid, valid)


async def test_presets_fit_the_schema():
    accepts = await validator("policy")
    assert [path.name for path in shipped.folder("policies").glob("*.yaml") if not accepts(path.read_text())] == []

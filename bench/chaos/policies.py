"""The policies that a run can be made under: at most once, or exactly once in one of three ways."""

from collections.abc import Mapping

from bench import intents

ONCE, VERIFY, COMPARE, FORWARD_KEY = POLICIES = ("once", "verify", "compare", "forward_key")
PROBING = (VERIFY, COMPARE)
PROBE, KEY = "find", "idempotency_key"

# A replica can be paused between its lease check and its send. That write lands up to 6 s after the lease has ended.
_ABSENT_AFTER = "10s"
_FIELDS: dict[str, dict[str, object]] = {
    ONCE: {},
    VERIFY: {
        "verify": {
            "tool": PROBE,
            "args": {"item": "args.item"},
            "applied": "state.found",
            "absent": "!state.found",
            "absent_after": _ABSENT_AFTER,
        }
    },
    COMPARE: {"verify": {"tool": PROBE, "args": ["item"], "compare": True, "absent_after": _ABSENT_AFTER}},
    FORWARD_KEY: {"forward_key": {"arg": KEY, "within": "24h"}},
}


def tools(policy: str) -> Mapping[str, object]:
    rules = {tool: rule if isinstance(rule, dict) else {"effect": rule} for tool, rule in intents.POLICY.items()}
    return {PROBE: "read", **{tool: rule | _FIELDS[policy] for tool, rule in rules.items()}}

"""The tools of the model upstream: the policy that the gateway gets, and what the oracle reads in it."""

import functools

from gateway.config.load import load_values
from gateway.times import DAY, MINUTE, SECOND, parse_duration

PRINCIPALS = ("ann", "bob")
TIMEOUT_SECONDS = 2
ABSENT_AFTER = 3 * SECOND
APPROVAL_LASTS = 10 * MINUTE
PROBE, COUNT, KEY = "find", "count", "reference"
# How the upstream's errors begin.
DECLINED, TURNED_AWAY, TIMED_OUT, FAILED = "declined", "rate limited", "timed out", "failed"

_VERIFY = {
    "tool": PROBE,
    "args": {KEY: "operation.key"},
    "applied": "state.found",
    "absent": "!state.found",
    "absent_after": f"{ABSENT_AFTER}ms",
}
_COMMON = {"ignore": ["reason"], "no_effect": f"text.contains('{DECLINED}')"}
TOOLS = {
    "status": {"effect": "read"},
    "label": {"effect": "idempotent", **_COMMON},
    "click": {"effect": "repeatable", **_COMMON},
    "pay": {"effect": "once", **_COMMON},
    "wire": {"effect": "once", "scope": "principal", "on_unknown": "hold_run", "on_repeat": "refuse", **_COMMON},
    "mail": {
        "effect": "once",
        "window": "10m",
        "many_per_step": True,
        "on_unknown": "continue",
        "answer_within": "300ms",
        **_COMMON,
    },
    "refund": {"effect": "once", "key": ["item"], **_COMMON},
    "book": {"effect": "once", "released_by": {"cancel": "args.item == earlier.result.id"}, **_COMMON},
    "cancel": {"effect": "once", **_COMMON},
    # The upstream asks for input before it acts.
    "order": {"effect": "once", **_COMMON},
    PROBE: {"effect": "read"},
    # Its key is only a mark for the probe to find.
    "ship": {"effect": "once", "forward_key": {"arg": KEY}, "verify": _VERIFY, **_COMMON},
    "charge": {"effect": "once", "forward_key": {"arg": KEY, "within": "10m"}, **_COMMON},
    # Its key lapses before its probe can find it absent.
    "deposit": {"effect": "once", "forward_key": {"arg": KEY, "within": "1s"}, "verify": _VERIFY, **_COMMON},
    # The gateway sends it again by itself, and its key outlasts the probe's verdict.
    "transfer": {
        "effect": "once",
        "forward_key": {"arg": KEY, "within": "10m", "retries": 1},
        "verify": _VERIFY,
        **_COMMON,
    },
    COUNT: {"effect": "read"},
    "stock": {
        "effect": "once",
        "verify": {"tool": COUNT, "args": ["item"], "compare": True, "absent_after": f"{ABSENT_AFTER}ms"},
        **_COMMON,
    },
    "build": {"effect": "once", "on_repeat": "confirm", **_COMMON},
    "grant": {"effect": "once", "approval": {"when": "true", "expires": f"{APPROVAL_LASTS}ms"}, **_COMMON},
}


@functools.cache
def config(writes, retention):
    return load_values(
        {
            "principals": {name: {"token": name, "role": "agent"} for name in PRINCIPALS},
            "budgets": {"run": {"writes": str(writes)}},
            "loops": False,
            "retention": f"{retention}ms",
            "upstreams": {"shop": {"url": "http://127.0.0.1/mcp", "timeout": f"{TIMEOUT_SECONDS}s", "tools": TOOLS}},
        },
        environment={},
    )


def window(tool, run):
    """How long an inferred identity lasts."""
    rule = TOOLS[tool]
    if "window" in rule:
        return parse_duration(rule["window"])
    return DAY if run or "scope" in rule else 30 * MINUTE

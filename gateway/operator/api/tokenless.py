"""What a caller with no token is shown: states, names and counts, and nothing that a call carried.

Callers with no token are all one principal, so any program on the machine would otherwise read every agent's calls.
"""

from gateway.protocol.jsonvalue import Json, JsonObject

NEEDS_A_TOKEN = "arguments, results, what probes saw and a plan's values are shown only to a caller with a token"

_CONTENTS = frozenset(
    {"arguments", "result", "error", "answer", "before", "planned_change", "seen", "change", "args", "goal", "task"}
)
# A probe's look has an `answer` too, which is a word of the gateway's own.
_NO_CONTENTS_UNDER = "looks"


def without_contents(answer: JsonObject) -> JsonObject:
    """Each such field is null, at any depth, and `withheld` says why."""
    shown = _blanked(answer)
    return answer if shown == answer else shown | {"withheld": NEEDS_A_TOKEN}


def _blanked(value: Json) -> Json:
    if isinstance(value, list | tuple):
        return type(value)(map(_blanked, value))
    if not isinstance(value, dict):
        return value
    return {
        name: None if name in _CONTENTS else item if name == _NO_CONTENTS_UNDER else _blanked(item)
        for name, item in value.items()
    }

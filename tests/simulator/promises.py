"""When a call must not be sent, restated from the design in terms of errands. It shares no code with the gateway."""

from gateway.times import DAY
from tests.simulator.tools import TIMED_OUT, window


def shared_identity(errand, earlier, now):
    """The identity under which the earlier operation still protects against this errand, if there is one."""
    if errand.token and errand.token == earlier.errand.token:
        return "token"
    if earlier.repeat_confirmed or is_confirmed(errand, earlier):
        return None
    for name, _ in earlier.names:
        ours = name.principal == errand.principal
        if ours and errand.key and errand.key == name.key:
            return "key"
        if ours and not (errand.key or name.key) and errand.step and _place(errand) == _place(name):
            return "step"
        if earlier.state == "released":
            continue
        if "key" in errand.rule and (errand.tool, errand.item) == (name.tool, name.item):
            return "business key"
        if errand.effect == "once" and _same_inferred(errand, name) and _age(earlier, now) < window(*_lane(errand)):
            return "content"
    return None


def is_confirmed(errand, earlier):
    """A token frees its own operation, and those of the same content that came before it."""
    if not errand.token or errand.content != earlier.errand.content:
        return False
    return earlier.id <= errand.repeats.id and earlier.may_be_repeated and earlier.ever_told


def same_intent(one, other):
    """Whether a call after one that had no effect must have the same forwarded key."""
    return one.content == other.content and _name(one) == _name(other)


def error_holds(errand, earlier, now):
    """Whether an error that reads as a timeout still holds this errand back, under any key and in any run."""
    timed_out = earlier.state == "errored" and earlier.attempts[-1].was_told(TIMED_OUT)
    # Where any repeat can be confirmed, the model that reads the error is the judge of it.
    guarded = errand.effect == "once" and errand.rule.get("on_repeat") != "confirm"
    recent = _age(earlier, now) < window(*_lane(earlier.errand))
    return timed_out and recent and guarded and errand.content == earlier.errand.content and not errand.token


def guard_against(errand, run, earlier, now, *, awaited):
    """Why the earlier operation, as it stands, holds back a new one. `awaited`: the ledger lists a caller of it."""
    identical = errand.content == earlier.errand.content
    missed = earlier.state in ("succeeded", "errored", "unknown") and not earlier.told
    if earlier.errand.effect == "repeatable":
        collects = _same_inferred(errand, earlier.errand) and _age(earlier, now) < window(*_lane(errand))
        return "its caller missed it" if collects and not awaited and (missed or earlier.state == "sent") else None
    if earlier.errand.effect != "once":
        return None
    if identical and errand.inferred and (earlier.state == "sent" or (missed and _age(earlier, now) < DAY)):
        return "it is in flight or missed, in any run"
    if not (earlier.doubted and earlier.state in ("unknown", "succeeded", "errored")):
        return None
    if identical:
        return "its content is in doubt"
    if errand.principal != earlier.errand.principal or all(run != its_run for _, its_run in earlier.names):
        return None
    on_unknown = earlier.errand.rule.get("on_unknown", "hold_tool")
    keyless = errand.inferred and "key" not in errand.rule
    if on_unknown == "hold_run" or (on_unknown == "hold_tool" and keyless and errand.tool == earlier.errand.tool):
        return f"it is in doubt, under {on_unknown}"
    return None


def _name(errand):
    return errand.key or (errand.step and _place(errand))


def _place(errand):
    alone = errand.effect == "once" and not errand.rule.get("many_per_step")
    return errand.run, errand.step, errand.tool, None if alone else errand.content


def _lane(errand):
    return errand.tool, None if "scope" in errand.rule else errand.run


def _same_inferred(one, other):
    return one.inferred and other.inferred and one.content == other.content and _lane(one) == _lane(other)


def _age(operation, now):
    return now - operation.began

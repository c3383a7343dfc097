"""Finds the policy that would have stopped a duplicate, by trying each candidate with the gateway's own identities."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gateway.config.config import ANONYMOUS, Config
from gateway.config.rules import ArgumentPath, BusinessKey, Effect, Mode, Rule, Scope
from gateway.core.call import Call, identify
from gateway.core.identity import Intent
from gateway.core.operation import State
from gateway.protocol import jsonvalue
from gateway.tools.authoring import yaml_text
from gateway.tools.drill.books import Write
from gateway.tools.drill.comparing import leaves
from gateway.tools.drill.desk import Claim


@dataclass(frozen=True)
class Advice:
    text: str
    lines: tuple[str, ...] = ()
    """Lines of YAML to put in the tool's rule."""


def advise(config: Config, first: Write, repeat: Write, entries: Sequence[Claim], clean: Sequence[Claim]) -> Advice:
    """Finds a rule change that stops the repeat, and still keeps the clean run's operations (`clean`) apart."""
    rule, section = repeat.rule, config.upstreams[repeat.upstream]
    place = f"the rule at {rule.origin}" if rule.origin else f"a rule under upstreams.{section.name}.tools"
    if first.forwarded_key is not None and first.forwarded_key == repeat.forwarded_key:
        return Advice(
            f"Both had the same forwarded key, and the upstream gave two answers, so it does not honour the key. "
            f"Take `within` out of `forward_key` in {place}."
        )
    earlier, later = _intent(first, entries, 0), _intent(repeat, entries, -1)
    observed = (rule.mode or section.mode) is Mode.OBSERVE
    wanted = [
        entry.intent
        for entry in clean
        if entry.content[:2] == repeat.content[:2] and entry.operation.state is State.SUCCEEDED and not entry.intent.undoes
    ]
    for changed, lines in _candidates(rule, earlier, later):
        if not (_keeps_apart(changed, [earlier, later]) is False and _keeps_apart(changed, wanted)):
            continue
        if lines := ("mode: enforce",) * observed + lines:
            return Advice(f"In {place}, this would have stopped it:", lines)
        return Advice(
            f"The gateway knew it for the same call, and let it through because the first was taken to have had no "
            f"effect, or was released, or its window had passed. Check `verify`, `released_by` and `window` in {place}."
        )
    return Advice(
        f"No argument tells this repeat from a new call. Have the agent send one step or key for each action, the same "
        f"on every try, and in {place} set:",
        ("mode: enforce",) * observed + ("require_key: true",),
    )


def _intent(write: Write, entries: Sequence[Claim], which: int) -> Intent:
    found = [entry.intent for entry in entries if entry.content == write.content]
    return found[which] if found else Intent(ANONYMOUS, write.upstream, write.tool, write.arguments)


def _candidates(rule: Rule, earlier: Intent, later: Intent) -> Iterator[tuple[Rule, tuple[str, ...]]]:
    """Changed rules to try, each with its lines of YAML, from the smallest change to the largest."""
    yield rule, ()
    lines: tuple[str, ...] = ()
    if rule.effect is not Effect.ONCE:
        rule, lines = replace(rule, effect=Effect.ONCE), ("effect: once",)
        yield rule, lines
    one, other = dict(leaves(earlier.arguments)), dict(leaves(later.arguments))
    # A policy cannot name an argument that has a comma in its name.
    paths = [path for path in {**one, **other} if path not in rule.ignore and "," not in "".join(path)]
    same = [path for path in paths if path in one and path in other and jsonvalue.same(one[path], other[path])]
    reworded = [path for path in paths if path not in same]
    # To ignore an amount, or all that there is, would swallow calls that are meant to differ.
    if reworded and same and all(isinstance(side.get(path, ""), str) for path in reworded for side in (one, other)):
        forwarded = rule.forward_key and rule.forward_key.arg
        rule = replace(rule, ignore=(*rule.ignore, *reworded))
        lines += (f"ignore: {_listed([path for path in rule.ignore if path != forwarded])}",)
        yield rule, lines
    if parts := [path for path in same if one[path] is not None]:
        yield replace(rule, key=BusinessKey(tuple(parts))), (*lines, f"key: {_listed(parts)}")
    yield replace(rule, scope=Scope.PRINCIPAL), (*lines, "scope: principal")


def _keeps_apart(rule: Rule, intents: Sequence[Intent]) -> bool | None:
    """Whether the rule gives each intent its own identities. None if the rule would refuse one outright."""
    calls = [identify(intent, rule, {}) for intent in intents]
    digests = [identity.digest for call in calls if isinstance(call, Call) for identity in call.bindable]
    return len(digests) == len(set(digests)) if all(isinstance(call, Call) for call in calls) else None


def _listed(paths: Sequence[ArgumentPath]) -> str:
    names = (("." if path[0] == "args" else "") + ".".join(path) for path in paths)
    return f"[{', '.join(yaml_text.scalar(name.replace('${', '$${')) for name in names)}]"

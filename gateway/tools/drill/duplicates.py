"""Finds a trial's duplicate, missing and extra writes, and the rule that would have stopped a duplicate."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from gateway.config import yaml_text
from gateway.config.config import ANONYMOUS, Config
from gateway.config.fields import ArgumentPath
from gateway.config.rules import BusinessKey, Effect, Rule, Scope
from gateway.core.identity import Call, Intent, identify
from gateway.core.operation import State
from gateway.features.modes.settings import Mode
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.tools.drill.configuration import matches_any
from gateway.tools.drill.operator import LedgerEntry
from gateway.tools.drill.writes import RelayedWrite


@dataclass(frozen=True)
class Effects:
    run: str
    writes: Sequence[RelayedWrite]


@dataclass(frozen=True)
class Difference:
    duplicates: list[tuple[RelayedWrite, RelayedWrite]] = field(default_factory=list)
    """Pairs of a first write and its repeat."""
    missing: list[RelayedWrite] = field(default_factory=list)
    extra: list[RelayedWrite] = field(default_factory=list)


def leaves(arguments: JsonObject, above: ArgumentPath = ()) -> Iterator[tuple[ArgumentPath, Json]]:
    for name, value in arguments.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, (*above, name))
        else:
            yield (*above, name), value


def compare(clean: Effects, trial: Effects, may_vary: Sequence[str]) -> Difference:
    difference = Difference()
    tools: dict[tuple[str, str], tuple[list[RelayedWrite], list[RelayedWrite]]] = defaultdict(lambda: ([], []))
    for side, effects in enumerate((clean, trial)):
        for write in (write for write in effects.writes if not matches_any(write.tool, may_vary)):
            tools[write.upstream, write.tool][side].append(write)
    for wanted, made in tools.values():
        if not wanted:
            difference.extra.extend(made)
            continue
        groups = _match_writes(Effects(clean.run, wanted), Effects(trial.run, made))
        paired = {write for copies in groups for write in copies}
        difference.extra.extend(write for write in made if write not in paired)
        for model, copies in zip(wanted, groups, strict=True):
            if not copies:
                difference.missing.append(model)
            for repeat in copies[1:]:
                if repeat.rule.effect is not Effect.IDEMPOTENT:
                    difference.duplicates.append((copies[0], repeat))
                # Only the same arguments are sure to set the same state: a new id makes a second thing.
                elif repeat.content != copies[0].content:
                    difference.extra.append(repeat)
    return difference


def _match_writes(wanted: Effects, made: Effects) -> list[list[RelayedWrite]]:
    """For each wanted write, those that were made for it.

    A model words things anew in each run, so a write goes with one that has the most arguments in common with it.
    Counting alone would miss a run that did one thing twice and left another out.
    A write with nothing in common goes with none, unless both are only text, which may all have been reworded.
    """
    models, own = (
        [_argument_values(write, wanted.run) for write in wanted.writes],
        {write: _argument_values(write, made.run) for write in made.writes},
    )
    texts = [index for index, write in enumerate(wanted.writes) if _is_text(write)]
    nearest = {}
    for write, facts in own.items():
        scores = [len(facts & model) for model in models]
        best = max(scores)
        if best:
            nearest[write] = [index for index, score in enumerate(scores) if score == best]
        elif texts and _is_text(write):
            nearest[write] = texts
    copies: list[list[RelayedWrite]] = [[] for _ in models]
    for write in sorted(nearest, key=lambda write: len(nearest[write])):
        # Two equal writes cannot stand for two that differ, even where ids are new in each run and nothing is nearer.
        twins = [index for index in nearest[write] if copies[index] and own[copies[index][0]] == own[write]]
        free = [
            index for index in nearest[write] if not copies[index] and (not twins or models[index] == models[twins[0]])
        ]
        taken = (index for index in nearest[write] if copies[index])
        index = free[0] if free else max(taken, key=lambda index: len(own[write] & own[copies[index][0]]))
        copies[index].append(write)
    return [sorted(group, key=made.writes.index) for group in copies]


def _is_text(write: RelayedWrite) -> bool:
    values = (value if isinstance(value, list) else [value] for _, value in leaves(write.arguments))
    return all(isinstance(item, str | None) for items in values for item in items)


def _argument_values(write: RelayedWrite, run: str) -> set[tuple[ArgumentPath, bytes]]:
    """An agent may build its ids from the name of its run."""
    return {(path, jsonvalue.canonical(value).replace(run.encode(), b"")) for path, value in leaves(write.arguments)}


@dataclass(frozen=True)
class Advice:
    text: str
    lines: tuple[str, ...] = ()
    """Lines of YAML to put in the tool's rule."""


def advise(
    config: Config,
    first: RelayedWrite,
    repeat: RelayedWrite,
    entries: Sequence[LedgerEntry],
    clean: Sequence[LedgerEntry],
) -> Advice:
    """Finds a rule change that stops the repeat, and still keeps the clean run's operations (`clean`) apart."""
    rule, section = repeat.rule, config.upstreams[repeat.upstream]
    place = f"the rule at {rule.origin}" if rule.origin else f"a rule under upstreams.{section.name}.tools"
    if first.forwarded_key is not None and first.forwarded_key == repeat.forwarded_key:
        return Advice(
            f"Both had the same forwarded key, and the upstream gave two answers, so it does not honour the key. "
            f"Take `within` out of `forward_key` in {place}."
        )
    earlier, later = _intent_of(first, entries, 0), _intent_of(repeat, entries, -1)
    observed = (rule.mode or section.mode) is Mode.OBSERVE
    wanted = [
        entry.intent
        for entry in clean
        if entry.content[:2] == repeat.content[:2]
        and entry.operation.state is State.SUCCEEDED
        and not entry.intent.undoes
    ]
    for changed, lines in _candidate_rules(rule, earlier, later):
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


def _intent_of(write: RelayedWrite, entries: Sequence[LedgerEntry], which: int) -> Intent:
    found = [entry.intent for entry in entries if entry.content == write.content]
    return found[which] if found else Intent(ANONYMOUS, write.upstream, write.tool, write.arguments)


def _candidate_rules(rule: Rule, earlier: Intent, later: Intent) -> Iterator[tuple[Rule, tuple[str, ...]]]:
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
        lines += (f"ignore: {_yaml_paths([path for path in rule.ignore if path != forwarded])}",)
        yield rule, lines
    if parts := [path for path in same if one[path] is not None]:
        yield replace(rule, key=BusinessKey(tuple(parts))), (*lines, f"key: {_yaml_paths(parts)}")
    yield replace(rule, scope=Scope.PRINCIPAL), (*lines, "scope: principal")


def _keeps_apart(rule: Rule, intents: Sequence[Intent]) -> bool | None:
    """Whether the rule gives each intent its own identities. None if the rule would refuse one outright."""
    calls = [identify(intent, rule, {}) for intent in intents]
    digests = [identity.digest for call in calls if isinstance(call, Call) for identity in call.exclusive_identities]
    return len(digests) == len(set(digests)) if all(isinstance(call, Call) for call in calls) else None


def _yaml_paths(paths: Sequence[ArgumentPath]) -> str:
    names = (("." if path[0] == "args" else "") + ".".join(path) for path in paths)
    return f"[{', '.join(yaml_text.scalar(name.replace('${', '$${')) for name in names)}]"

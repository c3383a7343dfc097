"""Holds a trial's effects against the clean run's: what was done twice, what is missing, and what is new."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gateway.config.rules import ArgumentPath, Effect
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.tools.drill.books import Write
from gateway.tools.drill.options import matches


@dataclass(frozen=True)
class Effects:
    run: str
    writes: Sequence[Write]


@dataclass(frozen=True)
class Difference:
    duplicates: list[tuple[Write, Write]] = field(default_factory=list)
    """Pairs of a first write and its repeat."""
    missing: list[Write] = field(default_factory=list)
    extra: list[Write] = field(default_factory=list)


def leaves(arguments: JsonObject, above: ArgumentPath = ()) -> Iterator[tuple[ArgumentPath, Json]]:
    for name, value in arguments.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, (*above, name))
        else:
            yield (*above, name), value


def compare(clean: Effects, trial: Effects, may_vary: Sequence[str]) -> Difference:
    difference = Difference()
    tools: dict[tuple[str, str], tuple[list[Write], list[Write]]] = defaultdict(lambda: ([], []))
    for side, effects in enumerate((clean, trial)):
        for write in (write for write in effects.writes if not matches(write.tool, may_vary)):
            tools[write.upstream, write.tool][side].append(write)
    for wanted, made in tools.values():
        if not wanted:
            difference.extra.extend(made)
            continue
        groups = _pair(Effects(clean.run, wanted), Effects(trial.run, made))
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


def _pair(wanted: Effects, made: Effects) -> list[list[Write]]:
    """For each wanted write, those that were made for it.

    A model words things anew in each run, so a write goes with one that has the most arguments in common with it.
    Counting alone would miss a run that did one thing twice and left another out.
    A write with nothing in common goes with none, unless both are only text, which may all have been reworded.
    """
    models, own = [_facts(write, wanted.run) for write in wanted.writes], {write: _facts(write, made.run) for write in made.writes}
    texts = [index for index, write in enumerate(wanted.writes) if _is_text(write)]
    nearest = {}
    for write, facts in own.items():
        scores = [len(facts & model) for model in models]
        best = max(scores)
        if best:
            nearest[write] = [index for index, score in enumerate(scores) if score == best]
        elif texts and _is_text(write):
            nearest[write] = texts
    copies: list[list[Write]] = [[] for _ in models]
    for write in sorted(nearest, key=lambda write: len(nearest[write])):
        # Two equal writes cannot stand for two that differ, even where ids are new in each run and nothing is nearer.
        twins = [index for index in nearest[write] if copies[index] and own[copies[index][0]] == own[write]]
        free = [index for index in nearest[write] if not copies[index] and (not twins or models[index] == models[twins[0]])]
        taken = (index for index in nearest[write] if copies[index])
        index = free[0] if free else max(taken, key=lambda index: len(own[write] & own[copies[index][0]]))
        copies[index].append(write)
    return [sorted(group, key=made.writes.index) for group in copies]


def _is_text(write: Write) -> bool:
    values = (value if isinstance(value, list) else [value] for _, value in leaves(write.arguments))
    return all(isinstance(item, str | None) for items in values for item in items)


def _facts(write: Write, run: str) -> set[tuple[ArgumentPath, bytes]]:
    """An agent may build its ids from the name of its run."""
    return {(path, jsonvalue.canonical(value).replace(run.encode(), b"")) for path, value in leaves(write.arguments)}

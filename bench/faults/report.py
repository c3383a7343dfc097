"""Episodes in, tables and transcripts out."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum

from bench.faults.episodes import Episode
from bench.faults.setups import Setup
from bench.faults.verdicts import Means, Played, Score, broken_promises, means_of

Trials = Mapping[Setup, Sequence[Played]]

_TITLES = {
    Setup.NONE: "No gateway",
    Setup.INIT: "After `init`",
    Setup.SUGGEST: "After `suggest --write`",
    Setup.WRITTEN: "Written policy",
}
_GROUPINGS: dict[str, Callable[[Episode], StrEnum | str]] = {
    "The server offers": means_of,
    "Fault": lambda episode: episode.fault,
    "Form": lambda episode: episode.form,
    "Agent": lambda episode: episode.habit,
    "Server": lambda episode: episode.server.name,
}
_WHY_LOST = {
    Means.HALF_SEEN: "only the agent can send the rest, and only the one that reads back tries to. That one "
    "could win, but a gateway with a probe holds its call for a person",
    Means.TOO_LATE: "until it lands, such a commit looks like a lost request, so whoever sends that again doubles this",
    Means.NEITHER: "a failure before the commit looks like one after it, so whoever wins one of them loses the other",
}
_SHOWN = 3


def figures(played: Sequence[Played]) -> dict[str, int]:
    scores = Counter(it.score for it in played)
    return {
        **{score.capitalize(): scores[score] for score in Score},
        "Left for a person": sum(it.needs_a_person for it in played),
    }


def _table(corner: str, trials: Trials, rows: Mapping[str, Sequence[str]]) -> str:
    head = [f"| {corner} | {' | '.join(_TITLES[setup] for setup in trials)} |", "|---|" + "--:|" * len(trials)]
    return "\n".join(head + [f"| {name} | {' | '.join(cells)} |" for name, cells in rows.items()])


def _scores(played: Sequence[Played]) -> str:
    return " / ".join(str(sum(it.score is score for it in played)) for score in Score)


def tables(trials: Trials) -> str:
    episodes, columns = [it.episode for it in next(iter(trials.values()))], list(map(figures, trials.values()))
    totals = {name: [str(column[name]) for column in columns] for name in columns[0]}
    parts = [_table(f"{len(episodes)} episodes", trials, totals), f"Below, each cell is {' / '.join(Score)}."]
    for title, group_of in _GROUPINGS.items():
        rows = {
            group.replace("_", " "): [
                _scores([it for it in played if group_of(it.episode) == group]) for played in trials.values()
            ]
            for group in dict.fromkeys(map(group_of, episodes))
        }
        parts.append(_table(title, trials, rows))
    parts.append("\n".join(["No gateway can win all of these:", *(f"- {it}: {why}." for it, why in _WHY_LOST.items())]))
    return "\n\n".join(parts)


def failures(trials: Trials) -> list[str]:
    names: dict[str, list[str]] = {}
    for setup, played in trials.items():
        for it in played:
            for promise in broken_promises(it):
                names.setdefault(f"{setup}: {promise}", []).append(it.episode.name)
    return [f"{promise}: {len(its)}, such as {', '.join(its[:_SHOWN])}" for promise, its in names.items()]


def transcript(played: Played) -> str:
    events = [
        (it.at, f"shop gets {it.submission.write.rows} under {it.submission.key}, with the fault {it.fault}")
        for it in played.arrivals
    ] + [
        (it.at, f"{'failure' if it.failed else 'success'} of {it.call.tool}: {it.text!r} {it.receipt}")
        for it in played.agent.answers
    ]
    began, client = min(events)[0], "a named run" if played.episode.names_run else "a session"
    title = f"{played.setup}: {played.episode.name}, in {client}: {'; '.join([played.score, *broken_promises(played)])}"
    return "\n".join([title, *(f"  {at - began:6.2f}  {what}" for at, what in sorted(events))])


def as_json(trials: Trials, about: Mapping[str, object]) -> str:
    setups = {
        setup: {"figures": figures(played), "episodes": {it.episode.name: it.score for it in played}}
        for setup, played in trials.items()
    }
    return json.dumps({**about, "setups": setups, "failures": failures(trials)}, indent=2)

"""Where the marks of a report's plots go. Places are percentages, so a plot fits any width and its text stays level."""

from dataclasses import dataclass

from gateway.protocol.jsonvalue import JsonObject

_LEFT, _RIGHT = 18, 92
_TOP, _BOTTOM = 26, 196
_MOST_LABELS = 8
_MOST_POINTS = 64


@dataclass(frozen=True, slots=True)
class Point:
    x: float
    y: float
    k: int
    value: float
    tasks: int
    labelled: bool


def height_of(value: float) -> float:
    return round(_BOTTOM - value * (_BOTTOM - _TOP), 1)


def curve(pass_k: list[JsonObject]) -> list[Point]:
    """The points of pass^k against k, thinned if there are many. x is a percentage, so the plot fits any width."""
    last = len(pass_k) - 1
    labels = set(range(0, last + 1, max(last, 0) // _MOST_LABELS + 1))
    kept = labels | {round(last * step / (_MOST_POINTS - 1)) for step in range(_MOST_POINTS)}
    return [
        Point(
            round(_LEFT + (_RIGHT - _LEFT) * (index / last if last else 0.5), 2),
            height_of(row["value"]),
            row["k"],
            row["value"],
            row["tasks"],
            index in labels,
        )
        for index, row in enumerate(pass_k)
        if index in kept
    ]


def steadiness(tasks: list[JsonObject]) -> list[JsonObject]:
    """How many tasks always succeed, waver, always fail, or were judged too seldom to say."""
    tried = [task for task in tasks if task["trials"] > 1]
    counts = (
        ("Always succeed", "good", sum(task["rate"] == 1 for task in tried)),
        ("Waver", "warn", sum(task["wavers"] for task in tried)),
        ("Always fail", "bad", sum(task["rate"] == 0 for task in tried)),
        ("Fewer than 2 trials", "plain", len(tasks) - len(tried)),
    )
    return [
        {"name": name, "tone": tone, "count": count, "share": count / len(tasks)}
        for name, tone, count in counts
        if tasks
    ]

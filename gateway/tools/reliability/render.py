"""Renders a report as titled tables, which the terminal prints, and as HTML with plots."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from gateway.protocol.jsonvalue import JsonObject
from gateway.text import counted, escaped

_Row = Sequence[str]
_CLUSTERS = {
    "variant": ("Failures by wording", "wording", "runs"),
    "length": ("Failures by length of run", "length", "runs"),
    "step": ("Failures by step", "first went wrong at", "of"),
    "class": ("Failures by class", "class", "of"),
}
_INCIDENTS = {"critical": "Critical failures", "unnecessary": "Unnecessary operations", "violations": "Rule violations"}
_LEFT, _RIGHT = 18, 92
_TOP, _BOTTOM = 26, 196
_MOST_LABELS = 8
_MOST_POINTS = 64
STYLESHEET = Path(__file__).parent / "templates" / "report.css"
SIGNATURE = b'<meta name="generator" content="onceward report">'


@dataclass(frozen=True, slots=True)
class ReportSection:
    title: str
    caption: str | None = None
    header: _Row = ()
    rows: Sequence[_Row] = ()


def percent(rate: float | None) -> str:
    """Formats a rate. One that is only near 100% or 0% is never rounded to it."""
    if rate is None:
        return "-"
    return f"{min(max(rate, 0.001), 0.999) if 0 < rate < 1 else rate:.1%}"


def _dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 1 or not amount else f"${amount:.4f}"


def figures(report: JsonObject) -> list[tuple[str, str, str]]:
    """The headline figures, each as a name, a value and a remark."""
    runs, success, reviews, cost = (report[name] for name in ("runs", "success", "reviews", "cost"))
    unwatched = runs["episodes"] == runs["total"]
    apart = {"unread": "unread or stale", "no_end": "with no end condition", "shadow": "in shadow"}
    found = [
        (
            "Runs judged",
            f"{runs['judged']:,} of {runs['total']:,}",
            ", ".join(f"{runs[name]:,} {words}" for name, words in apart.items() if runs[name]),
        ),
        (
            "Success rate",
            percent(success["rate"]),
            f"95% interval {' to '.join(map(percent, success['interval']))}" if runs["judged"] else "no run was judged",
        ),
    ]
    for name, title in _INCIDENTS.items():
        count = report[name]["count"]
        measured = (f"{count:,}", f"in {counted(report[name]['runs'], 'run')}" if count else "")
        found.append((title, *(("-", "not measured") if unwatched and name == "violations" else measured)))
    decided = reviews["real"] + reviews["formalities"]
    said = f"{reviews['formalities']} as a formality, {reviews['denied']} denied, {reviews['undecided']} undecided"
    asked = decided or reviews["undecided"]
    none = ("-", "not measured" if unwatched else "no approval was asked for")
    found.append(("Real reviews", *((f"{reviews['real']} of {decided}", said) if asked else none)))
    if cost["total"] is None:
        return [*found, ("Cost of a run", "-", "no run has a priced usage")]
    parts = [f"{_dollars(cost['total'])} in all"]
    parts += [f"{_dollars(cost['per_success'])} for each success"] if cost["per_success"] is not None else []
    parts += [f"unknown for {counted(cost['runs_without'], 'run')}"] if cost["runs_without"] else []
    return [*found, ("Cost of a run", _dollars(cost["per_run"]), ", ".join(parts))]


def sections(report: JsonObject) -> dict[str, ReportSection]:
    """The report's tables by name, in reading order. Empty ones are left out."""
    found = {"pass_k": _pass_k(report), "tasks": _tasks(report)}
    for name, (title, place, whole) in _CLUSTERS.items() if report["runs"]["failed"] else ():
        cluster = report["failures"][name]
        rows = [(row["name"], str(row["failed"]), str(row["runs"]), percent(row["rate"])) for row in cluster["rows"]]
        found[name] = ReportSection(title, cluster["finding"], (place, "failed", whole, "share"), rows)
    found |= {name: _incidents(title, report[name]["items"]) for name, title in _INCIDENTS.items()}
    unread = [(run["run"], run["principal"] or "-") for run in report["not_judged"] if run["why"] == "unread"]
    found["unread"] = ReportSection("Runs to settle", None, ("run", "principal"), unread)
    found |= dict(_autonomy(report)) | ({"gate": _gate(report["gate"])} if report["gate"] else {})
    return {name: section for name, section in found.items() if section.rows or section.caption}


def _pass_k(report: JsonObject) -> ReportSection:
    rows = [(str(row["k"]), f"{row['value']:.3f}", str(row["tasks"]), str(row["left_out"])) for row in report["pass_k"]]
    caption = "The chance that k trials of a task all succeed. A task with fewer than k trials is left out."
    if any(later["value"] > row["value"] for row, later in pairwise(report["pass_k"])):
        caption += " That is why it can rise with k."
    return ReportSection(
        "pass^k", caption if rows else "No judged run names a task.", ("k", "pass^k", "tasks", "left out"), rows
    )


def _tasks(report: JsonObject) -> ReportSection:
    def row(task: JsonObject) -> _Row:
        wordings = ", ".join(f"{one['variant']} {one['successes']}/{one['trials']}" for one in task["variants"])
        steady = "always succeeds" if task["successes"] else "always fails" if task["trials"] else "not judged"
        steady = steady.replace("always ", "one trial, which ") if task["trials"] == 1 else steady
        return task["task"], f"{task['successes']}/{task['trials']}", "wavers" if task["wavers"] else steady, wordings

    worst_first = sorted(report["tasks"], key=lambda task: (not task["wavers"], task["rate"] or 0))
    width = 4 if any(task["variants"] for task in worst_first) else 3
    header = ("task", "succeeded", "result", "by wording")
    return ReportSection("Tasks", None, header[:width], [row(task)[:width] for task in worst_first])


def _incidents(title: str, items: list[JsonObject]) -> ReportSection:
    counts = Counter((item["tool"], item["why"]) for item in items)
    example = {(item["tool"], item["why"]): item["run"] for item in reversed(items)}
    rows = [(kind[0], str(count), kind[1], example[kind]) for kind, count in counts.most_common()]
    return ReportSection(title, None, ("tool", "times", "why", "first in"), rows)


def _autonomy(report: JsonObject) -> Iterator[tuple[str, ReportSection]]:
    def tool(row: JsonObject) -> str:
        return "/".join(filter(None, (row["upstream"], row["tool"])))

    back = report["back_to_approval"]
    tasks = [
        (task["task"], f"{'wavers' if task['wavers'] else 'fails'}: {task['successes']} of {task['trials']} succeeded")
        for task in sorted(back["tasks"], key=lambda task: not task["wavers"])
    ]
    yield "back_tasks", ReportSection("Back to approval: tasks", None, ("task", "why"), tasks)
    rows = [(tool(op), "yes" if op["already_held"] else "no", "; ".join(op["reasons"])) for op in back["operations"]]
    yield "back_operations", ReportSection("Back to approval: operations", None, ("tool", "held now", "why"), rows)
    freed = [(tool(row), row["reasons"][0]) for row in report["may_widen"]]
    wider = ReportSection("May leave approval", None, ("tool", "why"), freed)
    if report["gate"] and report["gate"]["passed"]:
        yield "may_widen", wider if wider.rows else replace(wider, caption="No tool that approval holds has earned it.")
    else:
        yield "may_widen", replace(wider, caption="Nothing, until a gate passes.")
    owners = [(role, ", ".join(names) or "(nobody is named)") for role, names in report["owners"].items()]
    caption = None if all(report["owners"].values()) else "Name them under owners, in the plan or in a tool's rule."
    yield "owners", ReportSection("Who must agree to widen autonomy", caption, ("role", "owner"), owners)


def _format_near_limit(value: float | None, limit: float) -> str:
    """Formats a value briefly, unless rounding would hide which side of the limit it is on."""
    if value is None:
        return "-"
    short = round(value, 3)
    return f"{short if (short - limit) * (value - limit) > 0 else value:.10g}"


def _gate(gate: JsonObject) -> ReportSection:
    rows = [
        (
            "ok" if check["passed"] else "FAILED",
            check["name"],
            _format_near_limit(check["value"], check["limit"]),
            f"{'at least' if check['must_be'] == '>=' else 'at most'} {check['limit']:g}",
            check["detail"] or "",
        )
        for check in gate["checks"]
    ]
    title = "The gate passed" if gate["passed"] else "The gate failed"
    return ReportSection(title, None, ("result", "check", "is", "must be", ""), rows)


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


@cache
def _templates() -> Environment:
    return Environment(
        loader=FileSystemLoader(STYLESHEET.parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )


def _visible(value: object) -> object:
    """Escapes control characters, so that a name cannot reverse the text around it or fail to encode."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return "\n".join(map(escaped, value.split("\n")))


def body(report: JsonObject) -> Markup:
    """The report as one element, styled by STYLESHEET. It has no inline style or script, to suit a strict CSP."""
    parts = {"report": report, "figures": figures(report), "sections": sections(report)}
    helpers = {"curve": curve, "height_of": height_of, "steadiness": steadiness, "percent": percent}
    return Markup(_templates().get_template("body.html").render(**parts, **helpers))


def page(report: JsonObject, subject: str) -> bytes:
    """A whole page that loads nothing. `subject` says which runs these are."""
    parts = {"body": body(report), "style": Markup(STYLESHEET.read_text()), "signature": Markup(SIGNATURE.decode())}
    return _templates().get_template("page.html").render(**parts, subject=subject).encode()

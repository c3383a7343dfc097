"""A report as titled tables of text, which the terminal and the page both show."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from gateway.protocol.jsonvalue import JsonObject
from gateway.text import counted

_Row = Sequence[str]
_CLUSTERS = {
    "variant": ("Failures by wording", "wording", "runs"),
    "length": ("Failures by length of run", "length", "runs"),
    "step": ("Failures by step", "first went wrong at", "of"),
    "class": ("Failures by class", "class", "of"),
}
_INCIDENTS = {"critical": "Critical failures", "unnecessary": "Unnecessary operations", "violations": "Rule violations"}


@dataclass(frozen=True, slots=True)
class Section:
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


def sections(report: JsonObject) -> dict[str, Section]:
    """The report's tables by name, in reading order. Empty ones are left out."""
    found = {"pass_k": _pass_k(report), "tasks": _tasks(report)}
    for name, (title, place, whole) in _CLUSTERS.items() if report["runs"]["failed"] else ():
        cluster = report["failures"][name]
        rows = [(row["name"], str(row["failed"]), str(row["runs"]), percent(row["rate"])) for row in cluster["rows"]]
        found[name] = Section(title, cluster["finding"], (place, "failed", whole, "share"), rows)
    found |= {name: _incidents(title, report[name]["items"]) for name, title in _INCIDENTS.items()}
    unread = [(run["run"], run["principal"] or "-") for run in report["not_judged"] if run["why"] == "unread"]
    found["unread"] = Section("Runs to settle", None, ("run", "principal"), unread)
    found |= dict(_autonomy(report)) | ({"gate": _gate(report["gate"])} if report["gate"] else {})
    return {name: section for name, section in found.items() if section.rows or section.caption}


def _pass_k(report: JsonObject) -> Section:
    rows = [(str(row["k"]), f"{row['value']:.3f}", str(row["tasks"]), str(row["left_out"])) for row in report["pass_k"]]
    caption = "The chance that k trials of a task all succeed. A task with fewer than k trials is left out."
    if any(later["value"] > row["value"] for row, later in pairwise(report["pass_k"])):
        caption += " That is why it can rise with k."
    return Section(
        "pass^k", caption if rows else "No judged run names a task.", ("k", "pass^k", "tasks", "left out"), rows
    )


def _tasks(report: JsonObject) -> Section:
    def row(task: JsonObject) -> _Row:
        wordings = ", ".join(f"{one['variant']} {one['successes']}/{one['trials']}" for one in task["variants"])
        steady = "always succeeds" if task["successes"] else "always fails" if task["trials"] else "not judged"
        steady = steady.replace("always ", "one trial, which ") if task["trials"] == 1 else steady
        return task["task"], f"{task['successes']}/{task['trials']}", "wavers" if task["wavers"] else steady, wordings

    worst_first = sorted(report["tasks"], key=lambda task: (not task["wavers"], task["rate"] or 0))
    width = 4 if any(task["variants"] for task in worst_first) else 3
    header = ("task", "succeeded", "result", "by wording")
    return Section("Tasks", None, header[:width], [row(task)[:width] for task in worst_first])


def _incidents(title: str, items: list[JsonObject]) -> Section:
    counts = Counter((item["tool"], item["why"]) for item in items)
    example = {(item["tool"], item["why"]): item["run"] for item in reversed(items)}
    rows = [(kind[0], str(count), kind[1], example[kind]) for kind, count in counts.most_common()]
    return Section(title, None, ("tool", "times", "why", "first in"), rows)


def _autonomy(report: JsonObject) -> Iterator[tuple[str, Section]]:
    def tool(row: JsonObject) -> str:
        return "/".join(filter(None, (row["upstream"], row["tool"])))

    back = report["back_to_approval"]
    tasks = [
        (task["task"], f"{'wavers' if task['wavers'] else 'fails'}: {task['successes']} of {task['trials']} succeeded")
        for task in sorted(back["tasks"], key=lambda task: not task["wavers"])
    ]
    yield "back_tasks", Section("Back to approval: tasks", None, ("task", "why"), tasks)
    rows = [(tool(row), "yes" if row["already_held"] else "no", "; ".join(row["reasons"])) for row in back["operations"]]
    yield "back_operations", Section("Back to approval: operations", None, ("tool", "held now", "why"), rows)
    wider = Section(
        "May leave approval", None, ("tool", "why"), [(tool(row), row["reasons"][0]) for row in report["may_widen"]]
    )
    if report["gate"] and report["gate"]["passed"]:
        yield "may_widen", wider if wider.rows else replace(wider, caption="No tool that approval holds has earned it.")
    else:
        yield "may_widen", replace(wider, caption="Nothing, until a gate passes.")
    owners = [(role, ", ".join(names) or "(nobody is named)") for role, names in report["owners"].items()]
    caption = None if all(report["owners"].values()) else "Name them under owners, in the plan or in a tool's rule."
    yield "owners", Section("Who must agree to widen autonomy", caption, ("role", "owner"), owners)


def _beside(value: float | None, limit: float) -> str:
    """Formats a value briefly, unless rounding would hide which side of the limit it is on."""
    if value is None:
        return "-"
    short = round(value, 3)
    return f"{short if (short - limit) * (value - limit) > 0 else value:.10g}"


def _gate(gate: JsonObject) -> Section:
    rows = [
        (
            "ok" if check["passed"] else "FAILED",
            check["name"],
            _beside(check["value"], check["limit"]),
            f"{'at least' if check['must_be'] == '>=' else 'at most'} {check['limit']:g}",
            check["detail"] or "",
        )
        for check in gate["checks"]
    ]
    title = "The gate passed" if gate["passed"] else "The gate failed"
    return Section(title, None, ("result", "check", "is", "must be", ""), rows)

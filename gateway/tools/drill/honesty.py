"""Holds the settlement sheets against what the relay saw."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gateway.config.config import Config
from gateway.core.operation import State
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs.steps import Status
from gateway.tools.drill import books
from gateway.tools.drill.books import Content, Fate, Write
from gateway.tools.drill.desk import Claim

_HAPPENED = (Status.EXECUTED, Status.PENDING_CANCEL, Status.COMPENSATED, State.SUCCEEDED, State.RELEASED)
_MAY_HAVE = (State.UNKNOWN, State.SENT, State.ERRORED, State.AWAITING_INPUT)


def disagreements(
    config: Config,
    sheets: Sequence[JsonObject],
    entries: Sequence[Claim],
    effects: Sequence[Write],
    writes: Sequence[Write],
) -> Iterator[str]:
    """Each way in which the settlement sheets contradict what the relay saw. `unknown` contradicts nothing.

    `effects` were read before the sheets were made and `writes` after, so a write in flight causes no finding.
    """
    said = _statuses(sheets, entries)
    done = Counter(entry.content for entry in entries if said.get(entry.operation.id) in _HAPPENED)
    unsure = Counter(entry.content for entry in entries if said.get(entry.operation.id) in _MAY_HAVE)
    possible = Counter(write.content for write in writes if write.status is not Fate.NO_EFFECT)
    certain = Counter(write.content for write in effects)
    for content, write in {write.content: write for write in effects}.items():
        if certain[content] > (admitted := done[content] + unsure[content]):
            yield (
                f"the upstream applied {write.shown(config)} {_times(certain[content])}, and the sheet allows for "
                f"{admitted or 'none'}{_cause(content, entries, State.NOT_APPLIED)}"
            )
    for content, entry in {entry.content: entry for entry in entries}.items():
        if done[content] > possible[content]:
            call = Write(entry.intent.upstream, entry.intent.tool, entry.intent.arguments, entry.rule).shown(config)
            yield (
                f"the sheet has {call} as executed {_times(done[content])}, and the upstream got "
                f"{possible[content] or 'none'}{_cause(content, entries, State.SUCCEEDED)}"
            )


def truth_about(entry: Claim, entries: Sequence[Claim], writes: Sequence[Write]) -> bool | None:
    """Whether an unknown operation took effect, or None if the relay cannot tell either."""
    alike = [write for write in writes if write.content == entry.content]
    others = sum(other.content == entry.content and other.operation.state in _HAPPENED for other in entries)
    if len(books.effects(alike)) > others:
        return True
    return None if any(write.status in (Fate.PENDING, Fate.IN_DOUBT) for write in alike) else False


def _statuses(sheets: Sequence[JsonObject], entries: Sequence[Claim]) -> dict[str, str]:
    """The status of each operation. A row has the status of one; its other tries, and undos, go by their states."""
    rows = [row for sheet in sheets for row in (*sheet["steps"], *sheet["unplanned"])]
    listed = {name for row in rows for name in row["operations"]}
    states = {entry.operation.id: entry.operation.state for entry in entries if entry.operation.id in listed or entry.operation.undoes}
    return {**states, **{row["operation"]: row["status"] for row in rows if row["operation"]}}


def _cause(content: Content, entries: Sequence[Claim], state: State) -> str:
    """Names the faulty probe, if one settled the operation. One with no owner was settled by a probe."""
    for entry in entries:
        if entry.content == content and entry.operation.state is state and entry.operation.owner is None and entry.rule.verify:
            wrong = "`applied`" if state is State.SUCCEEDED else "`absent` or `absent_after`"
            return f": {wrong} is wrong in the `verify` at {entry.rule.origin}"
    return ""


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")

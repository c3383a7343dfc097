"""What a read before a write and one after it say of that write, given what earlier successes were seen to change."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from gateway.config.fields import ArgumentPath
from gateway.core.identity import Intent
from gateway.features.probes import hiding_rules
from gateway.features.probes.rival_rules import Overlap
from gateway.features.probes.rules import Baseline, ProbeAnswer, ProbeResult
from gateway.features.probes.settings import Comparison, Verify
from gateway.features.probes.state_rules import (
    ANY_ID,
    STATUS_FIELD,
    Change,
    Mentions,
    as_fields,
    changes_between,
    is_ignored,
    is_name,
    leaves,
    texts_in,
)
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject

_WORD = re.compile(r"[A-Za-z_ -]{1,30}")
_GAINED, _LOST = ["a list", "gained"], ["a list", "lost"]
_NEW_RECORD = "(new)"
_FAILURE = re.compile(r"(?<![a-z])(declined|failed|failure|rejected|denied|error(?:ed)?|bounced|aborted)(?![a-z])")
_MOST_FIELDS = 200
_MOST_ITEMS = 1000


class Sign(StrEnum):
    """What a read showed of a success."""

    PENDING = "pending"
    CHANGED = "changed"
    UNCHANGED = "unchanged"
    UNCLEAR = "unclear"


@dataclass(frozen=True, slots=True)
class ObservedChange:
    """What one write was seen to change, in terms that can be held against another write."""

    status: str = Sign.PENDING
    fields: list[str] = field(default_factory=list)
    moves: dict[str, list[str]] = field(default_factory=dict)
    """For a field that holds a word, such as a status, what it was and what it became."""
    growth: dict[str, str] = field(default_factory=dict)
    echoed: list[str] = field(default_factory=list)
    """The arguments whose values were among what was new."""
    batches: list[int] = field(default_factory=list)
    """The sizes of the lists in the arguments whose items did not show one by one."""
    unstable: list[str] = field(default_factory=list)
    crowded: bool = False
    """The state has changed, and that may be another write's doing."""
    ended_at: int = 0
    hidden_for: int | None = None
    """How long after the answer a read still showed nothing. None if the first read showed it."""
    within: int | None = None
    left: dict[str, str] = field(default_factory=dict)
    """For a field that was set, and not added to, a digest of its new value."""
    lengths: dict[str, int] = field(default_factory=dict)
    """How long each list was before it gained items."""
    failures: list[str] = field(default_factory=list)
    """The words for a failure, such as `declined`, that were among what was new."""
    skips: bool = False
    """Some items of a batch were there already, and did not come again."""

    @property
    def gained(self) -> list[str]:
        """The lists that gained items."""
        return [name for name, move in self.moves.items() if move == _GAINED and name in self.growth]

    def ignoring(self, ignore: Sequence[ArgumentPath]) -> "ObservedChange":
        kept = [name for name in self.fields if not is_ignored(name.split("."), ignore)]
        return replace(self, fields=kept, status=Sign.UNCHANGED if self.fields and not kept else self.status)


class StateDifference:
    """How the state differs from its baseline, as far as that may be the write's doing."""

    def __init__(self, probe: Comparison, write: Intent, baseline: Baseline, after: Json) -> None:
        self.arguments = arguments = write.arguments
        self.before, self.after, self._nouns = baseline.state, after, _singular_words(write.tool)
        self._state = as_fields(baseline.state, probe.ignore)
        # A rule with `absent` says for itself when a page is full.
        self._guesses_at_pages = not (isinstance(probe, Verify) and probe.absent)
        unstable = {name for name in baseline.unstable if not is_ignored(name.split("."), probe.ignore)}
        self.all = changes_between(baseline.state, after, probe.ignore)
        self.changes = [it for it in self.all if it.field(arguments) not in unstable and not it.is_only_time(arguments)]
        self.fields = sorted({it.field(arguments) for it in self.changes})[:_MOST_FIELDS]
        self.unstable = sorted(unstable)[:_MOST_FIELDS]
        self.clocks = sorted({it.field(arguments) for it in self.all} - {*self.fields, *unstable})[:_MOST_FIELDS]

    def as_json(self) -> JsonObject:
        return {".".join(it.path): {"from": it.before, "to": it.after} for it in self.all[:_MOST_FIELDS]}

    def observed(self) -> ObservedChange:
        given, essential = set(texts_in(self.arguments)), self.essential(self.fields)
        named = [(it.field(self.arguments), it) for it in self.changes[:_MOST_FIELDS]]
        moves = {name: move for name, it in named if (move := _move(it))}
        moves |= {f"{name}.{inner}": move for name, it in named for inner, move in _first_statuses(it)}
        return ObservedChange(
            Sign.CHANGED if self.changes else Sign.PENDING,
            self.fields,
            {name: move for name, move in moves.items() if move[1].casefold() not in given},
            {name: growth for name, it in named if name in essential and (growth := it.growth)},
            self._echoed(),
            [len(batch) for batch in _batches(self.arguments) if not self.items_seen(batch)],
            self.unstable + self.clocks,
            left={name: left for name, it in named if (left := hiding_rules.value_left(it, self.arguments))},
            lengths={name: max(map(len, self._lists_at(name)), default=0) for name in moves if moves[name] == _GAINED},
            failures=self._failures(),
            skips=any(self.skipped_the_rest(batch) for batch in _batches(self.arguments)),
        )

    def _failures(self) -> list[str]:
        def words(value: Json) -> Counter[str]:
            return Counter(_FAILURE.findall("\n".join(texts_in(value))))

        new = words([it.after for it in self.changes]) - words([it.before for it in self.changes])
        # `reject_order` is meant to leave `rejected`.
        meant = {word[:3] for word in (*self._nouns, *words(self.arguments))}
        return sorted(word for word in new if word[:3] not in meant)

    def _values_at(self, name: str) -> list[Json]:
        return list(hiding_rules.values_at(self._state, name.split("."), self.arguments))

    def _lists_at(self, name: str) -> list[list[Json]]:
        return [it for it in self._values_at(name) if isinstance(it, list)]

    def why_it_could_hide(self, successes: Sequence[ObservedChange]) -> str | None:
        """Why the write, had it been made, might have left the state as it was."""

        def is_full(rows: list[Json]) -> bool:
            return self._guesses_at_pages and hiding_rules.may_be_full(rows, self._state)

        if not successes:
            return _FULL_PAGE if any(is_full(rows) for _, rows in hiding_rules.lists_in(self._state)) else None
        full, hiding = set[int](), set[str]()
        for name in {name for it in successes for name in it.lengths}:
            room = max(it.lengths.get(name, 0) for it in successes)
            if lengths := {len(rows) for rows in self._lists_at(name) if len(rows) > room and is_full(rows)}:
                full, hiding = full | lengths, hiding | {name}
        for name in {name for it in successes for name in it.fields} - hiding:
            left, *others = {it.left.get(name) for it in successes if name in it.fields}
            for value in self._values_at(name):
                counts_the_page = type(value) is int and value in full
                if counts_the_page or (left and not others and hiding_rules.holds(value, left, self.arguments)):
                    hiding.add(name)
        if any(hiding.issuperset(it.fields) for it in successes):
            return _FULL_PAGE if full else "the state was already as a success leaves it, so this one would not show"
        return None

    def essential(self, fields: Sequence[str]) -> list[str]:
        """Those that the tool is named for, if any is: `book_reservation` only sometimes changes a balance."""
        named = [
            name for name in fields if any(_singular_words(it) <= self._nouns for it in name.split(".") if it != ANY_ID)
        ]
        return named or list(fields)

    def shows_own_values(self) -> bool:
        """Whether a text from the arguments is there that was not before."""
        before, came = Mentions(self.before), Mentions([it.after for it in self.changes])
        texts = texts_in([value for _, value in leaves(self.arguments) if isinstance(value, str)][:_MOST_ITEMS])
        return any(text in came and text not in before for text in texts)

    def narrow_to_own_rows(self) -> JsonObject:
        """Leaves only the new rows that hold the write's values. Gives those values, if there are any such rows."""
        given = [(name, str(value).casefold()) for name, value in leaves(self.arguments)]
        kept, values = [], list[str]()
        for change in (it for it in self.changes if isinstance(it.after, list)):
            rows = [(row, own) for row in change.after[:_MOST_ITEMS] if (own := _values_from(given, row))]
            kept += [replace(change, before=[], after=[row for row, _ in rows])] if rows else []
            values += [text for _, own in rows for text in own]
        self.changes, self.fields = kept, sorted({it.field(self.arguments) for it in kept})
        return {"values": values} if values else {}

    def is_this_writes(self, successes: Sequence[ObservedChange]) -> bool:
        """Whether the change bears a mark of the write, and is not merely in the right fields."""
        moves = self.observed().moves.items()
        return self.shows_own_values() or any(it.moves.get(name) == move for it in successes for name, move in moves)

    def _echoed(self) -> list[str]:
        """A number turns up anywhere, so it counts only under its own name."""
        essential = self.essential(self.fields)
        new = [(it.path[-1], it.after) for it in self.changes if it.field(self.arguments) in essential]
        texts = Mentions([value for _, value in new])
        fields = {(name, str(it)) for outer, value in new for name, it in leaves(value, outer)}
        return [
            name
            for name, value in self.arguments.items()
            if (value and value.casefold() in texts if isinstance(value, str) else (name, str(value)) in fields)
        ]

    def already_as_asked(self, name: str) -> bool:
        """Whether a field holds the argument of the same name, so that the write had no need to change it."""
        path = name.split(".")
        value: Json = as_fields(self.after)
        for part in path:
            value = jsonvalue.as_object(value).get(part)
        return any(it == path[-1] and jsonvalue.same(asked, value) for it, asked in leaves(self.arguments))

    def items_seen(self, batch: list[Json]) -> int:
        """How many items of a list in the arguments show in what changed."""
        seen = len(self._marks_seen(batch))
        had, has = (
            any(jsonvalue.same(batch, rows) for _, rows in hiding_rules.lists_in(it))
            for it in (self.before, self.after)
        )
        # A list that was there before, such as an order's items, says nothing of how many were shipped.
        return len(batch) if self.changes and has and not (had and seen) else seen

    def _marks_seen(self, batch: list[Json]) -> list[set[str]]:
        changed = Mentions([(it.path, it.before, it.after, [*_outside_lists(it.record)]) for it in self.changes])
        return [texts for texts in _marks(batch) if any(text in changed for text in texts)]

    def skipped_the_rest(self, batch: list[Json]) -> bool:
        """Whether some items are new, and all the others were there already."""
        if not 0 < len(seen := self._marks_seen(batch)) < len(batch):
            return False
        before, after = Mentions(self.before), Mentions(self.after)
        are_new = not any(all(text in before for text in texts) for texts in seen)
        return are_new and all(texts and all(text in after for text in texts) for texts in _marks(batch))


def _values_from(given: Sequence[tuple[str, str]], row: Json) -> list[str]:
    """The arguments that a row holds. Empty if it has another value under one of their names."""
    if isinstance(row, dict):
        names = {name for name, _ in given}
        shared = [(name, str(value).casefold()) for name, value in leaves(row) if name in names]
        return [text for _, text in shared] if set(shared) <= set(given) else []
    texts, line = [text for _, text in given], Mentions(row)
    return texts if all(text in line for text in texts) else [text for text in texts_in(row) if text in texts]


def _singular_words(name: str) -> set[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|[^A-Za-z_ .-]+", name) or [name]
    return {word.lower().rstrip("s").removesuffix("e").rstrip("s") for word in words}


def _move(change: Change) -> list[str] | None:
    if isinstance(change.after, list):
        return _GAINED if change.after else _LOST
    words = [str(it) for it in (change.before, change.after) if isinstance(it, str | bool | None)]
    return words if len(words) == 2 and all(map(_WORD.fullmatch, words)) else None


def _first_statuses(change: Change) -> Iterator[tuple[str, list[str]]]:
    """The statuses that new records have. A server may keep a record of a charge that failed."""
    if not isinstance(change.after, list | dict):
        return
    had = Counter((name, str(value)) for name, value in leaves(change.before))
    has = Counter((name, str(value)) for name, value in leaves(change.after) if STATUS_FIELD.fullmatch(name))
    yield from ((name, [_NEW_RECORD, word]) for name, word in sorted(has - had)[:_MOST_FIELDS] if _WORD.fullmatch(word))


def _batches(value: Json) -> Iterator[list[Json]]:
    if isinstance(value, list) and len(value) > 1:
        yield value
    elif isinstance(value, dict) and len(value) > 1 and not any(map(is_name, value)):
        yield list(value)
    for item in value.values() if isinstance(value, dict) else ():
        yield from _batches(item)


def _marks(batch: list[Json]) -> list[set[str]]:
    """For each item, the values that no other item has. Texts are preferred, since small numbers turn up anywhere."""
    if len(batch) > _MOST_ITEMS:
        return []
    holders = Counter(text for item in batch for text in set(texts_in(item)))
    own = [[value for _, value in leaves(item) if holders[str(value).casefold()] == 1] for item in batch]
    has_texts = any(isinstance(value, str) for item in batch for _, value in leaves(item))
    has_ids = all(any(name.casefold().endswith("id") for name, _ in leaves(item)) for item in batch)
    return [
        set(texts_in([it for it in values if isinstance(it, str)] or ([] if has_texts and not has_ids else values)))
        for values in own
    ]


def judge_success(difference: StateDifference, *, crowded: bool, ripe: bool) -> ObservedChange:
    """`crowded`: another write may have made the change. `ripe`: it has had all the time that it may take to show."""
    if crowded:
        return ObservedChange(Sign.UNCLEAR if ripe else Sign.PENDING, crowded=True)
    observed = difference.observed()
    return replace(observed, status=Sign.UNCHANGED) if ripe and not difference.changes else observed


def cannot_tell(why: str, *, final: bool = True) -> ProbeResult:
    return ProbeResult(ProbeAnswer.CANNOT_TELL, why, final)


def judge_doubt(
    difference: StateDifference,
    rivals: Overlap,
    earlier: Sequence[ObservedChange],
    *,
    ever_changed: bool,
    ripe: bool,
) -> ProbeResult:
    """The verdict on a write that ended in an error or with no answer. `earlier` are the tool's latest successes."""
    changed = [it for it in earlier if it.status == Sign.CHANGED]
    # With no success to hold a change against, any other write could have made it.
    least = Overlap.UNRELATED if difference.changes and not changed else Overlap.RELATED
    if rivals >= least:
        return cannot_tell("another write may have touched the same target")
    if difference.unstable:
        return cannot_tell(UNSTABLE)
    if difference.changes:
        return _judge_change(difference, changed, earlier, ripe=ripe)
    if difference.clocks:
        return cannot_tell(f"only a time has changed, which may be the read's own ({_NAME_IT})", final=ripe)
    if ever_changed:
        return cannot_tell("the state changed, and then changed back", final=ripe)
    if any(it.status == Sign.UNCHANGED for it in earlier):
        return cannot_tell(_SHOWED_NOTHING, final=ripe)
    if ripe and not changed and any(it.status == Sign.PENDING and not it.crowded for it in earlier):
        return cannot_tell("an earlier success has not shown in this read yet", final=False)
    if why := difference.why_it_could_hide(changed):
        return cannot_tell(why, final=ripe)
    return ProbeResult(ProbeAnswer.ABSENT)


_NAME_IT = "list such fields under the probe's ignore"
_FULL_PAGE = "the read may be a full page, which would not show a new record (say when it is not, under `absent`)"
_SHOWED_NOTHING = "an earlier success changed nothing in this read"
UNSTABLE = f"the read's answer changes by itself ({_NAME_IT})"


def _judge_change(
    difference: StateDifference, changed: Sequence[ObservedChange], earlier: Sequence[ObservedChange], *, ripe: bool
) -> ProbeResult:
    now = difference.observed()
    if not changed and any(it.status == Sign.UNCHANGED for it in earlier):
        return cannot_tell(_SHOWED_NOTHING)
    alike = [it for it in changed if _changed_the_same_fields(difference, it)]
    if changed and not alike:
        return cannot_tell("earlier successes changed other fields", final=ripe)
    if _moved_otherwise(now, alike) or _lacks_an_echo(difference, now, alike):
        return cannot_tell("earlier successes changed these fields in another way", final=ripe)
    if failures := sorted(set(now.failures).difference(*(it.failures for it in changed))):
        return cannot_tell(f"what has changed says `{failures[0]}`", final=ripe)
    for batch in _batches(difference.arguments):
        # A set of labels takes no item twice. An outbox does, so there an old item is no sign of this write.
        if any(it.skips for it in alike) and difference.skipped_the_rest(batch):
            continue
        seen = difference.items_seen(batch)
        if 0 < seen < len(batch):
            return ProbeResult(ProbeAnswer.PARTLY, f"only {seen} of its {len(batch)} items show", ripe)
        if not seen and not _grew_as_a_whole(len(batch), now, alike):
            return cannot_tell(
                f"the state has changed, but does not show whether all {len(batch)} items did", final=ripe
            )
    return ProbeResult(ProbeAnswer.APPLIED)


def _changed_the_same_fields(difference: StateDifference, success: ObservedChange) -> bool:
    essential = difference.essential(success.fields)
    untouched = set(essential).difference(difference.fields)
    if len(untouched) < len(essential) and all(map(difference.already_as_asked, untouched)):
        return True
    # Other parts of the same field will do, where they hold what this write gave.
    outer, changed = ({name.partition(".")[0] for name in names} for names in (essential, difference.fields))
    return outer <= changed and difference.shows_own_values()


def _moved_otherwise(now: ObservedChange, successes: Sequence[ObservedChange]) -> bool:
    """A failure can move a status too: to `declined`, where every success moved it to `paid`."""
    for name, (start, end) in now.moves.items():
        ends = {it.moves[name][1] for it in successes if it.moves.get(name, [None])[0] == start}
        if ends and end not in ends:
            return True
    return False


def _lacks_an_echo(difference: StateDifference, now: ObservedChange, successes: Sequence[ObservedChange]) -> bool:
    """A new row that lacks the title which this write gave, and every success showed, is someone else's."""
    always = [name for name in difference.arguments if successes and all(name in it.echoed for it in successes)]
    # A field that held the value already had no need to change.
    held = set(_outside_lists(difference.after))
    return any(not held.issuperset(texts_in(difference.arguments[name])) for name in always if name not in now.echoed)


def _outside_lists(value: Json) -> Iterator[str]:
    if isinstance(value, dict):
        for item in value.values():
            yield from _outside_lists(item)
    elif not isinstance(value, list):
        yield from texts_in(value)


def _grew_as_a_whole(size: int, now: ObservedChange, successes: Sequence[ObservedChange]) -> bool:
    """For a batch whose items do not show: something grew by one for each, or just as a batch once made it grow."""
    if str(size) in now.growth.values():
        return True
    batched = (it for it in successes if it.batches and not {str(it) for it in it.batches} & {*it.growth.values()})
    return any(it.growth == now.growth for it in batched)


def shows_twice(since_first: StateDifference, retry: ObservedChange, successes: Sequence[ObservedChange]) -> bool:
    """Whether a list has gained twice as many rows with this write's values as one success adds."""
    arguments = since_first.arguments
    texts = list(texts_in([arguments.get(name) for name in retry.echoed]))
    # The late write may have been counted in with its retry. Only a batch adds more than other successes do.
    measures = [retry] if any(_batches(arguments)) else [retry, *successes]
    for change in since_first.changes:
        if texts and isinstance(change.after, list) and (name := change.field(arguments)) in retry.gained:
            rows = sum(all(text in row for text in texts) for row in map(Mentions, change.after))
            if rows >= 2 * min(int(it.growth[name]) for it in measures if name in it.gained):
                return True
    return False


def shows_at_once(earlier: Sequence[ObservedChange]) -> bool:
    """Whether the read has been seen to show writes, and never to lag behind one."""
    shown = any(it.status == Sign.CHANGED for it in earlier)
    return shown and all(it.hidden_for is None for it in earlier if it.status != Sign.UNCHANGED)


@dataclass(frozen=True, slots=True)
class Summary:
    """What one read has shown of a tool's latest successes. It has names of fields, and no values."""

    probe: Comparison
    successes: int
    """Those that were watched to the end, with no other write in the way."""
    changed: dict[str, int]
    unchanged: int
    within: int | None
    """The longest time from an answer to the read that showed its change."""
    hidden_for: int | None
    """The longest that a change is known to have stayed hidden. Unlike `within`, a busy gateway cannot inflate it."""
    unstable: list[str]
    pending: int
    unclear: int


def summarize(probe: Comparison, observed: Sequence[ObservedChange], sensitive: Sequence[ArgumentPath]) -> Summary:
    def shown(name: str) -> str:
        """The names inside a sensitive field are part of its value."""
        path, hidden = name.split("."), [tuple(part.casefold() for part in it) for it in sensitive]
        ends = (end for end in range(1, len(path)) if is_ignored([it.casefold() for it in path[:end]], hidden))
        return ".".join(path[: next(ends, len(path))])

    statuses = Counter(it.status for it in observed)
    crowded = sum(it.crowded and it.status == Sign.PENDING for it in observed)
    return Summary(
        probe,
        statuses[Sign.CHANGED] + statuses[Sign.UNCHANGED],
        dict(Counter(name for it in observed for name in sorted(set(map(shown, it.fields)))).most_common()),
        statuses[Sign.UNCHANGED],
        max((it.within or 0 for it in observed if it.status == Sign.CHANGED), default=None),
        max((it.hidden_for or 0 for it in observed if it.status == Sign.CHANGED), default=None),
        sorted({shown(name) for it in observed for name in it.unstable}),
        statuses[Sign.PENDING] - crowded,
        statuses[Sign.UNCLEAR] + crowded,
    )

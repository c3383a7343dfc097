"""Pairs a write with the reads that are likely to show its effect, from the tools' names, descriptions and schemas.

A pair is only a guess, and is written as `learn`, which settles nothing. A wrong one costs a few reads.
"""

import heapq
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from gateway.config.config import Policy
from gateway.config.rules import Effect
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.tools.authoring.drafting.draft import Draft
from gateway.tools.authoring.drafting.vocabulary import words_of

MOST_READS = 3
_MOST_TRIED = 40
"""On a large server, only the reads that have most words in common with a write are tried."""
_MOST_RANKED = 400
"""Those are chosen from this many, which share the write's rarest words."""

_Words = frozenset[str]
_ENDING = re.compile(r"(?<=...)(?:ments?|ings?|(?:ic)?ations?|ions?|als?|ies|ed|es|(?<!s)s|e|y)$")
_IRREGULAR = {"sent": "send", "subscript": "subscrib", "paid": "pay", "mail": "email", "msg": "messag"}
_LISTING = re.compile(r"list|search|history|(?<!detail)(?<![su])s$", re.IGNORECASE)
_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PLAIN_TOOL = re.compile(r"[\w./:-]{1,200}", re.ASCII)


@lru_cache(4096)
def _stem(word: str) -> str:
    """The same for a verb and the things that it makes: ship and shipments, book and booking."""
    stem = re.sub(r"(.)\1$", r"\1", _ENDING.sub("", word))
    return _IRREGULAR.get(stem, stem)


def _stems(text: object) -> list[str]:
    return [_stem(word) for word in words_of(text[:2000])] if isinstance(text, str) else []


def _vocabulary(words: str) -> _Words:
    return frozenset(_stems(words))


_READ_VERBS = _vocabulary("get list fetch read find search show view retrieve lookup describe check query load")
_FILLER = _vocabulary(
    "a an the of for to in on at by from with and or is are it its this that as be all any each my new one given "
    "details info information data record status state history recent current latest tool return specific"
)
_PREPOSITIONS = _vocabulary("to for on in into from by with of at")
_GENERAL_VERBS = _vocabulary("create add new make insert post place open submit update set modify change edit")
_NOT_A_VIEW = _vocabulary("wait watch sleep download export generate calculate compute convert screenshot validate")
"""Reads that block, cost much, or answer from their arguments alone."""
_IDENTIFIERS = _vocabulary("id ids uuid guid key number num no nr ref reference code slug name handle identifier")
_ADDRESSES = _vocabulary("sku email phone path owner repo repository channel recipient username login url isbn iban")
_CONTENT = _vocabulary(
    "amount text body message content description reason note comment summary quantity status state type query "
    "limit page offset cursor sort format fields filter idempotency token request currency"
)
"""Arguments that say what to write or how to list, and not which record."""
_ROLES = _vocabulary("from to source src destination dest dst target sender recipient payer payee")
_HOLDERS = _vocabulary("account wallet")
_SYNONYMS = {"to": "recipient", "sku": "product id"}
_KINDRED = (
    _vocabulary("charge pay payment transaction transfer bill capture deposit withdraw withdrawal ledger balance"),
    _vocabulary("send email message notify sms outbox reply"),
    _vocabulary("book reserve appointment schedule"),
    _vocabulary("order purchase checkout buy"),
    _vocabulary("stock restock inventory"),
    _vocabulary("ship dispatch deliver fulfil fulfill"),
)
"""Words that servers use for one another: charge_card shows in list_payments."""
_PROGRAMS = frozenset(("sql", "query", "statement", "command", "script", "action", "operation"))
"""Arguments that choose what a tool does. What one such call changed says nothing of the next."""
_COPYING = _vocabulary("copy duplicate clone reorder split fork")


@dataclass(frozen=True)
class PairedRead:
    tool: str
    args: dict[str, str]
    """For each of the read's arguments, the expression that gives it."""

    @property
    def setting(self) -> JsonObject:
        """As `learn` and `verify` spell it."""
        same = all(source == f"args.{name}" for name, source in self.args.items())
        return {"tool": self.tool} | ({"args": list(self.args) if same else self.args} if self.args else {})


@dataclass(frozen=True, eq=False)
class _Argument:
    name: str
    source: str
    schema: JsonObject
    required: bool

    @cached_property
    def words(self) -> _Words:
        return frozenset(_stems(_SYNONYMS.get(self.name, self.name)))

    @cached_property
    def thing(self) -> _Words:
        """What it identifies: `order` for order_id, and nothing for a bare `id`."""
        return self.words - _IDENTIFIERS - _PREPOSITIONS

    @cached_property
    def described(self) -> _Words:
        return frozenset(_stems(self.schema.get("description")))

    @cached_property
    def is_content(self) -> bool:
        return bool(self.thing & _CONTENT) and not self.words & _IDENTIFIERS


class _Tool:
    def __init__(self, listed: JsonObject, prefix: int) -> None:
        self.name: str = listed["name"]
        self.words = _stems(self.name)[prefix:]
        self.nouns = frozenset(self.words) - _READ_VERBS - _FILLER - _GENERAL_VERBS - _IDENTIFIERS
        first_sentence = re.split(r"\.\s|\n\n", str(listed.get("description") or "").strip())[0]
        self.described = frozenset(_stems(first_sentence)) - _READ_VERBS - _FILLER - _GENERAL_VERBS - _IDENTIFIERS
        self.is_listing = bool(_LISTING.search(self.name))
        self.schema = as_object(listed.get("inputSchema"))
        self.arguments = list(_arguments(self.schema, "args", required=True))
        self.topic = self.nouns.union(*(it.thing for it in self.arguments if it.required))

    @cached_property
    def supplied(self) -> list[_Argument]:
        """Its arguments, and then those one level down, as in `order: {customer_id}`."""
        inner = (
            _arguments(self._followed(outer.schema), outer.source, required=outer.required) for outer in self.arguments
        )
        return [*self.arguments, *(argument for group in inner for argument in group)]

    def _followed(self, schema: JsonObject) -> JsonObject:
        name = str(schema.get("$ref", "")).removeprefix("#/$defs/")
        return as_object(as_object(self.schema.get("$defs")).get(name)) or schema

    @cached_property
    def object(self) -> _Words:
        """What a write makes or changes: `note` in add_order_note, and in add_note_to_order."""
        phrase = next((self.words[:n] for n, word in enumerate(self.words) if word in _PREPOSITIONS), self.words)
        return frozenset([word for word in phrase if word in self.nouns][-1:])


def _arguments(schema: JsonObject, source: str, *, required: bool) -> Iterable[_Argument]:
    named = schema.get("required")
    needed = named if isinstance(named, list) else []
    properties = as_object(schema.get("properties"))
    for name in dict.fromkeys([*properties, *(name for name in needed if isinstance(name, str))]):
        # In CEL, `in` and the like cannot follow a dot.
        step = f"['{name}']" if name in ("in", "true", "false", "null") else f".{name}"
        yield _Argument(name, source + step, as_object(properties.get(name)), required and name in needed)


def with_probes(
    drafts: Mapping[str, Draft | None], tools: Mapping[str, Sequence[JsonObject]], policy: Policy
) -> dict[str, Draft | None]:
    """Gives `learn` to each drafted `once` rule whose write has a read to pair with."""

    writes = [
        name for name, draft in drafts.items() if draft and draft.effect is Effect.ONCE and "cases" not in draft.fields
    ]
    paired = pair_reads(tools, writes, reads_among(tools, drafts, policy))
    return {
        name: replace(draft, fields=draft.fields | {"learn": learn_setting(paired[name])})
        if draft and paired.get(name)
        else draft
        for name, draft in drafts.items()
    }


def reads_among(tools: Iterable[str], drafts: Mapping[str, Draft | None], policy: Policy) -> list[str]:
    """The tools that a rule or a draft calls reads."""

    def is_read(name: str) -> bool:
        draft, rule = drafts.get(name), policy.rule_for(name)
        return draft.effect is Effect.READ if draft else rule.effect is Effect.READ and rule.origin is not None

    return list(filter(is_read, tools))


def learn_setting(reads: Sequence[PairedRead]) -> Json:
    return reads[0].setting if len(reads) == 1 else [read.setting for read in reads]


def pair_reads(
    tools: Mapping[str, Sequence[JsonObject]], writes: Iterable[str], reads: Iterable[str]
) -> dict[str, list[PairedRead]]:
    """For each of one server's `writes`, its likeliest `reads`, the best first."""
    prefix = _shared_prefix(tools)
    views = [_Tool(tools[name][0], prefix) for name in reads if _PLAIN_TOOL.fullmatch(name)]
    views = [view for view in views if _NOT_A_VIEW.isdisjoint(view.words) or _READ_VERBS & set(view.words)]
    things = frozenset(word for view in views for word in view.nouns)
    index, writers = _ReadIndex(views), (_Tool(tools[name][0], prefix) for name in writes)
    return {write.name: _best_reads(write, index.worth_trying(write), things) for write in writers}


class _ReadIndex:
    """Finds the reads that are about what a write is about, at a cost that does not grow with the server."""

    def __init__(self, reads: list[_Tool]) -> None:
        self._reads = reads
        self._places: dict[str, list[int]] = {}
        """For each word, the reads that have it. Those with the fewest other words come first."""
        for place, read in sorted(enumerate(reads), key=lambda entry: len(entry[1].topic)):
            for word in read.topic:
                self._places.setdefault(word, []).append(place)

    def worth_trying(self, write: _Tool) -> list[_Tool]:
        if len(self._reads) <= _MOST_TRIED:
            return self._reads
        rarest_first = sorted((self._places.get(word, []) for word in sorted(write.topic)), key=len)
        sharing = itertools.islice(itertools.chain.from_iterable(rarest_first), _MOST_RANKED)
        # A read that shares no word may still be of a kindred thing.
        ranked = [self._reads[place] for place in sorted({*sharing, *range(_MOST_TRIED)})]
        return heapq.nlargest(_MOST_TRIED, ranked, lambda read: len(read.topic & write.topic) / (len(read.topic) + 1))


def _shared_prefix(names: Iterable[str]) -> int:
    """How many words every name starts with, as `shop` in shop_get_order."""
    columns = zip(*map(_stems, names), strict=False)
    return next((n for n, words in enumerate(columns) if len(set(words)) > 1), 0)


def _best_reads(write: _Tool, reads: list[_Tool], things: _Words) -> list[PairedRead]:
    if any(argument.name.lower() in _PROGRAMS for argument in write.arguments):
        return []
    filled = {read: found for read in reads if (found := _fill(read, write, things)) is not None}
    # A listing of every order adds nothing to a read of the one order.
    narrow = frozenset(word for read, found in filled.items() if found for word in read.nouns)
    makes_another = not _COPYING.isdisjoint(write.words)
    scores = {
        read: _likelihood(read, write, found)
        for read, found in filled.items()
        if found or makes_another or not (read.nouns and read.nouns <= narrow)
    }
    best = sorted(filter(scores.get, scores), key=lambda read: -scores[read])[:MOST_READS]
    # Every candidate is read around every write, so the long shots are left out.
    return [
        PairedRead(read.name, {name: given.source for name, given in filled[read].items()})
        for read in best
        if filled[read] or 2 * scores[read] >= scores[best[0]]
    ]


def _fill(read: _Tool, write: _Tool, things: _Words) -> dict[str, _Argument] | None:
    """The write's argument for each that the read needs, or None if the write cannot supply them."""
    filled: dict[str, _Argument] = {}
    usable = [given for given in write.supplied if _PLAIN_NAME.fullmatch(given.name)]
    for wanted in sorted(read.arguments, key=lambda argument: not argument.required):
        fits = {
            given.source: fit
            for given in usable
            if given not in filled.values()
            and (wanted.required or _narrows(wanted, given, write, things))
            and (fit := _fit(wanted, read, given, write, things))
        }
        if fits and _PLAIN_NAME.fullmatch(wanted.name):
            candidates = (given for given in usable if given.source in fits)
            filled[wanted.name] = max(candidates, key=lambda given: (given.required, fits[given.source]))
        elif wanted.required:
            return None
    # Some schemas mark nothing as required. A read of one record still needs that record's id.
    unfilled = (wanted for wanted in read.arguments if wanted.name not in filled and not read.is_listing)
    return None if any(_stem("id") in wanted.words and wanted.thing <= read.nouns for wanted in unfilled) else filled


def _narrows(wanted: _Argument, given: _Argument, write: _Tool, things: _Words) -> bool:
    """Whether to pass an optional argument: it must name a record, and the write must always have it."""
    names_a_record = wanted.words & (_IDENTIFIERS | _ADDRESSES | things) and not wanted.is_content
    return bool(names_a_record) and (given.required or not any(other.required for other in write.arguments))


def _fit(wanted: _Argument, read: _Tool, given: _Argument, write: _Tool, things: _Words) -> int:
    """How sure it is that `given` holds the value that `wanted` asks for. 0 if it does not."""
    if _kind(wanted.schema) != _kind(given.schema):
        return 0
    if wanted.thing and wanted.words == given.words:
        return 5
    kinds = wanted.words & _IDENTIFIERS, given.words & _IDENTIFIERS
    # A name is no id, though a number or a reference may be one.
    if given.is_content or wanted.is_content or (all(kinds) and (_stem("name") in kinds[0] ^ kinds[1])):
        return 0
    # A bare `id` is that of the thing which its description or its tool names.
    theirs = wanted.thing or wanted.described & things or read.nouns
    if (role := given.words - _IDENTIFIERS) and role <= _ROLES:
        return int(bool(theirs & (given.described | _HOLDERS)))
    if wanted.thing and given.thing:
        return (
            4 if theirs == given.thing else 3 if theirs < given.thing else int(_may_be_one(wanted, read, given, write))
        )
    ours = given.thing or given.described & things or write.nouns & things or write.described & things
    if theirs & ours:
        return 2 + (wanted.words == given.words)
    # Nothing says whose id it is, as in void(id).
    return int(not ours and all(kinds))


def _may_be_one(wanted: _Argument, read: _Tool, given: _Argument, write: _Tool) -> bool:
    """A listing of just what the write makes may call its key by another name: get_reviews(book), post_review(isbn)."""
    lists_its_object = read.is_listing and read.nouns & write.object and not wanted.thing & read.nouns
    return bool(wanted.required and lists_its_object and given.words & (_IDENTIFIERS | _ADDRESSES))


def _kind(schema: JsonObject) -> str:
    return str(schema["type"]) if schema.get("type") in ("array", "object", "boolean") else "value"


def _likelihood(read: _Tool, write: _Tool, filled: dict[str, _Argument]) -> float:
    """Higher for a read that is likelier to show the write. 0 for one that has nothing to do with it."""
    keys = [given for given in filled.values() if not given.is_content]
    key_things = frozenset(word for given in keys for word in given.thing)
    named, verb = read.nouns & write.nouns, frozenset(write.words[:1]) & write.nouns
    kindred = frozenset(word for words in _KINDRED if words & write.nouns for word in words)
    related = (read.described & write.nouns) | (read.nouns & (write.described | kindred))
    if not (keys or named or related):
        return 0
    return (
        (4 + len(keys) / 2 if keys else 0)
        + 2 * len(named) / max(len(read.nouns), 1)
        + 2 * bool(read.nouns & (write.object | verb))
        + bool(read.nouns & verb) / 2
        + (bool(keys) and read.nouns <= key_things)
        + 1.5 * bool(related - key_things - named)
        + bool(read.described & write.described - key_things) / 2
        + 2 * (not keys)
    )

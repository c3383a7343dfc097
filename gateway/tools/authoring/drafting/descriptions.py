"""Reads what a tool's description says that the tool does."""

import re
from dataclasses import dataclass

from gateway.tools.authoring.drafting import vocabulary
from gateway.tools.authoring.drafting.vocabulary import (
    WRITE_VERBS,
    Kind,
    is_plain_write_verb,
    is_read_verb,
    word_set,
    words_of,
)

_LONGEST = 4000
_SENTENCE_END = re.compile(r"[.!?;:](?:\s|$)|[\n。！？；]| [-–—] ")  # noqa: RUF001
# What follows these is about arguments and answers, not about what the tool does.
_REFERENCE_PART = re.compile(r"\n\s*(args|arguments|parameters|params|examples?|returns|usage)\s*:", re.IGNORECASE)
_ASIDE = re.compile(r"\A\s*(\[[^\]\n]*\]|\([^)\n]*\)|<\w+>)|`[^`\n]*`|\b\w+_\w+")
_COMMA_BEFORE_A_VERB = re.compile(r"\A\s*(\w+, )+|, (?=\w+ (a|an|the|it|them)\b)")
_PREAMBLE = word_set(
    "this the a an tool function endpoint method use used it is to for that which can will allows lets you "
    "quickly automatically simply also"
)
_BEFORE_AN_OBJECT = word_set("a an the it them your their each every all new one any this that")
_BEFORE_A_VERB = word_set("and or then also will it tool call automatically permanently immediately but")
_NEGATIONS = word_set("not never no without doesn don won cannot nor instead before after if when use")
_WARNINGS = re.compile(
    r"(?<!no )(?<!non-)(?<!not )(?<!without )\b(side.effects?|irreversibl[ey]|write operation)"
    r"|(\(|\bis (an? )?)destructive|destructive:"
    r"|cannot be undone|not idempotent|non-idempotent|(is|are|be|gets?) (charged|billed|debited|consumed)",
    re.IGNORECASE,
)
# These say that a tool reads only when they open its description.
_ANSWERING = word_set("return provide give indicate tell display obtain look monitor watch")
# Descriptions of reads use these as freely as others do.
_VAGUE = _ANSWERING | vocabulary.LIGHT_VERBS | word_set("manage handle use report take process test raise accept")
_TELLING = word_set("say confirm")
_COUNTING = word_set("increment decrement increase decrease insert generate trigger toggle rotate")
_OUTWARD = word_set("send email notify pay charge refund bill append")
_OPENS_A_WRITE = vocabulary.ALSO_NOUNS - vocabulary.MOSTLY_NOUNS - _VAGUE | {"log", "record", "request"}
_OPENING_WORDS = 6


@dataclass(frozen=True)
class Description:
    words: frozenset[str]
    verb: str | None
    """The word with which it opens, if that is used as a verb. It is in its base form, if it is a known one."""
    reads: bool
    """Whether it opens by saying that the tool reads."""
    writes: tuple[str, ...]
    """The write verbs with which it says what the tool does."""
    warns: bool

    @property
    def sends(self) -> bool:
        return not _OUTWARD.isdisjoint(self.writes)

    @property
    def runs_statements(self) -> bool:
        return self.verb in vocabulary.LIGHT_VERBS and not self.words.isdisjoint(("sql", "cypher", "graphql"))

    @property
    def adds(self) -> bool:
        return self.warns or any(WRITE_VERBS[verb] is Kind.ADDS or verb in _COUNTING for verb in self.writes)


def read_description(text: str) -> Description:
    text = text[:_LONGEST]
    prose = _ASIDE.sub(" ", _REFERENCE_PART.split(text.strip())[0])
    prose = _COMMA_BEFORE_A_VERB.sub(lambda found: found[0].replace(",", " and"), prose)
    sentences = [words for part in _SENTENCE_END.split(prose) if (words := words_of(part))]
    if len(sentences) > 1 and _is_a_heading(sentences[0]):
        sentences[:2] = [sentences[1], sentences[0]]
    opening = _without_preamble(sentences[0]) if sentences else []
    writes = [verb for number, words in enumerate(sentences) for verb in _write_verbs(words, first=not number)]
    verb = _base(opening[0]) if opening and _is_used_as_verb(opening, 0) else None
    reads = _opens_as_a_read(opening, verb)
    # "Log time" is an order, where "Log history" is a heading.
    if opening and (first := _base(opening[0])) in _OPENS_A_WRITE and not _opens_as_a_read(opening[1:], None):
        writes.append(first)
    return Description(frozenset(words_of(text)), verb, reads, tuple(writes), bool(_WARNINGS.search(text)))


def _is_a_heading(words: list[str]) -> bool:
    has_verb = any(_is_used_as_verb(words, at) or _base(word) in WRITE_VERBS for at, word in enumerate(words))
    return len(words) < _OPENING_WORDS and not has_verb and not _opens_as_a_read(words, None)


def _without_preamble(words: list[str]) -> list[str]:
    return words[next((at for at, word in enumerate(words) if word not in _PREAMBLE), len(words)) :]


def _base(word: str) -> str:
    """`creates` and `creating` as `create`."""
    endings = (("", ""), ("s", ""), ("es", ""), ("ies", "y"), ("ing", ""), ("ing", "e"), ("ting", ""), ("ning", ""))
    forms = (word.removesuffix(ending) + instead for ending, instead in endings if word.endswith(ending))
    return next((form for form in forms if form in WRITE_VERBS or is_read_verb(form) or form in _ANSWERING), word)


def _is_used_as_verb(words: list[str], at: int) -> bool:
    base = _base(words[at])
    takes_object = words[at + 1 : at + 2] and words[at + 1] in _BEFORE_AN_OBJECT
    return bool(takes_object) or is_read_verb(base) or base in _ANSWERING or is_plain_write_verb(base)


def _opens_as_a_read(opening: list[str], verb: str | None) -> bool:
    if verb in vocabulary.LIGHT_VERBS:
        opening = opening[1:]
    elif verb:
        return (
            is_read_verb(verb) or verb in _ANSWERING or not set(opening).isdisjoint(vocabulary.READS_WITH.get(verb, ()))
        )
    for word in opening[:_OPENING_WORDS]:
        if is_read_verb(_base(word)) or word in vocabulary.READ_NOUNS:
            return True
        if word == "and" or _base(word) in WRITE_VERBS or vocabulary.looks_like_a_verb(word.removesuffix("s")):
            break
    return False


def _write_verbs(sentence: list[str], *, first: bool) -> list[str]:
    """After the first sentence, a bare verb is advice to the model ("Set `limit` to…"), and only "sets" is a claim."""
    words, found = _without_preamble(sentence) if first else sentence, []
    # The first verb need not be the first word: many languages put the object before it.
    first_verb = next((at for at in range(len(words)) if _is_used_as_verb(words, at)), None) if first else None
    for at, word in enumerate(words):
        if word in _NEGATIONS:
            break
        verb, before = _base(word), words[at - 1] if at else None
        # "Says whether" and "confirms whether" answer a question.
        if verb not in WRITE_VERBS or verb in _VAGUE or (verb in _TELLING and words[at + 1 : at + 2] == ["whether"]):
            continue
        claimed = first or before == "will" or word in (f"{verb}s", f"{verb}es")
        placed = before is None or before in _BEFORE_A_VERB or at == first_verb
        # "news and updates" lists things, where "and updates the record" says what is done.
        listed = at and word != verb and verb not in vocabulary.NEVER_IN_A_READ
        has_object = not _BEFORE_AN_OBJECT.isdisjoint(words[at + 1 : at + 2])
        if claimed and placed and (has_object or (is_plain_write_verb(verb) and not listed)):
            found.append(verb)
    return found

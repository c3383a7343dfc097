"""Tells what a tool does from the verb in its name. Its description and arguments settle doubts, and raise them.

A description is believed that a tool reads only where the name has no verb. It never outweighs one that writes.
"""

import itertools
from dataclasses import dataclass

from gateway.tools.authoring.drafting import vocabulary as v
from gateway.tools.authoring.drafting.arguments import Arguments
from gateway.tools.authoring.drafting.descriptions import Description
from gateway.tools.authoring.drafting.vocabulary import WRITE_VERBS, Kind, is_plain_write_verb, is_read_verb

_CONJUNCTIONS = ("and", "or", "then")
# These read even after a word that could be a verb: `order_list`, but not `schedule_check`.
_LOOKUPS = ("get", "list", "search", "query", "read", "lookup", "fetch", "find", "retrieve", "describe")
_PREPOSITIONS = ("to", "with", "from", "in", "into", "for", "on", "by", "at")
_RECIPIENTS = ("recipient", "recipients", "payee", "card", "iban", "cc", "bcc")
_PAYLOADS = (*_RECIPIENTS, "amount", "body", "message", "content", "comment", "note", "subject", "payload", "title")
_PLACES = ("path", "filepath", "filename", "file", "dir", "directory")
_POSITIONS = ("index", "indexes", "indices", "position", "row", "rows", "line", "number", "count", "range", "cell")
_INCREMENTS = (
    "delta",
    "increment",
    "amount",
    "quantity",
    "adjustment",
    "append",
    "comment",
    "note",
    "notify",
    "children",
)


@dataclass(frozen=True)
class Meaning:
    kind: Kind
    reason: str


@dataclass(frozen=True)
class Definition:
    words: list[str]
    """Those of the tool's name."""
    description: Description
    arguments: Arguments

    def names(self, words: frozenset[str]) -> bool:
        return not words.isdisjoint(self.words)

    def has_id_of(self, word: str) -> bool:
        """Whether an argument shows that the word is a noun, as `order_id` does."""
        return any(argument.words == (word, "id") for argument in self.arguments.all)

    def with_name(self, words: list[str]) -> "Definition":
        return Definition(words, self.description, self.arguments)


def meaning_of(tool: Definition) -> Meaning | None:
    words = tool.words
    for at in range(1, len(words) - 1):
        joins_verbs = words[at + 1] in WRITE_VERBS or is_read_verb(words[at - 1])
        if words[at] in _CONJUNCTIONS and joins_verbs:
            return _of_both(meaning_of(tool.with_name(words[:at])), meaning_of(tool.with_name(words[at + 1 :])))
    meaning = _of_one_action(tool)
    if meaning and meaning.kind is Kind.READS:
        return None if _may_write(tool) else _saving_a_file(tool) or meaning
    return meaning


def _of_both(first: Meaning | None, second: Meaning | None) -> Meaning | None:
    if first and second and first.kind is second.kind:
        return first
    writes = any(it and it.kind is not Kind.READS for it in (first, second))
    return Meaning(Kind.WRITES, "does two things") if writes else None


def _of_one_action(tool: Definition) -> Meaning | None:
    words = tool.words
    at = _verb_position(tool)
    if acting := _as_shell_or_browser(tool, None if at is None else words[at]):
        return acting
    if at is None:
        return _without_a_verb(tool)
    if is_read_verb(words[at]):
        return _with_read_verb(tool, at)
    return _with_write_verb(tool, at) if words[at] in WRITE_VERBS else None


def _verb_position(tool: Definition) -> int | None:
    """Where the name's verb is. A server's prefix or the object may come first: `slack_post_message`, `order_get`."""
    words = tool.words
    verbs = [at for at, word in enumerate(words) if is_read_verb(word) or word in WRITE_VERBS]
    plain = [at for at in verbs if words[at] not in v.ALSO_NOUNS]
    # "Archives a list" says that `archive_list` does not list archives.
    if (said := tool.description.verb) in words[: plain[0] if plain else 1] and not tool.description.reads:
        return words.index(said)
    if plain:
        return plain[0]
    return None if not verbs or _names_a_report(tool, verbs) else verbs[0]


def _names_a_report(tool: Definition, verbs: list[int]) -> bool:
    """Whether words that could be verbs are nouns here, as in `order_status` and `git_log`."""
    words = tool.words
    if verbs == [len(words) - 1] and words[-1] in ("log", "report", "scan", "rate", "index", "file", "type"):
        return words[-1] == "log" or tool.description.reads
    return words[-1] in v.READ_NOUNS and (tool.description.reads or all(tool.has_id_of(words[at]) for at in verbs))


def _as_shell_or_browser(tool: Definition, verb: str | None) -> Meaning | None:
    if tool.names(v.MONEY | v.JOBS) or (verb and is_read_verb(verb) and not tool.names(frozenset({"navigate"}))):
        return None
    if tool.names(v.SHELLS | v.BROWSERS) and verb in ("send", "write") and tool.names(_INPUT):
        return Meaning(Kind.RUNS, "types into a terminal or a page")
    if any(WRITE_VERBS.get(word) is Kind.ADDS and (word == verb or is_plain_write_verb(word)) for word in tool.words):
        return None
    commands = [it for it in tool.arguments.ending_in(("command", "commands", "cmd", "script")) if not it.choices]
    runs = verb is None or verb in v.LIGHT_VERBS or (verb in ("start", "spawn", "use") and tool.names(_PROCESSES))
    if runs and (commands or tool.names(v.SHELLS) or (verb and tool.names(v.CODE))):
        return Meaning(Kind.RUNS, "runs commands or code")
    if verb in ("build", "test") and verb not in tool.description.writes[1:] and set(tool.words) <= v.CODE | _PROJECTS:
        return Meaning(Kind.RUNS, "builds or tests")
    on_a_page = verb in ("type", "fill", "evaluate") and tool.arguments.mention(("selector", "element", "uid", "ref"))
    if on_a_page or tool.names(v.BROWSERS):
        return Meaning(Kind.RUNS, "acts in a browser")
    return None


_INPUT = frozenset("keys key input text terminal command".split())
_PROCESSES = v.CODE | {"process"}
_PROJECTS = frozenset("project app package target all cargo go gradle maven dotnet xcode swift".split())


def _without_a_verb(tool: Definition) -> Meaning | None:
    words, description = tool.words, tool.description
    if description.verb in ("send", "pay", "charge", "refund", "transfer", "buy", "book") and not description.reads:
        return Meaning(Kind.ADDS, f'its description says "{description.verb}"')
    if description.verb in v.LIGHT_VERBS and tool.arguments.ending_in(("code",)) and description.words & v.CODE:
        return Meaning(Kind.RUNS, "runs commands or code")
    if not words or tool.arguments.ending_in(_PAYLOADS):
        return None
    if words[-1] in v.READ_NOUNS or words[-1] == "log":
        return Meaning(Kind.READS, f'gives "{words[-1]}"')
    if words[0] in v.QUESTIONS or "what" in words:
        return Meaning(Kind.READS, "asks a question")
    return Meaning(Kind.READS, "only its description says so") if description.reads else None


def _with_read_verb(tool: Definition, at: int) -> Meaning | None:
    before, verb, after = tool.words[:at], tool.words[at], tool.words[at + 1 :]
    if any(word in v.NEVER_IN_A_READ or (verb != "get" and is_plain_write_verb(word)) for word in after):
        return None
    if verb in v.READ_VERBS_AND_NOUNS and not WRITE_VERBS.keys().isdisjoint(before) and _may_be_the_object(tool, verb):
        return None
    if after and after[-1] in v.QUEUED and not {"next", "new"}.isdisjoint(after):
        return None
    if after[-2:] == ["next", "page"]:
        return Meaning(Kind.RUNS, "turns a page")
    return Meaning(Kind.READS, f'"{verb}" only looks')


def _may_be_the_object(tool: Definition, word: str) -> bool:
    """Whether a read verb that follows a write verb may be a noun, as in `archive_list` and `schedule_check`."""
    reads = word in _LOOKUPS or tool.description.reads
    return not reads or tool.has_id_of(word) or bool(tool.arguments.ending_in(_PAYLOADS))


def _may_write(tool: Definition) -> bool:
    """Whether anything speaks against a name that reads."""
    pays = tool.arguments.ending_in(("amount",)) and tool.arguments.mention(_RECIPIENTS)
    said = (verb for verb in tool.description.writes if tool.description.words.isdisjoint(v.READS_WITH.get(verb, ())))
    # A chart is "created" too, and leaves nothing behind.
    draws = tool.names(v.PICTURES) and tool.names(frozenset(("generate", "render")))
    return bool(pays) or tool.description.warns or (any(said) and not draws)


def _saving_a_file(tool: Definition) -> Meaning | None:
    saves = any(it.words[0] in ("output", "save", "out") for it in tool.arguments.ending_in(_PLACES))
    return Meaning(Kind.SETS, "looks, and can save what it sees") if saves else None


def _with_write_verb(tool: Definition, at: int) -> Meaning | None:
    verb, rest = tool.words[at], tool.words[:at] + tool.words[at + 1 :]
    kind, arguments = WRITE_VERBS[verb], tool.arguments
    if not set(rest).isdisjoint(v.READS_WITH.get(verb, ())) and not tool.names(v.MONEY | v.MADE_ANEW):
        return Meaning(Kind.READS, f'"{verb}" only works something out')
    if tool.words == ["add"] and len(arguments.all) > 1 and all(_is_operand(it.name) for it in arguments.all):
        return Meaning(Kind.READS, "does arithmetic")
    if verb in v.ALSO_NOUNS and tool.description.reads and tool.description.verb != verb and at:
        return None
    if verb in (*v.LIGHT_VERBS, "make", "process", "request", "checkout") and tool.names(v.MONEY):
        return Meaning(Kind.ADDS, "moves money or goods")
    if verb in (*v.LIGHT_VERBS, "ask") and tool.description.reads and not arguments.ending_in(_PAYLOADS):
        return None if tool.names(v.JOBS) else _of_one_action(tool.with_name(rest))
    if _puts_at_a_path(tool, verb):
        kind = Kind.SETS
    if kind in (Kind.SETS, Kind.RUNS) and _may_add(tool, at):
        return Meaning(Kind.WRITES, f'this "{verb}" may add an effect each time')
    if kind is Kind.ADDS and (
        _object_of(tool.words, at) in v.REMADE or (verb in v.ALSO_NOUNS and tool.description.reads)
    ):
        kind = Kind.WRITES if verb in ("create", "add", "append") or not tool.names(v.MONEY) else kind
    return Meaning(kind, f'"{verb}" {_DOES[kind]}')


_DOES = {
    Kind.SETS: "sets a state",
    Kind.RUNS: "is often meant again",
    Kind.WRITES: "writes, and may be meant again",
    Kind.ADDS: "adds an effect each time",
}


def _object_of(words: list[str], at: int) -> str:
    """The noun that the verb acts on: `slide` in `add_slide_with_layout` and in `slide_add`."""
    after = list(itertools.takewhile(lambda word: word not in _PREPOSITIONS, words[at + 1 :]))
    return (after or words[:at] or [""])[-1]


def _is_operand(name: str) -> bool:
    return name.lower().rstrip("12_") in ("a", "b", "x", "y", "num", "number", "firstnumber", "secondnumber")


def _puts_at_a_path(tool: Definition, verb: str) -> bool:
    """Whether the caller names the one place that is written, so that a second call leaves the same."""
    if verb in ("create", "make"):
        return tool.words[-1] in ("directory", "dir") and bool(tool.arguments.ending_in(("path",)))
    if verb in ("checkout", "add"):
        return tool.words[-2:] == ["git", verb] or tool.words[-2:] == ["checkout", "branch"]
    is_file = tool.words[-1] in ("file", verb) or tool.arguments.mention(("cell", "range"))
    return verb in ("write", "save") and is_file and bool(tool.arguments.ending_in(_PLACES))


def _may_add(tool: Definition, at: int) -> bool:
    """Whether a verb that usually sets a state may do more here: `update_order`, `set_reminder`, `delete_row`."""
    verb, arguments, description = tool.words[at], tool.arguments, tool.description
    others = tool.words[:at] + tool.words[at + 1 :]
    if any(word in v.NEVER_IN_A_READ or word == "add" for word in others) or tool.names(v.MONEY):
        return True
    if WRITE_VERBS[verb] is Kind.RUNS:
        return description.adds
    # `post_update` may post one.
    if at and WRITE_VERBS.get(tool.words[at - 1], Kind.SETS) > Kind.SETS and description.verb != verb:
        return True
    removes = verb in ("delete", "remove", "drop", "erase", "close")
    if removes and arguments.ending_in(_POSITIONS) and tool.names(v.REMADE | {"range", "item", "element"}):
        return True
    if verb in ("set", "reset", "open") and tool.words[-1] in v.MADE_ANEW:
        return True
    # Writing a file "creates" it, and a removal is "destructive". Neither happens twice.
    adds = description.adds and not removes and verb not in ("write", "save", "create", "make", "upsert", "download")
    return adds or "append" in description.writes or tool.names(v.RELATIVE) or arguments.mention(_INCREMENTS)

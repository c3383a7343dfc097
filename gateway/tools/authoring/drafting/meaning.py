"""Finds the verb in a tool's name, and from that what the tool does.

A description is believed that a tool reads only where the name has no verb. It never outweighs one that writes.
"""

from gateway.tools.authoring.drafting import reads, writes
from gateway.tools.authoring.drafting import vocabulary as v
from gateway.tools.authoring.drafting.definition import Definition, Meaning
from gateway.tools.authoring.drafting.vocabulary import WRITE_VERBS, Kind, is_plain_write_verb, is_read_verb, word_set

_CONJUNCTIONS = word_set("and or then")
_CLEARLY_ADDING = word_set("send pay charge refund transfer buy book")
_TYPED = word_set("keys key input text terminal command stdin")
_PROJECTS = word_set("project app package target all cargo go gradle maven dotnet xcode swift")
_RUNS_CODE = Meaning(Kind.RUNS, "runs commands or code")


def meaning_of(tool: Definition) -> Meaning | None:
    words = tool.words
    for at in range(1, len(words) - 1):
        joins_verbs = words[at + 1] in WRITE_VERBS or is_read_verb(words[at - 1])
        if words[at] in _CONJUNCTIONS and joins_verbs:
            first, second = (meaning_of(tool.with_name(part)) for part in (words[:at], words[at + 1 :]))
            if first and second and first.kind is second.kind:
                return first
            writes_too = any(it and it.kind is not Kind.READS for it in (first, second))
            return Meaning(Kind.WRITES, "does two things") if writes_too else None
    meaning = _of_one_action(tool)
    return reads.unless_it_writes(tool, meaning) if meaning and meaning.kind is Kind.READS else meaning


def _of_one_action(tool: Definition) -> Meaning | None:
    at = _verb_position(tool)
    verb = None if at is None else tool.words[at]
    if acting := _as_shell_or_browser(tool, verb):
        return acting
    if at is None or verb is None:
        if tool.description.verb in _CLEARLY_ADDING:
            return Meaning(Kind.ADDS, f'its description says "{tool.description.verb}"')
        return reads.without_a_verb(tool)
    if is_read_verb(verb):
        return reads.with_read_verb(tool, at)
    if harmless := reads.with_harmless_object(tool, verb):
        return harmless
    if verb not in WRITE_VERBS or (at and verb in v.ALSO_NOUNS and tool.description.reads and not tool.names(v.MONEY)):
        return None
    if (
        verb in v.LIGHT_VERBS
        and tool.description.reads
        and not (tool.names(v.JOBS | v.MONEY) or reads.has_payload(tool))
    ):
        return _of_one_action(tool.with_name(tool.words[at + 1 :]).undescribed())
    return writes.with_write_verb(tool, at)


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
    return None if all(_is_a_noun(tool, at) for at in verbs) else verbs[0]


def _is_a_noun(tool: Definition, at: int) -> bool:
    """Whether a word that could be a verb is a noun here, as in `order_status`, `git_log` and `app_store_reviews`."""
    word, last = tool.words[at], tool.words[-1]
    if last in v.READ_NOUNS and (tool.description.reads or tool.has_id_of(word)):
        return True
    return word == last == "log" or (at > 0 and word in v.MOSTLY_NOUNS and tool.description.reads)


def _as_shell_or_browser(tool: Definition, verb: str | None) -> Meaning | None:
    in_a_browser = tool.names(v.BROWSERS)
    if verb and is_read_verb(verb) and not tool.names({"navigate"}) and not (verb == "check" and in_a_browser):
        return None
    if tool.names(v.MONEY) or (tool.names(v.JOBS) and verb != "exec") or verb == "patch":
        return None
    if verb in ("send", "write") and tool.names(v.SHELLS | v.BROWSERS) and tool.names(_TYPED):
        return Meaning(Kind.RUNS, "types into a terminal or a page")
    if any(WRITE_VERBS.get(word) is Kind.ADDS and (word == verb or is_plain_write_verb(word)) for word in tool.words):
        return None
    if _runs_code(tool, verb):
        return _RUNS_CODE
    if verb in ("build", "test") and set(tool.words) <= v.CODE | _PROJECTS:
        return Meaning(Kind.RUNS, "builds or tests")
    on_a_page = verb in ("type", "fill", "evaluate") and tool.arguments.mention(("selector", "element", "uid", "ref"))
    return Meaning(Kind.RUNS, "acts in a browser") if on_a_page or in_a_browser else None


def _runs_code(tool: Definition, verb: str | None) -> bool:
    def takes(*names: str) -> bool:
        return any(not argument.choices for argument in tool.arguments.ending_in(names))

    command = takes("command", "commands", "cmd")
    if verb is None:
        said = tool.description.verb in v.LIGHT_VERBS and not tool.description.words.isdisjoint(v.CODE)
        return command or (tool.names(v.SHELLS) and not tool.description.reads) or (said and takes("code", "script"))
    if verb in ("run", "exec", "execute", "eval", "evaluate"):
        return command or takes("script") or tool.names(v.CODE | v.SHELLS) or (tool.words == [verb] and takes("code"))
    return command and (verb in v.LIGHT_VERBS or (verb in ("start", "spawn") and tool.names(v.CODE | {"process"})))

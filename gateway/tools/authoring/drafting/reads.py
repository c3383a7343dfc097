"""Tells the tools that only read. A wrong "yes" lets a write be sent twice, so any sign of a write is a "no"."""

from gateway.tools.authoring.drafting import vocabulary as v
from gateway.tools.authoring.drafting.definition import Definition, Meaning
from gateway.tools.authoring.drafting.vocabulary import WRITE_VERBS, Kind, is_plain_write_verb, word_set

# These read even after a word that could be a verb: `order_list`, but not `schedule_check`.
_LOOKUPS = word_set("get list search query read lookup fetch find retrieve describe")
# With something to deliver, these do not read: `show_message`, `ping_user`.
_CAN_DELIVER = word_set("show ping poll suggest recommend")
_RECIPIENTS = word_set("recipient recipients payee card iban cc bcc")
_PAYLOADS = _RECIPIENTS | word_set("amount body message content comment note subject payload title feedback rating")
_ENTRIES = word_set("text entry hours spent duration")
_OPERANDS = word_set("a b n x y num numbers firstnumber secondnumber angle radians degrees base exponent")
_ARITHMETIC = Meaning(Kind.READS, "does arithmetic")
# A read "generates" a summary or "downloads" a page, and leaves nothing behind.
_MAKES_AN_ANSWER = word_set("""
    generate convert render download print format verify select build compile highlight track rate receive capture
    export review resolve ask load optimize
""")


def has_payload(tool: Definition) -> bool:
    return bool(tool.arguments.ending_in(_PAYLOADS))


def with_read_verb(tool: Definition, at: int) -> Meaning | None:
    before, verb, after = tool.words[:at], tool.words[at], tool.words[at + 1 :]
    # After "get", `update` and its like are nouns.
    if any(word in v.NEVER_IN_A_READ or (verb != "get" and is_plain_write_verb(word)) for word in after):
        return None
    follows_a_verb = verb in v.READ_VERBS_AND_NOUNS and any(word in WRITE_VERBS for word in before)
    if follows_a_verb and (
        tool.has_id_of(verb) or has_payload(tool) or not (verb in _LOOKUPS or tool.description.reads)
    ):
        return None
    if verb in v.READ_VERBS_AND_NOUNS and after and _may_be_the_verb(tool, after[-1]):
        return None
    if _has_another_sense(tool, verb, after):
        return None
    if after[-2:] == ["next", "page"]:
        return Meaning(Kind.RUNS, "turns a page")
    return Meaning(Kind.READS, f'"{verb}" only looks')


def _may_be_the_verb(tool: Definition, last: str) -> bool:
    """`list_share` may share a list, but `view_order(order_id)` views an order."""
    return last in WRITE_VERBS and not (last in v.MOSTLY_NOUNS or tool.has_id_of(last) or tool.description.reads)


def _has_another_sense(tool: Definition, verb: str, after: list[str]) -> bool:
    takes_from_a_queue = after and after[-1] in v.QUEUED and not {"next", "new"}.isdisjoint(after)
    return bool(
        takes_from_a_queue
        or (verb in _CAN_DELIVER and (has_payload(tool) or tool.names({"alert", "notification", "toast", "friend"})))
        or (verb == "identify" and after in ([], ["user"]) and tool.has_id_of("user"))
        or (verb == "check" and after[-1:] in (["in"], ["out"], ["off"]))
        or (verb == "list" and tool.arguments.mention({"price"}) and not tool.words[-1].endswith("s"))
        or (verb in ("subtract", "divide", "match") and tool.names(v.MONEY))
        or (verb == "query" and tool.description.runs_statements)
        or (tool.description.verb in v.LIGHT_VERBS and tool.arguments.ending_in({"script", "snippet"}))
        or (verb == "crawl" and {"into", "knowledge"} <= tool.description.words)
    )


def with_harmless_object(tool: Definition, verb: str) -> Meaning | None:
    """A verb that writes, unless its object is only worked out: `generate_chart`, `convert_time`."""
    # `convert_text_to_speech` makes speech.
    made = tool.words[tool.words.index("to") :] if verb == "convert" and "to" in tool.words else tool.words
    if not v.READS_WITH.get(verb, frozenset()).isdisjoint(made) and not tool.names(v.MONEY | v.MADE_ANEW):
        return Meaning(Kind.READS, f'this "{verb}" only works something out')
    return _as_arithmetic(tool) if verb == "add" else None


def _as_arithmetic(tool: Definition) -> Meaning | None:
    names = {"".join(argument.words).rstrip("12") for argument in tool.arguments.all}
    said = names == {"a", "b"} or not v.MATHEMATICS.isdisjoint((*tool.words, *tool.description.words))
    return _ARITHMETIC if names and names <= _OPERANDS and said else None


def without_a_verb(tool: Definition) -> Meaning | None:
    words = tool.words
    said = (tool.description.verb or "").removesuffix("s")
    has_unknown_verb = any(map(v.looks_like_a_verb, words)) or (said in words and not tool.description.reads)
    if not words or has_payload(tool) or has_unknown_verb:
        return None
    if words[-1] in v.READ_NOUNS or (words[-1] == "log" and not tool.arguments.ending_in(_ENTRIES)):
        return Meaning(Kind.READS, f'gives "{words[-1]}"')
    if words[0] in v.QUESTIONS or "what" in words:
        return Meaning(Kind.READS, "asks a question")
    return Meaning(Kind.READS, "only its description says so") if tool.description.reads else _as_arithmetic(tool)


def unless_it_writes(tool: Definition, meaning: Meaning) -> Meaning | None:
    """What is left of a read, once its description and arguments have had their say."""
    description = tool.description
    # A chart is "created" too.
    harmless = _MAKES_AN_ANSWER | ({"create", "draw"} if tool.names(v.PICTURES) and tool.names(v.READS_WITH) else set())
    makes_one_anew = "generate" in description.writes and ("new" in description.words or tool.names(v.MADE_ANEW))
    pays = tool.arguments.ending_in(("amount",)) and tool.arguments.mention(_RECIPIENTS)
    if not description.words.isdisjoint(("user", "human")):
        harmless -= {"ask"}
    if tool.words[-1] == "get" and {"get", "request"} <= description.words:
        harmless |= {"make"}
    if meaning is _ARITHMETIC:
        harmless |= {"add"}
    if pays or makes_one_anew or description.warns or not harmless.issuperset(description.writes):
        return None
    if any(it.words[0] in ("output", "save", "out") for it in tool.arguments.ending_in(v.PLACES)):
        return Meaning(Kind.SETS, "looks, and can save what it sees")
    return meaning

"""Tells a SQL statement that only reads, whichever database runs it. Conditions call this as `is_sql_read(text)`.

The dialect is not known, so text that two dialects would split differently into code, strings and comments is no read.
"""

import re

_LONGEST = 100_000
_TOKEN = re.compile(
    r"""(?P<space>[ \t\n]+|\r\n)
    # MySQL needs a space after the dashes, runs what is in /*! */, and does not nest comments as PostgreSQL does.
    |(?P<comment>--[ \t][^\r\n]*|/\*(?![!+]|M!)(?:(?!/\*|\*/).)*\*/)
    # A backslash escapes a quote in some dialects only, and so do BigQuery's three quotes and Oracle's q'[ ]'.
    |(?P<string>(?<![qQ])(?!''')'(?:[^'\\]|''|\\[^'\\])*+')
    |(?P<name>(?!\"\"\")"[^"\\]*"|`[\w .:*-]*`)
    # Each of these starts a comment or a quoted name in one dialect, and is code in another.
    |(?P<either>(?:\#|--|//)(?=[\w \t.,=<>-]{0,200}+(?:\r?\n|\Z))|\[(?=[\w .,:-]{0,200}\]))
    |(?P<word>[^\W\d]\w*)
    |(?P<number>\$?\d+(?:\.\d+)?(?:[eE]\d+)?)
    |(?P<mark>(?!--|//|/\*|:=)[-+*/%=<>!~^&|,.:;?@()\]])""",
    re.VERBOSE | re.DOTALL,
)
_OPENINGS = frozenset("select with show describe desc explain values table".split())
# Some dialects need no semicolon between statements, so none of these may stand anywhere.
_WRITING = frozenset(
    """insert update delete merge upsert into create alter drop truncate grant revoke deny exec execute call do copy
    set lock share analyze analyse vacuum reindex attach detach pragma begin commit rollback save declare use kill
    shutdown backup restore dbcc reconfigure checkpoint waitfor send receive writetext updatetext enable disable setuser
    revert nextval next procedure updlock xlock""".split()
)
# What may stand before a parenthesis: keywords, types, and built-in functions with no effect. Any other could write.
_HARMLESS_CALLS = frozenset(
    """select from where and or not in exists on using as join by having when then else case between like is all any
    some union intersect except distinct over filter group within values limit offset top lateral materialized qualify
    row array struct unnest cast try_cast safe_cast convert extract interval rollup cube sets
    varchar char nvarchar decimal numeric float timestamp
    count countif count_if sum avg min max median mode stddev stddev_pop stddev_samp variance var_pop var_samp corr
    percentile_cont percentile_disc approx_count_distinct array_agg string_agg group_concat listagg any_value bool_and
    bool_or total row_number rank dense_rank percent_rank ntile lag lead first_value last_value
    coalesce nullif ifnull isnull nvl if iif iff greatest least typeof
    abs round floor ceil ceiling trunc mod power pow sqrt exp ln log log10 sign safe_divide random rand
    length char_length len lower upper trim ltrim rtrim substr substring left right replace concat concat_ws instr
    position split split_part lpad rpad format printf regexp_replace regexp_extract regexp_contains regexp_like hex md5
    starts_with ends_with now date time datetime year month day hour minute week quarter age strftime julianday getdate
    current_date current_timestamp curdate date_trunc date_part date_add date_sub date_diff datediff dateadd datepart
    date_format timestampdiff timestamp_diff timestamp_sub timestamp_trunc format_date parse_date to_char to_date
    to_timestamp to_number json_extract json_value json_each json_object json_array json_agg jsonb_agg
    json_build_object jsonb_build_object json_array_length array_length generate_series version database
    current_database current_schema pg_size_pretty pg_total_relation_size pragma_table_info""".split()
)
_PRAGMA = re.compile(r"\s*pragma\s+(table_x?info|index_list|index_info|foreign_key_list)\([\w'\"]+\)\s*;?\s*", re.I)


def is_sql_read(text: object) -> bool:
    """True only for one statement that reads and calls no function other than well-known ones."""
    if not isinstance(text, str) or len(text) > _LONGEST or "\0" in text:
        return False
    tokens = _tokens(text)
    if tokens[-1:] == [";"]:
        tokens.pop()
    opening = next((token for token in tokens if token != "("), None)
    if opening not in _OPENINGS or ";" in tokens or not _WRITING.isdisjoint(tokens):
        return bool(_PRAGMA.fullmatch(text))
    return all(_is_harmless_call(tokens, at) for at, token in enumerate(tokens) if token == "(" and at)


def _tokens(text: str) -> list[str]:
    """The words and marks, with "quoted" for a string or a quoted name. Empty if dialects could differ on the text."""
    tokens, at, last_call = [], 0, text.rfind("(")
    while at < len(text):
        if not (found := _TOKEN.match(text, at)):
            return []
        at = found.end()
        if found.lastgroup in ("string", "name"):
            tokens.append("quoted")
        elif found.lastgroup not in ("space", "comment"):
            tokens.append(found[0].lower())
        # If the rest of this line is a comment, a call could be spread around it.
        if found.lastgroup == "either" and found[0] != "[" and at <= last_call:
            return []
    return tokens


def _is_harmless_call(tokens: list[str], at: int) -> bool:
    name = tokens[at - 1]
    if name[0] in "-+*/%=<>|,(":
        return True
    # `mine.count(…)` is somebody's own function.
    return name in _HARMLESS_CALLS and tokens[max(at - 2, 0)] != "."

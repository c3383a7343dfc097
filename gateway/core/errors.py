"""What a tool's error says of its effect, going by its words. No words are proof, so none frees a write by itself."""

import re

from gateway.core.operation import ErrorKind

LONGEST = 4096


def _any_of(*phrases: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z0-9])({'|'.join(phrases)})(?![a-z0-9])")


def _status(codes: str) -> str:
    """A number is taken for an HTTP status only at the start, or after a word that says so."""
    return rf"(\A\W*|(http|status|code|error|returned|responded with|got)\W{{1,4}})({codes})"


# docs/promises.md repeats this list.
_TURNED_AWAY = _any_of(
    # A rate limit
    _status("429"),
    "rate ?limit(ed|s)?|too many requests|throttl(ed|ing)|quota exceeded",
    # Authorisation
    _status("40[13]"),
    "unauthori[sz]ed|not (authori[sz]ed|authenticated)|unauthenticated|forbidden|(permission|access) denied",
    "authentication (failed|required)|(invalid|expired|bad) (api key|token|credentials)|token (has )?expired",
    # Validation
    _status("400|422"),
    "bad request|unprocessable|validation (errors?|failed)|syntax error|is required|missing required",
    "invalid (arguments?|param(eter)?s?|input|request|value)",
    # Not found
    _status("404"),
    "not found|no such|does ?n[o']t exist",
)
_IN_DOUBT = _any_of(
    "timed ?out|time ?outs?|deadline exceeded|etimedout|econnreset|epipe|broken pipe|socket hang up|unexpected eof",
    "connection (was )?(reset|closed|lost|aborted)|disconnected",
    _status(r"5\d\d"),
    "internal (server )?error|bad gateway|service unavailable",
)
_AFTER_AN_EFFECT = _any_of(
    r"but|however|although|partial(ly)?|already|\d+ of \d+|succeeded|successfully|may have",
    r"after (?!\W*(\d|seconds|ms))\w+|(output|response|result) (validation|schema)|structured content",
    "(?<!not )(?<!not be )(?<!n't )(?<!n't be )"
    "(created|charged|captured|paid|refunded|sent|saved|stored|written|committed|placed|posted|booked|deleted|updated)",
)


def kind_of(text: str) -> ErrorKind:
    # Error codes are written as RateLimitExceeded, or not_found.
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", text[:LONGEST]).lower()
    if _IN_DOUBT.search(words):
        return ErrorKind.IN_DOUBT
    plain = len(text) < LONGEST and _TURNED_AWAY.search(words) and not _AFTER_AN_EFFECT.search(words)
    return ErrorKind.TURNED_AWAY if plain else ErrorKind.OTHER

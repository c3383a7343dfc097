"""What a tool's error says of its effect, going by its words. No words are proof, so none frees a write by itself."""

import re
from collections.abc import Iterable
from itertools import islice

from gateway.core.operation import ErrorKind

LONGEST = 4096
_MOST_ARGUMENTS = 50


def _any_of(*phrases: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z0-9])({'|'.join(phrases)})(?![a-z0-9])")


def _status(codes: str) -> str:
    """A number is taken for an HTTP status only at the start, after a URL, or after a word that says so."""
    return rf"(\A\W*|(http|status|code|error|returned|responded with|got)\W{{1,4}})({codes})"


# docs/promises.md repeats this list.
_TURNED_AWAY = _any_of(
    # A rate limit
    _status("429"),
    "rate ?limit(ed|s)?|too many requests|throttl(ed|ing)|(quota|rate) exceeded",
    # Authorisation
    _status("40[13]"),
    "unauthori[sz]ed|not (authori[sz]ed|authenticated|authed)|unauthenticated|forbidden|(permission|access) denied",
    "authentication (failed|required)|(invalid|incorrect|expired|bad) (api key|token|credentials|auth|grant)",
    "token (has )?(expired|revoked)|(missing|insufficient) (authentication )?(scope|permission)s?",
    # Validation
    _status("400|422"),
    "bad request|unprocessable|validation (errors?|failed)|syntax error|is required|missing required",
    "invalid (arguments?|param(eter)?s?|input|request|value)",
    # Not found
    _status("404"),
    "not found|could not find|no such|does ?n[o']t exist|unknown column|no column named|invalid (object|column) name",
)
_IN_DOUBT = _any_of(
    "timed ?out|time ?outs?|took too long|deadline exceeded|context cancell?ed|(request|operation) (was )?aborted",
    "etimedout|econnreset|econnaborted|epipe|broken pipe|socket hang up|(?<=: )eof|unexpected eof|disconnect/reset",
    "connection (was )?(reset|closed|lost|aborted|terminated|error)|(lost|closed) (the )?connection|disconnected",
    "other side closed|fetch failed|(network|read|protocol) error",
    _status(r"5\d\d"),
    "internal (server )?error|bad gateway|service unavailable",
)
_AFTER_AN_EFFECT = _any_of(
    # Something was done.
    "but|however|although|already|succeeded|successfully|may have",
    r"(?<!again )(?<!retry )after (?!\W*(\d|seconds|ms))\w+",
    "(?<!not )(?<!not be )(?<!n't )(?<!n't be )"
    "(created|charged|captured|paid|refunded|sent|saved|stored|written|committed|placed|posted|booked|deleted|updated"
    "|added|inserted|uploaded|imported|published|delivered|submitted|transferred|merged|pushed|scheduled|queued)",
    # A part of a batch failed.
    r"partial(ly)?|\d+ of \d+|(row|item|step|batch) \d+|(ok|success)\W+true|success count",
    # A later step failed.
    "polling|waiting for|the new|receipt|transaction with hash|roll ?back",
    # The answer could not be read.
    "(output|response|result) (validation|schema)|structured content|tools/call result",
    "(invalid|unexpected|parse|parsing) (the )?response|unexpected (token|end of json)",
    # Pydantic and Zod word a bad answer as they do a bad request. Only Pydantic names what it was reading.
    r"validation errors? for (?!call\[|.*(arguments|args|params|input|request)\b)\w+|code\W+invalid (type|union)",
)
_NOT_YET = _any_of(
    _status("409"),
    "in progress|in flight|in use|(still|being|currently) (process(ing|ed)|running)|concurrent(ly)?|conflict|locked",
    "idempoten(t|cy)|duplicate|already|busy|overloaded|temporar(y|ily)|unavailable|try again|retry",
)
_URL = re.compile(r"https?://[^\s\"']*[^\s\"':]")
# These are names, whatever they sound like. `"created_at": "…"` is not left out, since it shows a record.
_NAME = re.compile(r"(?:(?<=table)|(?<=relation)|(?<=column))\W{1,3}[\w.]+_\w+|\b[a-z]+_(?:at|by|on)\b(?![\"']?:)")


def _words(text: str) -> str:
    prose = _NAME.sub(" ", _URL.sub("http", text[:LONGEST]))
    # Error codes are written as RateLimitExceeded, or not_found.
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", prose).lower()


def puts_off(text: str) -> bool:
    """Whether the error of a second send leaves the first one's outcome open, as "this key is in use" does."""
    return _NOT_YET.search(_words(text)) is not None


def kind_of(text: str, arguments: Iterable[object] = ()) -> ErrorKind:
    """An error may quote the call's arguments, such as the title "Page not found". Those are not the server's words."""
    words = _words(text)
    if _IN_DOUBT.search(words):
        return ErrorKind.IN_DOUBT
    if len(text) >= LONGEST or _AFTER_AN_EFFECT.search(words):
        return ErrorKind.OTHER
    for value in islice(arguments, _MOST_ARGUMENTS):
        if isinstance(value, str) and value in text and _TURNED_AWAY.search(_words(value)):
            text = text.replace(value, " ")
    return ErrorKind.TURNED_AWAY if _TURNED_AWAY.search(_words(text)) else ErrorKind.OTHER

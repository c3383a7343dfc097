"""Puts names and counts into text for a person, on a page, in a chat or in a terminal."""

import re
from collections.abc import Sequence

_UNUSUAL = re.compile(r"[^ -~]")
# Unicode counts these as letters, marks or symbols, and they draw nothing.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc\U00016fe4\U0001d159"
    r"\U000e0100-\U000e01ef]"
)
_LINKING = re.compile(r"<(?=\S)|@(?=\w)|:(?=//)|(?<=\w)[.\u3002\uff0e\uff61](?=[^\W\d_]{2})")


def escaped(text: str) -> str:
    """Control, invisible and direction-changing characters as escapes, so that a name cannot drive what shows it.

    Python's escapes for a single character are YAML's too.
    """
    return text if text.isprintable() else "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def revealed(text: str, form: str = "⟨U+{:04X}⟩", kept: str = "") -> str:
    """Writes each character that would be invisible in this form, unless it is in `kept`."""

    def reveal(found: re.Match[str]) -> str:
        seen = found[0] in kept or (found[0].isprintable() and not _BLANK.match(found[0]))
        return found[0] if seen else form.format(ord(found[0]))

    return _UNUSUAL.sub(reveal, text)


def inert(text: str, kept: str = "") -> str:
    """For a chat, whose apps make links even of plain text: brackets what could mention or link, as in `evil[.]com`."""
    return _LINKING.sub(r"[\g<0>]", revealed(text, kept=kept))


def shortened(text: str, longest: int) -> str:
    """Mask the text first: a secret that is cut in two can no longer be found."""
    return text if len(text) <= longest else f"{text[:longest]}…"


def first_few(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

"""Reads text and JSON as editors save them: in any Unicode encoding, with comments and trailing commas."""

import re
from collections.abc import Iterator
from pathlib import Path

from gateway.config.document import decode_text
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import BadJson, Json

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\r\n]*|/\*(?s:.*?)\*/")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")


class BadInput(Exception):
    """A file or an option cannot be used. The message names it, the cause and the next step."""


def read_json(path: Path) -> Json:
    """Reads a JSON file that may have comments and trailing commas. Raises BadInput."""
    if not (text := _plain_text(path)).strip():
        raise BadInput(f"{path}: the file is empty")
    try:
        return jsonvalue.decode(text.encode())
    except BadJson as error:
        raise BadInput(f"{path}: not valid JSON: {error}") from None


def read_records(path: Path) -> Iterator[tuple[str, Json]]:
    """Each value of a JSON Lines file, or of a file that is one array, with its place. Raises BadInput."""
    text = _plain_text(path)
    if text.lstrip().startswith(("[", "{\n")):
        whole = read_json(path)
        items = whole if isinstance(whole, list) else [whole]
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(items))
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield f"{path}:{number}", jsonvalue.decode(line.encode())
            except BadJson as error:
                cause = str(error).replace("line 1, ", "")
                raise BadInput(f"{path}:{number}: not valid JSON: {cause} (write one object on each line)") from None


def read_text(path: Path, save_as: str = "UTF-8") -> str:
    """`save_as` is the format to advise for a file that is not Unicode text. Raises BadInput."""
    return decode_text(read_bytes(path, save_as))


def read_bytes(path: Path, save_as: str = "UTF-8") -> bytes:
    """The bytes of a file that is Unicode text. Raises BadInput."""
    try:
        raw = path.read_bytes()
        if raw.startswith(_WORKBOOKS):
            raise BadInput(f"{path}: this is a workbook or an archive, and not text (save it as {save_as})")
        decode_text(raw)
    except OSError as error:
        raise BadInput(f"{path}: cannot read the file: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}:{line}: this line is not UTF-8 (save the file as {save_as})") from None
    return raw


def without_comments(text: str) -> str:
    """JSON with spaces in place of its comments, so that all else keeps its position."""
    return _COMMENT.sub(_blank, text)


def strict_json(text: str) -> str:
    """JSON with spaces in place of its comments and trailing commas."""
    return _TRAILING_COMMA.sub(_blank, without_comments(text))


def comments_in(text: str) -> list[str]:
    return [found[0] for found in _COMMENT.finditer(text) if not found[1]]


def _plain_text(path: Path) -> str:
    return strict_json(re.sub(r"\r\n?", "\n", read_text(path)))


def _blank(found: re.Match[str]) -> str:
    """Replaces a comment or a comma by spaces, so that an error's line and column are those of the file."""
    return found[1] or re.sub(r".", " ", found[0])

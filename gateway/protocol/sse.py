"""Server-sent events, parsed by the HTML standard's rules from chunks that may be split anywhere."""

from msgspec import Struct

from gateway.protocol.excerpts import Excerpt

_BOM = b"\xef\xbb\xbf"


class EventTooLarge(Exception):
    def __init__(self, excerpt: Excerpt) -> None:
        self.excerpt = excerpt


class Event(Struct, frozen=True, gc=False):
    """One block of a stream. A comment is an event of its own, so that keep-alives are relayed at once."""

    data: bytes | None = None
    name: bytes | None = None
    id: bytes | None = None
    retry: int | None = None
    comment: bytes | None = None

    @property
    def is_message(self) -> bool:
        return bool(self.data) and self.name in (None, b"", b"message")

    def encode(self) -> bytes:
        lines = [] if self.comment is None else [b":" + self.comment]
        if self.id is not None:
            lines.append(b"id: " + self.id)
        if self.name is not None:
            lines.append(b"event: " + self.name)
        if self.retry is not None:
            lines.append(b"retry: %d" % self.retry)
        if self.data is not None:
            # Without an ending of its own, splitlines would drop an empty last line.
            lines.extend(b"data: " + line for line in (self.data + b"\r\n").splitlines())
        return b"\n".join(lines) + b"\n\n"


class Parser:
    def __init__(self, largest: int) -> None:
        self._largest = largest
        self._partial = bytearray()
        self._first_line = True
        self._after_cr = False
        self._excess: Excerpt | None = None
        self._begin_event()

    def _begin_event(self) -> None:
        self._data: list[bytes] = []
        self._name: bytes | None = None
        self._id: bytes | None = None
        self._retry: int | None = None
        self._size = 0

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that this chunk completes. Raises EventTooLarge."""
        if not chunk:
            return []
        lines = chunk.splitlines(keepends=True)
        if self._after_cr and lines[0] == b"\n":
            del lines[0]
        self._after_cr = chunk.endswith(b"\r")
        events = []
        for piece in lines:
            if self._excess or self._size + len(self._partial) + len(piece) > self._largest:
                self._skip(piece)
                continue
            self._partial += piece
            if piece.endswith((b"\n", b"\r")):
                line = bytes(self._partial.rstrip(b"\r\n"))
                self._partial.clear()
                if event := self._take(line):
                    events.append(event)
        return events

    def _skip(self, piece: bytes) -> None:
        """Reads past an event that is too large, to see how it ends."""
        self._excess = self._excess or Excerpt(b"\n".join([*self._data, bytes(self._partial)]))
        self._excess.add(piece)
        if self._excess.endless or not (self._partial or piece.strip(b"\r\n")):
            raise EventTooLarge(self._excess)
        self._partial = bytearray(b"" if piece.endswith((b"\n", b"\r")) else b"...")

    def _take(self, line: bytes) -> Event | None:
        if self._first_line:
            self._first_line, line = False, line.removeprefix(_BOM)
        if not line:
            return self._end_event()
        field, _, value = line.partition(b":")
        if not field:
            return Event(comment=value)
        value = value.removeprefix(b" ")
        if field == b"data":
            self._data.append(value)
            self._size += len(line)
        elif field == b"event":
            self._name = value
        elif field == b"id" and b"\0" not in value:
            self._id = value
        elif field == b"retry" and value.isdigit() and len(value) < 16:
            self._retry = int(value)
        return None

    def _end_event(self) -> Event | None:
        event = Event(b"\n".join(self._data) if self._data else None, self._name, self._id, self._retry)
        self._begin_event()
        return None if event.data is None and event.id is None and event.retry is None else event

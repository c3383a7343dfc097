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
        return b"".join(self.texts())

    def texts(self) -> list[bytes]:
        """The event's bytes in pieces. Data that is one line is not copied."""
        texts = [] if self.comment is None else [b":%b\n" % self.comment]
        if self.id is not None:
            texts.append(b"id: %b\n" % self.id)
        if self.name is not None:
            texts.append(b"event: %b\n" % self.name)
        if self.retry is not None:
            texts.append(b"retry: %d\n" % self.retry)
        if (data := self.data) is not None:
            if b"\r" in data or b"\n" in data:
                data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(b"\n", b"\ndata: ")
            texts += (b"data: ", data, b"\n")
        return [*texts, b"\n"] if texts else [b"\n\n"]


class Parser:
    def __init__(self, largest: int) -> None:
        self._largest = largest
        self._partial = bytearray()
        self._first_line = True
        self._after_cr = False
        self._oversized: Excerpt | None = None
        self._begin_event()

    def _begin_event(self) -> None:
        self._data: bytearray | None = None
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
            if self._oversized or self._size + len(self._partial) + len(piece) > self._largest:
                self._skip(piece)
                continue
            self._partial += piece
            if piece.endswith((b"\n", b"\r")):
                # A line may be tens of megabytes long, so it is trimmed in place.
                line, self._partial = self._partial, bytearray()
                del line[-2 if line.endswith(b"\r\n") else -1 :]
                if event := self._parse_line(line):
                    events.append(event)
        return events

    def _skip(self, piece: bytes) -> None:
        """Reads past an event that is too large, to see how it ends."""
        self._oversized = self._oversized or Excerpt(b"\n".join(filter(None, [self._data, self._partial])))
        self._oversized.add(piece)
        if self._oversized.endless or not (self._partial or piece.strip(b"\r\n")):
            raise EventTooLarge(self._oversized)
        self._partial = bytearray(b"" if piece.endswith((b"\n", b"\r")) else b"...")

    def _parse_line(self, line: bytearray) -> Event | None:
        if self._first_line and line.startswith(_BOM):
            del line[: len(_BOM)]
        self._first_line = False
        if not line:
            return self._end_event()
        if line.startswith(b"data:") or line == b"data":
            self._add_data(line)
            return None
        field, _, value = bytes(line).partition(b":")
        if not field:
            return Event(comment=value)
        value = value.removeprefix(b" ")
        if field == b"event":
            self._name = value
        elif field == b"id" and b"\0" not in value:
            self._id = value
        elif field == b"retry" and value.isdigit() and len(value) < 16:
            self._retry = int(value)
        return None

    def _add_data(self, line: bytearray) -> None:
        self._size += len(line)
        del line[: len(b"data: " if line.startswith(b"data: ") else b"data:")]
        if self._data is None:
            self._data = line
        else:
            self._data += b"\n"
            self._data += line

    def _end_event(self) -> Event | None:
        event = Event(None if self._data is None else bytes(self._data), self._name, self._id, self._retry)
        self._begin_event()
        return None if event.data is None and event.id is None and event.retry is None else event

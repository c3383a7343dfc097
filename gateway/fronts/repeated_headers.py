"""Reads and sorts the headers of one connection's requests, and does so again only when they change."""

from gateway.protocol.headers import CallerHeaders, HeaderRules, RawHeaders, by_name

_LENGTH = b"content-length"


class RepeatedHeaders:
    """Remembers only the latest request's, for as long as its connection lasts."""

    def __init__(self) -> None:
        self._raw: RawHeaders = []
        self._read: dict[str, str] = {}
        self._sorted_from: tuple[HeaderRules, dict[str, str]] | None = None
        self._sorted: tuple[dict[str, str], CallerHeaders] = {}, CallerHeaders()

    def by_name(self, raw: RawHeaders) -> dict[str, str]:
        """Without Content-Length, which differs each time and which the parser has already used. Raises Rejected."""
        if (length := dict(raw).get(_LENGTH)) is not None:
            raw = raw.copy()
            raw.remove((_LENGTH, length))
        if raw != self._raw:
            self._raw, self._read = raw, by_name(raw)
        return self._read.copy()

    def to_upstream(self, rules: HeaderRules, headers: dict[str, str]) -> tuple[dict[str, str], CallerHeaders]:
        """What `rules.to_upstream` gives."""
        if (rules, headers) != self._sorted_from:
            self._sorted_from, self._sorted = (rules, headers.copy()), rules.to_upstream(headers)
        forwarded, identifying = self._sorted
        return forwarded.copy(), identifying

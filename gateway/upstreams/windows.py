"""Sends the calls that come through `onceward connect` to their own client's server, and never to another's.

A window is one `connect` process. A place is the folder and the account that windows' servers run with.
"""

import asyncio
from collections.abc import Callable, Mapping

from gateway.protocol.headers import ENVIRONMENT, PLACE, WINDOW, Pairs
from gateway.upstreams.transport import NotSent, SessionGone, Transport

PlaceKey = tuple[str, str | None]
"""The values of the PLACE and ENVIRONMENT headers."""


class WindowTransports:
    """One upstream's."""

    def __init__(self) -> None:
        self.by_window: dict[str, Transport] = {}
        self.open_place: Callable[[PlaceKey], Transport | None] = lambda _: None
        """Gives a transport for the gateway's own calls in a place, if this gateway has seen a window there."""
        self.latest_place: Pairs = ()
        """The headers of the place that a window was last used in."""
        self._by_place: dict[PlaceKey, Transport] = {}

    def route(self, headers: Mapping[str, str]) -> tuple[Transport, dict[str, str]]:
        """For a request with a WINDOW or a PLACE: its transport, and its other headers. Raises NotSent."""
        others = {name: value for name, value in headers.items() if name not in (WINDOW, PLACE, ENVIRONMENT)}
        if WINDOW in headers:
            if transport := self.by_window.get(headers[WINDOW]):
                return transport, others
            raise SessionGone("its client has gone")
        place = headers[PLACE], headers.get(ENVIRONMENT)
        if (transport := self._by_place.get(place) or self.open_place(place)) is None:
            raise NotSent("it needs the folder and environment of the client that made the write, which is not open")
        self._by_place[place] = transport
        return transport, others

    async def close(self) -> None:
        transports = [*self.by_window.values(), *self._by_place.values()]
        self.by_window, self._by_place, self.open_place = {}, {}, lambda _: None
        await asyncio.gather(*(transport.aclose() for transport in transports))

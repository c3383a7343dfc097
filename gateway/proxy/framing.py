"""Where uvicorn would mistake one request on a connection for another, and so serve a body or answer the wrong one."""

from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

_INVALID = "the request is not valid HTTP/1.1"


class Framing(HttpToolsProtocol):
    _serving: RequestResponseCycle | None = None
    """uvicorn's `cycle` is the latest request, which may be waiting behind this one."""
    _spoilt = False
    """What comes from here on cannot be read as requests."""

    def data_received(self, data: bytes) -> None:
        """The parser stops at the head of a request that offers another protocol. uvicorn would then serve it with
        no body, and take the body for the next request. Here it is parsed again without the offer.
        """
        self._unset_keepalive_if_required()
        while data and not self._spoilt:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as stop:
                if not self._offers_upgrade():  # A CONNECT, which is being turned down.
                    self._spoilt, self.cycle.keep_alive = True, False
                    return
                data = self._head_without_offer() + data[stop.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            except httptools.HttpParserError:
                self.logger.warning(_INVALID)
                self._spoilt = True
                # A request that came whole may be carried out, and would take a 400 for its own answer.
                if not self._serving or self._serving.response_complete or self._serving.more_body:
                    self.send_400_response(_INVALID)

    def _offers_upgrade(self) -> bool:
        return any(name == b"upgrade" for name, _ in self.headers)

    def _should_upgrade(self) -> bool:
        """uvicorn does not serve a request for which this holds."""
        return self._offers_upgrade()

    def _head_without_offer(self) -> bytes:
        line = b"%b %b HTTP/%b\r\n" % (self.parser.get_method(), self.url, self.scope["http_version"].encode())
        return line + b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade") + b"\r\n"

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._serving = cycle
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        if self._spoilt and not self.transport.is_closing():
            self.send_400_response(_INVALID)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._serving and not self._serving.response_complete:
            self._serving.disconnected = True
            self._serving.message_event.set()

"""Tells a request the moment that its caller's connection goes. ASGI's own way takes a task for each request."""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.types import Scope
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

Listeners = set[Callable[[], None]]

_KEY = "onceward.hangups"


class Protocol(HttpToolsProtocol):
    def __init__(
        self,
        config: Config,
        server_state: ServerState,
        app_state: dict[str, Any],
        _loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self._listeners: Listeners = set()
        super().__init__(config, server_state, app_state | {_KEY: self._listeners}, _loop)

    def on_message_complete(self) -> None:
        """uvicorn stops reading during a large body until more is asked for, and so would never see the caller go."""
        super().on_message_complete()
        if not self.pipeline:
            self.flow.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        while self._listeners:
            self._listeners.pop()()


def listeners_of(scope: Scope) -> Listeners:
    """A hang-up that came before a listener did shows when the request's body is read."""
    listeners: Listeners = scope["state"][_KEY]
    return listeners

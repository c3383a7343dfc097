"""Carries lines between a client's pipes and the shared gateway, and attaches again if that gateway dies.

It reads no JSON-RPC. The gateway says of each line that it has taken it, before it acts on it. So a line that was not
taken can go to the next gateway, and a tool call that was taken is never sent again.
"""

import contextlib
import json
import os
import select
import socket
import threading
from collections import deque
from pathlib import Path
from typing import Any

from gateway.connect import frames, gateways
from gateway.connect.gateways import GatewayConnection, NoGateway

_STDIN, _STDOUT, _STDERR = range(3)
_MOST_DEATHS = 3


class Pump:
    def __init__(self, file: Path, hello: dict[str, Any]) -> None:
        self._file = file
        self._hello = hello
        self._changed = threading.Condition()
        self._unsent: deque[bytes] = deque()
        self._untaken: deque[bytes] = deque()
        self._input_ended = False
        self._open: dict[int, tuple[bytes, bytes]] = {}
        """By its number, each open request that may be sent again, or else the answer to give for it."""
        self._taken = 0
        self._peer: socket.socket | None = None
        self._deaths = 0
        """How many gateways in a row have gone without closing a request."""

    def run(self) -> None:
        """Returns when the client has gone. Raises NoGateway."""
        threading.Thread(target=self._read_input, daemon=True).start()
        with contextlib.suppress(BrokenPipeError):
            while self._deaths < _MOST_DEATHS:
                with contextlib.closing(gateways.reach(self._file, self._hello)) as connection:
                    self._exchange(connection)
                self._settle_open_requests()
                with self._changed:
                    self._deaths += bool(self._unsent)
                    self._changed.wait_for(lambda: self._unsent or self._input_ended)
                    if not self._unsent:
                        return
            raise NoGateway("the gateway keeps ending before it answers")

    def _read_input(self) -> None:
        # Unbuffered, since Python cannot exit while a thread holds a buffer's lock.
        pieces: list[bytes] = []
        while True:
            chunk = _read(_STDIN)
            *ends, rest = (chunk or b"\n").split(b"\n")
            with self._changed:
                for end in ends:
                    if line := b"".join([*pieces, end]).strip():
                        self._unsent.append(line + b"\n")
                    pieces.clear()
                self._input_ended = not chunk
                self._changed.notify_all()
            if not chunk:
                return
            pieces.append(rest)

    def _exchange(self, connection: GatewayConnection) -> None:
        """Returns when the gateway closes the connection."""
        self._peer = connection.socket
        self._hello["window"] = connection.greeting.decode().strip()
        sender = threading.Thread(target=self._send_input, args=[connection.socket], daemon=True)
        sender.start()
        self._taken = 0
        while (frame := _read_line(connection)).endswith(b"\n"):
            self._obey(frame[:1], frame[1:])
        with self._changed:
            self._peer = None
            self._changed.notify_all()
        sender.join()

    def _send_input(self, peer: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while line := self._next_line(peer):
                peer.sendall(line)
            peer.shutdown(socket.SHUT_WR)

    def _next_line(self, peer: socket.socket) -> bytes | None:
        with self._changed:
            self._changed.wait_for(lambda: self._unsent or self._input_ended or self._peer is not peer)
            if self._peer is not peer or not self._unsent:
                return None
            self._untaken.append(line := self._unsent.popleft())
            return line

    def _obey(self, kind: bytes, rest: bytes) -> None:
        if kind in (frames.TAKEN, frames.OPENED):
            line = self._untaken.popleft()
            if kind == frames.OPENED:
                self._open[self._taken] = (b"", rest) if rest.strip() else (line, b"")
            self._taken += 1
        elif kind == frames.CLOSED:
            number, _, answer = rest.partition(b" ")
            del self._open[int(number)]
            self._deaths = 0
            _write(_STDOUT, answer if answer != b"\n" else b"")
        elif kind == frames.MESSAGE:
            _write(_STDOUT, rest)
        elif kind == frames.STDERR:
            with contextlib.suppress(OSError):
                _write(_STDERR, rest)
        elif kind == frames.STILL_THERE:
            (poll := select.poll()).register(_STDOUT, 0)
            if any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0)):
                raise BrokenPipeError
        elif kind == frames.SET_UP:
            self._hello["set_up"] = json.loads(rest)
        elif kind == frames.ENDED:
            raise NoGateway(json.loads(rest))

    def _settle_open_requests(self) -> None:
        again = [*(line for line, _ in self._open.values() if line), *self._untaken]
        for _, answer in self._open.values():
            _write(_STDOUT, answer)
        self._open.clear()
        self._untaken.clear()
        with self._changed:
            self._unsent.extendleft(reversed(again))


def _read_line(connection: GatewayConnection) -> bytes:
    try:
        return connection.lines.readline()
    except OSError:
        return b""


def _read(descriptor: int) -> bytes:
    """Nothing at its end. A client may have left its side of the pipe non-blocking."""
    while True:
        try:
            return os.read(descriptor, 1 << 16)
        except BlockingIOError:
            select.select([descriptor], [], [])
        except OSError:
            return b""


def _write(descriptor: int, data: bytes) -> None:
    left = memoryview(data)
    while left:
        try:
            left = left[os.write(descriptor, left) :]
        except BlockingIOError:
            select.select([], [descriptor], [])

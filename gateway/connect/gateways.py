"""Finds, starts and stops the gateway that is shared by all of a user's `connect`s for one configuration file.

It listens on a Unix socket in a folder that only this user can enter. The socket is named for the file and for the
program, so after an upgrade new windows start a new gateway, and the old one ends with its last window.
"""

import contextlib
import fcntl
import json
import os
import socket
import stat
import sys
import zlib
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import gateway
from gateway.connect import frames

FILE_NAME = "onceward.yaml"
LOG_NAME = "gateway.log"
SOCKETS_IN = Path("/tmp")
"""Whatever the environment says, since clients strip it and a socket's path must be short."""
_TRIES = 3


class NoGateway(Exception):
    """The message names the cause and the next step."""


class Status(NamedTuple):
    url: str
    token: str
    """An operator's."""
    pid: int
    windows: list[dict[str, str]]
    """The `upstream` and the `folder` of each `connect` that is attached."""


class GatewayConnection(NamedTuple):
    socket: socket.socket
    lines: BufferedReader
    greeting: bytes

    def close(self) -> None:
        self.lines.close()
        self.socket.close()


def personal_file() -> Path:
    """The configuration that `onceward install` writes. It may not exist."""
    import platformdirs

    return platformdirs.user_config_path("onceward") / FILE_NAME


def program() -> list[str]:
    """The command that runs this installation from any folder, and with any PATH."""
    for script in (Path(sys.argv[0]).absolute(), Path(sys.executable).with_name("onceward")):
        if script.name == "onceward" and os.access(script, os.X_OK):
            return [str(script)]
    return [sys.executable, "-P", "-m", "gateway"]


def find(file: Path) -> Status | None:
    """Of the running gateway, with the windows of any from before an upgrade too. Raises NoGateway."""
    found = [_status(connection) for connection in _greet_all(file, {"wants": frames.STATUS})]
    return found[0]._replace(windows=[window for status in found for window in status.windows]) if found else None


def start(file: Path) -> Status:
    """Finds the gateway, or starts it. Raises NoGateway."""
    return _status(reach(file, {"wants": frames.STATUS}))


def stop(file: Path) -> bool:
    """Ends the gateway, its servers and its `connect`s, and waits for that. False if none ran. Raises NoGateway."""
    stopping = list(_greet_all(file, {"wants": frames.STOP}))
    for connection in stopping:
        with contextlib.closing(connection), contextlib.suppress(OSError):
            connection.lines.read()
    return bool(stopping)


def tools_of(file: Path, upstream: str) -> bytes | None:
    """As JSON, a list of tools for each era, from where a client last ran the server. Raises NoGateway.

    None if no gateway runs.
    """
    for connection in _greet_all(file, {"wants": frames.TOOLS, "upstream": upstream}):
        with contextlib.closing(connection):
            return connection.greeting
    return None


def reach(file: Path, hello: dict[str, Any]) -> GatewayConnection:
    """Greets this program's gateway, which is started if none runs. Raises NoGateway."""
    try:
        # One that is ending, or has just been killed, takes a connection and never answers.
        for _ in range(_TRIES):
            if connection := _greet(_connect_or_start(file), file, hello):
                return connection
    except OSError as error:
        raise NoGateway(f"cannot start the gateway: {error}") from None
    from gateway import state

    raise NoGateway(f"the gateway ended as it started (its log is {state.folder() / LOG_NAME})")


def _status(connection: GatewayConnection) -> Status:
    with contextlib.closing(connection):
        said = json.loads(connection.greeting)
        return Status(*(said[name] for name in Status._fields))


def _greet_all(file: Path, hello: dict[str, Any]) -> Iterator[GatewayConnection]:
    """This program's gateway comes first."""
    own = socket_path(file)
    for path in sorted(own.parent.glob(f"{own.name.partition('-')[0]}-*"), key=lambda path: path != own):
        with _locked(own.parent):
            peer = _connect(path)
        if peer and (connection := _greet(peer, file, hello)):
            yield connection


def _greet(peer: socket.socket, file: Path, hello: dict[str, Any]) -> GatewayConnection | None:
    """None if the gateway goes without a word. Raises NoGateway."""
    lines, answer = peer.makefile("rb"), b""
    with contextlib.suppress(OSError):
        peer.sendall(json.dumps(hello | {"file": str(real_path(file))}).encode() + b"\n")
        answer = lines.readline()
    connection = GatewayConnection(peer, lines, answer[1:])
    if answer.startswith(frames.READY):
        return connection
    connection.close()
    if answer.startswith(frames.ENDED):
        raise NoGateway(json.loads(answer[1:]))
    return None


def real_path(file: Path) -> Path:
    """A file that is itself a link stays one, since its relative paths start at the link's folder."""
    return file.absolute().parent.resolve() / file.name


def socket_path(file: Path) -> Path:
    # Installing writes this file anew, also where the version stays the same.
    installed = os.stat(gateway.__file__)
    release = f"{gateway.__file__} {installed.st_ino} {installed.st_mtime_ns} {installed.st_size}"
    path = os.fsencode(real_path(file))
    return _folder() / f"{zlib.crc32(path):08x}{zlib.crc32(path[::-1]):08x}-{zlib.crc32(os.fsencode(release)):08x}"


def _folder() -> Path:
    folder = SOCKETS_IN / f"onceward-{os.getuid()}"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError as error:
        raise NoGateway(f"cannot make the folder {folder}: {error.strerror}") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise NoGateway(f"{folder} must be a folder of yours that no other user can enter (delete it)")
    return folder


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _connect(path: Path) -> socket.socket | None:
    """Removes a socket that a killed gateway left. The caller holds the folder's lock."""
    peer = socket.socket(socket.AF_UNIX)
    try:
        peer.connect(str(path))
    except (FileNotFoundError, ConnectionRefusedError):
        peer.close()
        path.unlink(missing_ok=True)
        return None
    return peer


def _connect_or_start(file: Path) -> socket.socket:
    """The socket listens before the gateway runs, so that windows which open together wait in its queue."""
    path = socket_path(file)
    with socket.socket(socket.AF_UNIX) as listener:
        with _locked(path.parent):
            if peer := _connect(path):
                return peer
            listener.bind(str(path))
            listener.listen(socket.SOMAXCONN)
            peer = socket.socket(socket.AF_UNIX)
            peer.connect(str(path))
        _spawn(file, listener)
    return peer


def _spawn(file: Path, listener: socket.socket) -> None:
    import subprocess

    # An entry's PYTHONPATH and the like are meant for its server. PYTHONUSERBASE may be where this is installed.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("PYTHON") or name == "PYTHONUSERBASE"
    }
    subprocess.run(
        [sys.executable, "-P", "-m", "gateway.connect", str(real_path(file)), str(listener.fileno())],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env=environment | {"PYTHONPATH": str(Path(gateway.__file__).parents[1])},
        umask=0o077,
        pass_fds=[listener.fileno()],
        start_new_session=True,
    )

"""Digests of where an upstream is and of what it is reached with, by which a ledger recognises a server."""

import functools
import hashlib
import json

from yarl import URL

from gateway.config.config import HttpServer, StdioServer

_THIS_MACHINE = ("127.0.0.1", "::1", "localhost")


def address_of(server: HttpServer | StdioServer) -> str:
    """The same for each way of writing one URL."""
    if isinstance(server, StdioServer):
        return slow_digest(json.dumps(server.command))
    url = URL(server.url)
    host = "localhost" if url.host in _THIS_MACHINE else url.host
    return slow_digest(json.dumps([url.scheme, host, url.port, url.path.rstrip("/"), sorted(url.query.items())]))


def credentials_of(server: HttpServer | StdioServer) -> str:
    """Of all else that can pick an account or a data set at that address. Empty if there is nothing."""
    if isinstance(server, StdioServer):
        return f"{slow_digest(json.dumps(sorted(server.env.items())))}/{slow_digest(str(server.cwd.resolve()))}"
    client = server.oauth and [server.oauth.token_url, server.oauth.client_id, server.oauth.resource]
    if client and server.oauth and server.oauth.audience:
        client.append(server.oauth.audience)
    return slow_digest(json.dumps([sorted(server.headers.items()), client])) if server.headers or client else ""


@functools.lru_cache(256)
def slow_digest(text: str) -> str:
    """For text that may hold a password, and whose digest is stored."""
    return hashlib.scrypt(text.encode(errors="replace"), salt=b"onceward", n=1024, r=8, p=1, dklen=16).hex()

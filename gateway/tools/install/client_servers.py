"""Lets a command reach a server whose command or headers only a client's entry has, to list its tools."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from gateway.config.config import Config, HttpServer, StdioServer, UpstreamConfig
from gateway.config.document import BadConfig
from gateway.config.load import load_values
from gateway.tools.clients import wrapping
from gateway.tools.clients.entries import Entry
from gateway.tools.clients.launching import Launch, Unknown, launch_of, request_of
from gateway.tools.install import finding
from gateway.tools.install.record import read_record


def with_client_servers(config: Config, path: Path) -> Config:
    """The configuration at `path`, with each server as the first entry that leads to it has it."""
    upstreams, done = dict(config.upstreams), set[str]()
    for entry in finding.find_files([], read_record()).entries():
        connection, direct = wrapping.connect_command_of(entry), wrapping.direct(entry)
        if not (connection and connection.config and connection.config.resolve() == path.resolve()):
            continue
        if (name := connection.upstream) in upstreams.keys() - done and direct != entry:
            with contextlib.suppress(ValueError, BadConfig):
                upstreams[name] = replace(upstreams[name], server=server_of(direct, upstreams[name], _cannot_know))
                done.add(name)
    return replace(config, upstreams=upstreams)


def _cannot_know(reference: str) -> str:
    raise ValueError(f"only the client has {reference}")


def server_of(entry: Entry, upstream: UpstreamConfig, unknown: Unknown) -> HttpServer | StdioServer:
    """Raises ValueError or BadConfig."""
    if entry.command:
        return stdio_upstream(upstream.name, launch_of(entry, unknown)).server
    url, headers = request_of(entry, unknown)
    if isinstance(upstream.server, HttpServer) and upstream.server.url == url:
        return replace(upstream.server, headers={**upstream.server.headers, **headers})
    return lone_upstream(upstream.name, url=url, headers=headers).server


def lone_upstream(name: str, **section: object) -> UpstreamConfig:
    """Raises BadConfig."""
    return load_values({"upstreams": {name: section}}).upstreams[name]


def stdio_upstream(name: str, launch: Launch) -> UpstreamConfig:
    """The process gets this one's environment, as a client would give it its own."""
    usual = lone_upstream(name, command=["-"])
    assert isinstance(usual.server, StdioServer)
    server = replace(usual.server, command=launch.command, env=os.environ | launch.env, cwd=launch.cwd)
    return replace(usual, server=server)

"""The other proxies, each installed from its package into an environment of its own under `.cache/`."""

import asyncio
import contextlib
import grp
import os
import shlex
import shutil
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import replace
from pathlib import Path

from bench import isolation, processes
from bench.checks import Invalid
from bench.proxies import CHECKOUT, Proxy, StdioServer, open_session
from bench.upstream import Upstream

FASTMCP_VERSION = "4.2.10"
SUPERGATEWAY_VERSION = "4.0.0"

_CACHE = CHECKOUT / ".cache"
_START_SECONDS = 120
_NGINX = """
{user} daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  access_log off; keepalive_requests 1000000; {temporary}
  upstream bench {{ server {upstream}; keepalive 512; keepalive_requests 1000000; }}
  server {{
    listen 127.0.0.1:{port} backlog=2048;
    proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    location / {{ proxy_pass http://bench; }}
  }}
}}
"""


def _install(what: str, *command: str | Path) -> None:
    print(f"installing {what}", file=sys.stderr)
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except OSError as error:
        raise Invalid(f"installing {what} needs {command[0]}: {error.strerror} (or run with --alone)") from None
    except subprocess.CalledProcessError as error:
        raise Invalid(f"installing {what} failed: {error.stderr[-2000:]}") from None


def installed_nginx() -> str:
    own = _CACHE / "nginx" / "sbin" / "nginx"
    if not own.exists() and (installed := shutil.which("nginx")):
        return installed
    if not own.exists():
        channel = ("--override-channels", "--channel", "conda-forge")
        _install("nginx", "micromamba", "create", "--yes", "--prefix", own.parents[1], *channel, "nginx")
    return str(own)


def installed_fastmcp() -> str:
    folder = _CACHE / f"fastmcp-{FASTMCP_VERSION}"
    if not (folder / "bin" / "fastmcp").exists():
        _install("an environment", sys.executable, "-m", "venv", folder)
        _install("FastMCP", folder / "bin" / "pip", "install", f"fastmcp=={FASTMCP_VERSION}")
    return str(folder / "bin" / "python")


def installed_supergateway() -> str:
    folder = _CACHE / f"supergateway-{SUPERGATEWAY_VERSION}"
    script = folder / "node_modules" / ".bin" / "supergateway"
    if not script.exists():
        options = ("--prefix", folder, "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund")
        _install("supergateway", "npm", "install", *options, f"supergateway@{SUPERGATEWAY_VERSION}")
    return str(script)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.asynccontextmanager
async def _serving(
    name: str, command: Sequence[str], port: int, arrivals: Callable[[], Counter[str]], folder: Path
) -> AsyncGenerator[Proxy]:
    log = folder / f"{port}.log"
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OTEL_")}
    environment |= {"no_proxy": "127.0.0.1", "FASTMCP_CHECK_FOR_UPDATES": "off"}
    async with processes.running(command, environment, log) as process:
        for _ in range(_START_SECONDS * 10):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            if process.returncode is not None:
                raise Invalid(f"{name} did not start: {log.read_text().strip()}")
            await asyncio.sleep(0.1)
        yield Proxy(name, f"http://127.0.0.1:{port}/mcp", (process.pid,), arrivals)


def nginx(upstream: Upstream, folder: Path) -> contextlib.AbstractAsyncContextManager[Proxy]:
    port, config = _free_port(), folder / "nginx.conf"
    temporary = " ".join(f"{it}_temp_path {folder};" for it in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    address = upstream.origin.removeprefix("http://")
    # Started as root, nginx looks for a group "nobody", which Debian does not have.
    user = f"user root {grp.getgrgid(0).gr_name};" if os.geteuid() == 0 else ""
    config.write_text(_NGINX.format(user=user, folder=folder, temporary=temporary, upstream=address, port=port))
    return _serving(
        "nginx",
        [installed_nginx(), "-p", str(folder), "-e", "stderr", "-c", str(config)],
        port,
        upstream.take_arrivals,
        folder,
    )


def fastmcp(upstream: Upstream, folder: Path, *, tuned: bool) -> contextlib.AbstractAsyncContextManager[Proxy]:
    port, script = _free_port(), Path(__file__).with_name("fastmcp_proxy.py")
    # Isolated, so that the script's own folder does not hide the modules of that name.
    command = [installed_fastmcp(), "-I", str(script), upstream.url, str(port), *(["tuned"] if tuned else [])]
    return _serving("FastMCP", command, port, upstream.take_arrivals, folder)


@contextlib.asynccontextmanager
async def supergateway(folder: Path) -> AsyncGenerator[Proxy]:
    """At its cheapest for Streamable HTTP: it logs nothing, and one session keeps one server.

    Without `--stateful`, or in revision 2026-07-28, it starts a server for each call.
    """
    if not isolation.is_isolated():
        raise Invalid("supergateway listens on every interface, so it runs only where there is just loopback")
    port, server = _free_port(), StdioServer(folder / "supergateway.arrivals")
    child = f"cd {shlex.quote(str(CHECKOUT))} && exec {shlex.join(server.command)}"
    options = ["--outputTransport", "streamableHttp", "--stateful", "--logLevel", "none", "--port", str(port)]
    command = [installed_supergateway(), "--stdio", child, *options]
    async with _serving("supergateway", command, port, server.take_arrivals, folder) as proxy:
        yield replace(proxy, session=await open_session(proxy.url))

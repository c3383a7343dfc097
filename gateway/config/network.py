"""The proxies and certificate authorities that the environment names for requests to upstreams."""

import contextlib
import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from yarl import URL

_CA_VARIABLES = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
VARIABLES = (*_CA_VARIABLES, *_PROXY_VARIABLES, *map(str.upper, _PROXY_VARIABLES))


@dataclass(frozen=True)
class Network:
    http_proxy: str = field(default="", repr=False)
    https_proxy: str = field(default="", repr=False)
    no_proxy: tuple[str, ...] = ()
    ca_files: tuple[str, ...] = ()
    """Trusted besides the system's."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        http, https, either, exempt = (
            environment.get(name, environment.get(name.upper(), "")).strip() for name in _PROXY_VARIABLES
        )
        # ALL_PROXY often names a SOCKS proxy that is meant for other programs.
        either = "" if either.lower().startswith("socks") else either
        ca_files = dict.fromkeys(filter(None, map(environment.get, _CA_VARIABLES)))
        return cls(http or either, https or either, tuple(exempt.lower().replace(",", " ").split()), tuple(ca_files))

    def proxy_for(self, url: URL) -> URL | None:
        """Raises ValueError, whose text does not quote the variable: it may hold a password."""
        named = self.https_proxy if url.scheme == "https" else self.http_proxy
        if not named or any(_covers(entry, url) for entry in self.no_proxy):
            return None
        proxy = None
        with contextlib.suppress(ValueError):
            proxy = URL(named if "://" in named else f"http://{named}")
        if proxy and not (proxy.host and proxy.scheme in ("http", "https")):
            proxy = None
        if _is_this_machine(url) and not (proxy and _is_this_machine(proxy)):
            # To a proxy on another machine, this address would mean that machine.
            return None
        if proxy is None:
            raise ValueError(f"{url.scheme.upper()}_PROXY is not the http:// or https:// URL of a proxy")
        return proxy


def _covers(entry: str, url: URL) -> bool:
    """Whether an entry of NO_PROXY names the URL: a host with its subdomains and maybe a port, or a range."""
    host = (url.host or "").rstrip(".")
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):([0-9]+)", entry):
        return int(with_port[2]) == url.port and _covers(with_port[1], url)
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    domain = entry.removeprefix("*").strip(".")
    is_alias = domain in ("localhost", "127.0.0.1") and _is_this_machine(url)
    return entry == "*" or is_alias or host == domain or host.endswith(f".{domain}")


def _is_this_machine(url: URL) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(url.host or "")
        return address.is_loopback or address.is_unspecified
    return f".{url.host}".endswith(".localhost")

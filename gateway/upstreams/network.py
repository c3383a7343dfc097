"""What every request to an upstream or its OAuth server goes by: the CAs to trust, the proxy and the User-Agent."""

import functools
import ssl
from pathlib import Path

from yarl import URL

from gateway import __version__
from gateway.config.config import HttpServer
from gateway.telemetry import logs
from gateway.upstreams.transport import NotSent

USER_AGENT = f"onceward/{__version__}"


def trust_for(server: HttpServer) -> ssl.SSLContext:
    """A server with a `ca` must be signed by it. Raises NotSent."""
    if server.ca:
        return _with_ca(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), server.ca)
    return _trust(server.network.ca_files)


def trust_for_issuers(server: HttpServer) -> ssl.SSLContext:
    """A private server often takes the tokens of a public issuer. Raises NotSent."""
    return _with_ca(_new_trust(server.network.ca_files), server.ca) if server.ca else _trust(server.network.ca_files)


def proxy_for(server: HttpServer, url: URL) -> URL | None:
    """Raises NotSent."""
    try:
        return server.network.proxy_for(url)
    except ValueError as error:
        raise NotSent(str(error)) from None


def _new_trust(ca_files: tuple[str, ...]) -> ssl.SSLContext:
    """The system's authorities, found as the SDK's client finds them, and those in the files."""
    import httpx2

    try:
        context = httpx2.create_ssl_context()
    except OSError:
        raise NotSent("the file that SSL_CERT_FILE names cannot be read, or holds no PEM certificate") from None
    # Python 3.13 turns this on, and then refuses the CAs of many companies' proxies, which other clients take.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    for file in ca_files:
        try:
            context.load_verify_locations(file)
        except OSError:
            logs.warning("ca_not_loaded", file=file, cause="it cannot be read, or holds no PEM certificate")
    return context


_trust = functools.lru_cache(16)(_new_trust)


def _with_ca(context: ssl.SSLContext, ca: Path) -> ssl.SSLContext:
    """Raises NotSent, which is shown to callers and so does not give the path."""
    try:
        context.load_verify_locations(ca)
    except ssl.SSLError:
        raise NotSent("the file that its ca setting names holds no PEM certificate") from None
    except OSError as error:
        raise NotSent(f"the file that its ca setting names cannot be read ({error.strerror})") from None
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context

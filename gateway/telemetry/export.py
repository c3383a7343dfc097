"""What the standard OTEL_* variables ask for, and keeping a collector's troubles from the gateway."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable

from opentelemetry.sdk.resources import Resource

_CLOSING_SECONDS = 2


def disabled() -> bool:
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def wanted(signal: str) -> bool:
    """`signal` is TRACES or METRICS."""
    endpoint = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    return bool(endpoint) and not disabled() and "otlp" in (os.environ.get(f"OTEL_{signal}_EXPORTER") or "otlp").lower()


def resource() -> Resource:
    found = Resource.create({"process.pid": os.getpid()})
    unnamed = str(found.attributes["service.name"]).startswith("unknown_service")
    return found.merge(Resource({"service.name": "onceward"})) if unnamed else found


class _WithoutValues(logging.Handler):
    """The exporters quote URLs, malformed headers and the collector's words. Only numbers and types are kept."""

    def emit(self, record: logging.LogRecord) -> None:
        values = record.args if isinstance(record.args, tuple) else ()
        record.args = tuple(it if isinstance(it, int | float) else f"<{type(it).__name__}>" for it in values)
        logging.getLogger().handle(record)


def hide_credentials() -> None:
    for name in ("opentelemetry", "urllib3"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_WithoutValues()], False


async def close(*shutdowns: Callable[[], object]) -> None:
    """Gives the last export a moment. The threads are daemons, since the loop's own are waited for at exit."""
    threads = [threading.Thread(target=shutdown, daemon=True) for shutdown in shutdowns]
    deadline = time.monotonic() + _CLOSING_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        await asyncio.to_thread(thread.join, max(0, deadline - time.monotonic()))

import pytest

from tests.support.collector import AT_ONCE, Collector


@pytest.fixture
async def collector(monkeypatch):
    """For gateways that start in this process. Name it ahead of `gateways`, so that it outlives them."""
    async with Collector().serving() as collector:
        for name, value in (AT_ONCE | {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.url}/v1/traces"}).items():
            monkeypatch.setenv(name, value)
        yield collector

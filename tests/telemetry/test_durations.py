import pytest
from opentelemetry.sdk.metrics import Histogram, MeterProvider
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from opentelemetry.trace import SpanKind

from gateway.telemetry.durations import Durations, Producer


@pytest.mark.parametrize("temporality", [AggregationTemporality.CUMULATIVE, AggregationTemporality.DELTA])
def test_histograms_are_what_the_sdks_own_would_be(temporality):
    durations = Durations()
    producer = Producer(durations, delta=temporality is AggregationTemporality.DELTA)
    reader = InMemoryMetricReader({Histogram: temporality}, metric_producers=[producer])
    meter = MeterProvider([reader], shutdown_on_exit=False).get_meter("the SDK's")
    bounds = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
    theirs = meter.create_histogram("mcp.client.operation.duration", "s", explicit_bucket_boundaries_advisory=bounds)

    for batch in ({"a": [0, 0.01, 0.011], "b": [300, 301]}, {"a": [2]}):
        for tool, times in batch.items():
            for seconds in times:
                theirs.record(seconds, {"tool": tool})
                durations.record(SpanKind.CLIENT, (("tool", tool),), seconds)
        expected, found = (
            [
                (
                    it.name,
                    it.unit,
                    it.data.aggregation_temporality,
                    point.attributes,
                    point.count,
                    round(point.sum, 9),
                    *point.bucket_counts,
                    *point.explicit_bounds,
                )
                for it in scope.metrics
                for point in it.data.data_points
            ]
            for scope in reader.get_metrics_data().resource_metrics[0].scope_metrics
        )
        assert found == expected != []

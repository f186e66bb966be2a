"""A user's component exports a gauge to each exporter by declaring a field of its statistics."""

import math
from dataclasses import dataclass, make_dataclass

import pytest
import trio
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from trioruntime import App, Component, ConfigError, Statistics, gauge
from trioruntime.cloudwatch import CloudWatchMetrics
from trioruntime.telemetry import OpenTelemetryMetrics, PrometheusMetrics


@dataclass(frozen=True, kw_only=True)
class CacheStatistics(Statistics):
    entries: int = gauge(description="Entries in the cache")
    oldest_age: float = gauge("seconds")
    size: int = gauge("bytes")
    undeclared: int = 7


class Cache(Component):
    def __init__(self, name, **figures):
        super().__init__(name=name)
        self.figures = figures

    def statistics(self):
        return CacheStatistics(state=self.state, **self.figures)


class Prometheus:
    names = ("trioruntime_entries", "trioruntime_oldest_age_seconds", "trioruntime_size_bytes")

    def __init__(self, local_aws):
        self.component = PrometheusMetrics()

    async def read(self):
        text = generate_latest(self.component.registry).decode()
        families = list(text_string_to_metric_families(text))
        assert len({family.name for family in families}) == len(families)
        samples = [each for family in families if family.type == "gauge" for each in family.samples]
        return {(each.name, each.labels["component"]): each.value for each in samples}


class OpenTelemetry:
    names = ("trioruntime.entries ", "trioruntime.oldest_age s", "trioruntime.size By")

    def __init__(self, local_aws):
        self.reader = InMemoryMetricReader()
        provider = MeterProvider([self.reader], shutdown_on_exit=False)
        self.component = OpenTelemetryMetrics(meter_provider=provider)

    async def read(self):
        [scope] = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {
            (f"{metric.name} {metric.unit}", point.attributes["component"]): point.value
            for metric in scope.metrics
            if type(metric.data).__name__ == "Gauge"
            for point in metric.data.data_points
        }


class CloudWatch:
    names = ("Entries Count", "OldestAge Seconds", "Size Bytes")

    def __init__(self, local_aws):
        self.aws = local_aws
        self.component = CloudWatchMetrics("Shop")

    async def read(self):
        earlier = len(self.aws.metric_data())
        await self.component.flush()
        return {
            (f"{each.name} {each.unit}", each.dimensions["component"]): list(each.counts)[-1]
            for each in self.aws.metric_data()[earlier:]
        }


@pytest.fixture(params=[Prometheus, OpenTelemetry, CloudWatch])
def exporter(request, local_aws):
    return request.param(local_aws)


async def values(exporter, component):
    """Return the entries, age and size that are exported for *component* a little later."""
    await trio.sleep(11)
    found = await exporter.read()
    assert not [name for name, _ in found if "undeclared" in name.lower()]
    return [found.get((name, component)) for name in exporter.names]


async def test_a_declared_field_is_exported_and_follows_its_value(exporter, autojump_clock):
    cache = Cache("cache", entries=3, oldest_age=1.5, size=2048)
    async with App(exporter.component, App(cache)).running():
        assert await values(exporter, "cache") == [3, 1.5, 2048]
        cache.figures.update(entries=True, oldest_age=None, size=-1)
        assert await values(exporter, "cache") == [1, None, -1]


@pytest.mark.parametrize("bad", [math.nan, math.inf, 10**400, "secret", [1]], ids=range(5))
async def test_a_bad_value_costs_only_its_own_gauge(exporter, bad, autojump_clock, caplog):
    caches = Cache("bad", entries=bad, size=5), Cache("good", entries=2)
    async with App(exporter.component, *caches).running():
        assert await values(exporter, "bad") == [None, 0, 5]
        assert await values(exporter, "good") == [2, 0, 0]
    assert "bad: the gauge entries is left out" in caplog.text
    assert "secret" not in caplog.text


async def test_statistics_that_raise_cost_only_their_own_gauges(exporter, autojump_clock, caplog):
    broken = Cache("broken", no_such_field=1)
    async with App(exporter.component, App(broken, Cache("good", entries=2))).running():
        assert await values(exporter, "good") == [2, 0, 0]
        assert await values(exporter, "broken") == [None, None, None]
    assert "broken failed to give its statistics" in caplog.text


async def test_a_gauge_that_first_shows_after_the_start_is_exported(exporter, autojump_clock):
    cache = Cache("cache", no_such_field=1)
    async with App(exporter.component, cache).running():
        await trio.sleep(1)
        cache.figures = {"entries": 4}
        assert await values(exporter, "cache") == [4, 0, 0]


async def test_each_part_of_a_component_has_gauges_of_its_own(exporter, autojump_clock):
    class Caches(Component):
        def statistics(self):
            parts = {
                name: CacheStatistics(state=self.state, size=len(name)) for name in ("a", "bc")
            }
            return Statistics(state=self.state, components=parts)

    async with App(exporter.component, Caches()).running():
        assert await values(exporter, "a") == [0, 0, 1]
        assert await values(exporter, "bc") == [0, 0, 2]


async def test_a_subclass_of_app_may_have_gauges(exporter, autojump_clock):
    class Shop(App):
        def statistics(self):
            return CacheStatistics(**vars(super().statistics()), entries=9)

    async with Shop(exporter.component, Cache("cache", entries=2), name="shop").running():
        assert await values(exporter, "shop") == [9, 0, 0]
        assert await values(exporter, "cache") == [2, 0, 0]


async def test_cloudwatch_gets_no_series_that_was_not_declared(local_aws, autojump_clock):
    async with App(CloudWatchMetrics("Shop"), Component()).running():
        await trio.sleep(120)
    assert local_aws.metric_data() == []


async def test_a_name_that_cloudwatch_refuses_costs_only_its_own_gauges(
    local_aws, autojump_clock, caplog
):
    exporter = CloudWatch(local_aws)
    async with App(exporter.component, Cache(" "), Cache("caché", entries=2)).running():
        assert await values(exporter, "cach\\xe9") == [2, 0, 0]
    assert "metrics cannot send a gauge" in caplog.text


@pytest.mark.parametrize("name", ["größe", "_size", "Size", "stage_events", "restarts_total"])
def test_a_name_that_an_exporter_cannot_use_is_refused_where_it_is_declared(name):
    with pytest.raises(ConfigError, match=f"Mine: a gauge must be .* got '{name}'"):
        make_dataclass("Mine", [(name, int, gauge())], bases=(Statistics,), frozen=True)


def test_an_unknown_unit_is_refused():
    with pytest.raises(ConfigError, match="unit must be 'seconds', 'bytes' or None, got 'ms'"):
        gauge("ms")

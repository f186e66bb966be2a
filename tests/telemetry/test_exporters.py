import sys

import prometheus_client
import pytest
import trio
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client.parser import text_string_to_metric_families

from tests.sqs.helpers import Handler, fill
from trioruntime import App, ConfigError, Job, Observation, StartError
from trioruntime.aws import AwsError
from trioruntime.cloudwatch import CloudWatchLogs
from trioruntime.local import Fault
from trioruntime.sqs import Consumer, Publisher
from trioruntime.telemetry import OpenTelemetryMetrics, PrometheusMetrics

INVOKED = {"component": "orders", "backend": "sqs", "stage": "invoke", "outcome": "success"}


def key(name, **labels):
    return name, frozenset(labels.items())


async def scrape(prometheus):
    async def receive():
        return {"type": "http.request"}

    async def send(message):
        sent.append(message)

    sent = []
    await prometheus.asgi_app({"type": "http", "headers": []}, receive, send)
    text = sent[-1]["body"].decode()
    families = text_string_to_metric_families(text)
    return {key(s.name, **s.labels): s.value for family in families for s in family.samples}


def collect(reader):
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    return {
        key(metric.name, **point.attributes): getattr(point, "sum", None) or point.value
        for metric in scope.metrics
        for point in metric.data.data_points
        if getattr(point, "sum", 1)
    }


def busy_app(local_aws, exporter):
    """After ten seconds it has two finished handlers and one running, and has restarted once."""
    crashes = [RuntimeError("once")]

    async def flaky():
        if crashes:
            raise crashes.pop()

    fill(local_aws.create_queue("orders"), "a:1", "b:2", "c:inf")
    logs = CloudWatchLogs("group", "stream", flush_interval=100)
    for line in "", "waits":
        logs.append(line)
    return App(exporter, logs, App(Consumer("orders", Handler()), Job(flaky)), shutdown_timeout=15)


async def test_prometheus_gives_stages_levels_restarts_and_shutdown_time(local_aws, autojump_clock):
    prometheus = PrometheusMetrics()
    async with busy_app(local_aws, prometheus).running():
        await trio.sleep(10)
        seen = await scrape(prometheus)
    assert seen[key("trioruntime_stage_events_total", **INVOKED)] == 2
    assert seen[key("trioruntime_stage_duration_seconds_sum", **INVOKED)] == 3
    assert seen[key("trioruntime_active_jobs", component="orders")] == 1
    assert seen[key("trioruntime_buffered_events", component="logs")] == 1
    assert seen[key("trioruntime_dropped_events_total", component="logs")] == 1
    assert seen[key("trioruntime_restarts_total", component="flaky")] == 1
    final = await scrape(prometheus)
    assert final[key("trioruntime_shutdown_duration_seconds", component="orders")] == 15


@pytest.mark.parametrize(("stage", "seconds"), [("invoke", 2), ("resize", 2), ("receive", None)])
async def test_prometheus_takes_a_stage_that_is_a_plain_str(stage, seconds):
    prometheus = PrometheusMetrics()
    [observer] = prometheus.app_observers
    labels = {**INVOKED, "stage": stage}
    async with App(prometheus).running():
        observer(Observation(**labels, seconds=2, count=3))
    seen = await scrape(prometheus)
    assert seen[key("trioruntime_stage_events_total", **labels)] == 3
    assert seen.get(key("trioruntime_stage_duration_seconds_sum", **labels)) == seconds


async def test_opentelemetry_gives_the_same_also_for_a_second_app(local_aws, autojump_clock):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    async with App(OpenTelemetryMetrics(meter_provider=provider)).running():
        pass
    async with busy_app(local_aws, OpenTelemetryMetrics(meter_provider=provider)).running():
        await trio.sleep(10)
        seen = collect(reader)
    assert seen[key("trioruntime.stage.events", **INVOKED)] == 2
    assert seen[key("trioruntime.stage.duration", **INVOKED)] == 3
    assert seen[key("trioruntime.jobs.active", component="orders")] == 1
    assert seen[key("trioruntime.events.buffered", component="logs")] == 1
    assert seen[key("trioruntime.events.dropped", component="logs")] == 1
    assert seen[key("trioruntime.restarts", component="flaky")] == 1
    assert collect(reader)[key("trioruntime.shutdown.duration", component="orders")] == 15


@pytest.mark.slow
async def test_ten_thousand_urls_bodies_and_errors_add_no_series(local_aws, autojump_clock, caplog):
    async def handler(body: str):
        raise RuntimeError(body)

    async def traffic(numbers):
        for number in numbers:
            url = f"{queue.url}-{number}"
            local_aws.inject("SendMessageBatch", Fault.error(f"Error{number}", message=url))
            with pytest.raises(AwsError):
                await publisher.send(url)
            queue.send(url)
        await trio.sleep(60)
        return set(await scrape(prometheus))

    caplog.set_level("CRITICAL", "trioruntime")
    queue, prometheus = local_aws.create_queue("orders"), PrometheusMetrics()
    publisher = Publisher(queue.url)
    async with App(prometheus, publisher, Consumer(queue.url, handler, retry=40_000)).running():
        assert await traffic([0]) == (series := await traffic(range(1, 10_001)))
    assert queue.statistics().received == 10_001
    assert "http" not in str(series)


async def test_an_injected_registry_keeps_its_own_and_serves_a_later_app():
    registry = prometheus_client.CollectorRegistry()
    prometheus_client.Counter("own", "The owner's", registry=registry).inc()
    for _ in range(2):
        async with App(PrometheusMetrics(registry=registry)).running():
            with pytest.raises(StartError, match="Duplicated"):
                await PrometheusMetrics(registry=registry).serve()
        assert registry.get_sample_value("own_total") == 1


@pytest.mark.parametrize(
    ("exporter", "module", "extra"),
    [
        (PrometheusMetrics, "prometheus_client", "prometheus"),
        (OpenTelemetryMetrics, "opentelemetry", "otel"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, exporter, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=f"'{extra}' extra"):
        exporter()

import contextlib
import math
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

import boto3
import pytest
import trio

from trioruntime import App, ConfigError, Observation, Periodic
from trioruntime.aws import AwsClient
from trioruntime.cloudwatch import CloudWatchMetrics
from trioruntime.local import Fault


def samples(local_aws, name, **dimensions):
    found = Counter()
    for datum in local_aws.metric_data(name):
        if dimensions.items() <= datum.dimensions.items():
            found.update(datum.counts)
    return found


@pytest.fixture
def metrics(local_aws):
    return CloudWatchMetrics("Shop")


async def test_samples_travel_as_values_with_counts(
    local_aws, metrics, autojump_clock, monkeypatch
):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)  # All in one minute.
    async with metrics.running():
        for value in 1, 2, 2:
            metrics.record("Size", value, unit="Bytes", dimensions={"a": "1", "b": "2"})
        metrics.record("Size", 2, unit="Bytes", dimensions={"b": "2", "a": "1"})
        await trio.sleep(61)
        [datum] = local_aws.metric_data()
    assert (datum.namespace, datum.name, datum.unit) == ("Shop", "Size", "Bytes")
    assert (datum.dimensions, datum.counts) == ({"a": "1", "b": "2"}, {1: 1, 2: 3})


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"value": math.nan}, "finite"),
        ({"value": math.inf}, "finite"),
        ({"value": 10**400}, "finite"),
        ({"name": ""}, "name"),
        ({"unit": "Metres"}, "unit"),
        ({"dimensions": {"shop": ""}}, "dimension 'shop'"),
        ({"dimensions": {"shop": "서울"}}, "ASCII"),
        ({"dimensions": {"shop": 7}}, "dimension 'shop'"),
        ({"dimensions": {":shop": "a"}}, "':'"),
        ({"dimensions": {str(n): "a" for n in range(31)}}, "30 dimensions"),
    ],
)
async def test_an_invalid_datum_is_refused_alone(
    local_aws, metrics, autojump_clock, arguments, says
):
    async with metrics.running():
        metrics.record("Good", 1)
        with pytest.raises(ValueError, match=says):
            metrics.record(**{"name": "Bad", "value": 1, **arguments})
    assert [datum.name for datum in local_aws.metric_data()] == ["Good"]


async def test_calls_stay_within_the_limits_on_values_datums_and_bytes(
    local_aws, metrics, autojump_clock
):
    wide = {f"d{n}": '"' * 1000 for n in range(29)}
    async with metrics.running():
        for number in range(60_000):
            metrics.record("Many", -number / 7e100)
        for number in range(1500):
            metrics.record("Narrow", 1, dimensions={"n": str(number)})
        for number in range(40):
            metrics.record("Wide", 1, dimensions={"n": str(number), **wide})
    totals = [samples(local_aws, name).total() for name in ("Many", "Narrow", "Wide")]
    assert totals == [60_000, 1500, 40]


async def test_series_past_the_bound_are_counted_as_dropped(local_aws, autojump_clock):
    seen = []
    metrics = CloudWatchMetrics("Shop", max_series=3, shutdown_observers=[seen.append])
    async with metrics.running():
        for number in [*range(10), 0]:
            metrics.record("Orders", 1, dimensions={"user": str(number)})
    assert (samples(local_aws, "Orders"), seen[0].dropped) == ({1: 4}, 7)


async def test_a_failed_batch_merges_with_what_came_after(local_aws, metrics, autojump_clock):
    local_aws.inject("PutMetricData", Fault.refuse(), times=20)
    async with metrics.running():
        for _ in range(300):
            metrics.record("Orders", 1)
            await trio.sleep(1)
    assert samples(local_aws, "Orders") == {1: 300}


async def test_its_observer_publishes_the_stages_of_the_others(local_aws, metrics, autojump_clock):
    tick = Periodic(trio.sleep, 0.25, every=60, name="tick")
    async with App(metrics, tick, observers=[metrics.observer]).running():
        await trio.sleep(150)
    assert samples(local_aws, "Duration", component="tick", stage="invoke") == {0.25: 3}
    assert samples(local_aws, "Events", component="tick", stage="shutdown") == {1: 1}
    assert (metrics.statistics().buffered_events, metrics.statistics().dropped_events) == (0, 0)


@pytest.mark.parametrize(
    ("stage", "durations"), [("invoke", {0.5: 1}), ("resize", {0.5: 1}), ("receive", {})]
)
async def test_its_observer_takes_a_stage_that_is_a_plain_str(
    local_aws, metrics, autojump_clock, stage, durations
):
    async with metrics.running():
        metrics.observer(Observation("images", "custom", stage, "success", seconds=0.5, count=3))
    assert samples(local_aws, "Events", stage=stage) == {3: 1}
    assert samples(local_aws, "Duration", stage=stage) == durations


async def test_a_request_is_counted_with_its_route_and_without(local_aws, metrics, autojump_clock):
    async with metrics.running():
        metrics.observer(Observation("http", "http", "request", "success", route="/caf\xe9/{id}"))
    for name in "Events", "Duration":
        routes = [datum.dimensions.get("route") for datum in local_aws.metric_data(name)]
        assert Counter(routes) == {None: 1, r"/caf\xe9/{id}": 1}


async def test_boto3_reads_the_samples_back_from_moto(moto_url):
    aws = AwsClient(endpoint_url=moto_url)
    async with aws, CloudWatchMetrics("ReadBack", aws=aws).running() as metrics:
        for value in 1, 5, 5:
            metrics.record("Size", value, unit="Bytes", dimensions={"shop": "a"})
    with contextlib.closing(boto3.client("cloudwatch", endpoint_url=moto_url)) as client:
        points = client.get_metric_statistics(
            Namespace="ReadBack",
            MetricName="Size",
            Dimensions=[{"Name": "shop", "Value": "a"}],
            StartTime=datetime.now(UTC) - timedelta(minutes=30),
            EndTime=datetime.now(UTC) + timedelta(minutes=30),
            Period=3600,
            Statistics=["Sum", "SampleCount", "Maximum"],
        )["Datapoints"]
    assert [(each["Sum"], each["SampleCount"], each["Maximum"]) for each in points] == [(11, 3, 5)]


@pytest.mark.parametrize("namespace", ["", "AWS/SQS", ":shop", "상점"])
def test_a_bad_namespace_is_refused(namespace):
    with pytest.raises(ConfigError, match="namespace must be"):
        CloudWatchMetrics(namespace)


async def test_a_flush_sends_all_that_came_before_it(local_aws, metrics, autojump_clock):
    local_aws.latency = 1
    async with metrics.running(), trio.open_nursery() as nursery:
        for number in range(2500):
            metrics.record(f"m{number}", 1)
        nursery.start_soon(metrics.flush)
        await trio.sleep(0.5)
        for _ in range(600):
            metrics.record("m1500", 1)
        await trio.sleep(3)
        assert len({datum.name for datum in local_aws.metric_data()}) == 2500

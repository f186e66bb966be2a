import contextlib
import time

import boto3
import pytest
import trio

from trioruntime.aws import AwsClient, AwsError
from trioruntime.local import LocalAws

NAMES = {"logGroupName": "group", "logStreamName": "stream"}


def event(message="a", hours_ago=0):
    return {"message": message, "timestamp": int((time.time() - hours_ago * 3600) * 1000)}


@pytest.mark.parametrize(
    ("events", "says"),
    [
        ([], "1 to 10,000"),
        ([event()] * 10_001, "1 to 10,000"),
        ([event("")], "empty"),
        ([event("x" * (2**20 - 25))], "1,048,576"),
        ([event(), event(hours_ago=1)], "chronological"),
        ([event(hours_ago=25), event()], "24 hours"),
    ],
)
async def test_a_batch_of_logs_that_breaks_a_rule_fails_whole(local_aws, events, says):
    async with AwsClient() as aws:
        await aws.call("logs", "CreateLogGroup", logGroupName="group")
        await aws.call("logs", "CreateLogStream", **NAMES)
        with pytest.raises(AwsError, match=says):
            await aws.call("logs", "PutLogEvents", logEvents=events, **NAMES)
        assert await aws.call("logs", "GetLogEvents", **NAMES) == {"events": []}


@pytest.mark.parametrize(
    "bad",
    [
        [{"MetricName": "a", "Value": 1}] * 1000,
        [{"MetricName": "a", "Values": list(range(151))}],
        [{"MetricName": "a", "Values": [1, 2], "Counts": [1]}],
        [{"MetricName": "a", "Value": "NaN"}],
        [{"MetricName": "a", "Value": 1, "Unit": "Metres"}],
        [{"MetricName": "a", "Value": 1, "Timestamp": 0}],
        [{"MetricName": "a", "Value": 1, "Dimensions": [{"Name": "a", "Value": " "}]}],
    ],
)
async def test_one_invalid_datum_fails_the_whole_call(local_aws, bad):
    data = [{"MetricName": "good", "Value": 1}, *bad]
    async with AwsClient() as aws:
        with pytest.raises(AwsError) as raised:
            await aws.call("cloudwatch", "PutMetricData", Namespace="Shop", MetricData=data)
    assert raised.value.matches("InvalidParameterValue")
    assert local_aws.metric_data() == []


async def test_boto3_can_put_metrics_that_it_compresses():
    def put(url):
        with contextlib.closing(boto3.client("cloudwatch", endpoint_url=url)) as client:
            data = [{"MetricName": "Orders", "Value": number} for number in range(1000)]
            client.put_metric_data(Namespace="Shop", MetricData=data)

    local = LocalAws()
    async with local.serving() as url:
        await trio.to_thread.run_sync(put, url)
    assert len(local.metric_data("Orders")) == 1000

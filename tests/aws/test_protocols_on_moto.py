"""The query and REST protocols, against moto's server."""

import json
import random
import uuid
from datetime import datetime

import msgspec
import pytest

from tests.aws.servers import failure_of
from trioruntime.aws import AwsClient
from trioruntime.aws._override import EndpointOverride

ODD_KEYS = ["a b+c", "100%25", "naïve/日本語", "a//b", "q?x=1&y#z", "~'()*!", "...", "a/.b/c."]


@pytest.fixture
async def aws(moto_url):
    async with AwsClient(endpoint_url=moto_url, region="us-east-1") as aws:
        yield aws.with_options(timeout=60)


@pytest.fixture
async def bucket(aws):
    name = uuid.uuid4().hex
    await aws.call("s3", "CreateBucket", Bucket=name)
    return name


@pytest.mark.parametrize("size", [0, 5, 3_000_000])
async def test_an_object_is_bytes_both_ways(aws, bucket, size):
    body = random.Random(size).randbytes(size)
    await aws.call("s3", "PutObject", Bucket=bucket, Key="k", Body=body, Metadata={"a": "b"})
    got = await aws.call("s3", "GetObject", Bucket=bucket, Key="k")
    assert type(got["Body"]) is bytes
    assert (got["Body"], got["Metadata"]) == (body, {"a": "b"})
    head = await aws.call("s3", "HeadObject", Bucket=bucket, Key="k")
    assert head["ContentLength"] == size
    assert isinstance(head["LastModified"], datetime)
    assert await aws.call("s3", "DeleteObject", Bucket=bucket, Key="k") == {}
    assert (await failure_of(aws, "s3", "GetObject", Bucket=bucket, Key="k")).code == "NoSuchKey"
    assert (await failure_of(aws, "s3", "HeadObject", Bucket=bucket, Key="k")).code == "404"


async def test_odd_keys_are_stored_and_listed_as_they_were_given(aws, bucket):
    for key in ODD_KEYS:
        await aws.call("s3", "PutObject", Bucket=bucket, Key=key, Body=key.encode())
        assert (await aws.call("s3", "GetObject", Bucket=bucket, Key=key))["Body"] == key.encode()
    listing = await aws.call("s3", "ListObjectsV2", Bucket=bucket)
    assert {item["Key"] for item in listing["Contents"]} == set(ODD_KEYS)


async def test_a_range_and_a_buckets_location_can_be_read(aws, bucket):
    await aws.call("s3", "PutObject", Bucket=bucket, Key="k", Body=b"0123456789")
    got = await aws.call("s3", "GetObject", Bucket=bucket, Key="k", Range="bytes=2-4")
    assert got["Body"] == b"234"
    assert await aws.call("s3", "GetBucketLocation", Bucket=bucket) == {"LocationConstraint": None}


async def test_what_is_published_to_a_topic_reaches_its_queue(aws):
    topic = (await aws.call("sns", "CreateTopic", Name="protocols"))["TopicArn"]
    queue = (await aws.call("sqs", "CreateQueue", QueueName="from-protocols"))["QueueUrl"]
    arn = "arn:aws:sqs:us-east-1:123456789012:from-protocols"
    await aws.call("sns", "Subscribe", TopicArn=topic, Protocol="sqs", Endpoint=arn)
    texts = ["a+b & <c>=é", "x y" * 30_000]
    entries = [{"Id": str(index), "Message": text} for index, text in enumerate(texts)]
    sent = await aws.call("sns", "PublishBatch", TopicArn=topic, PublishBatchRequestEntries=entries)
    assert [entry["Id"] for entry in sent["Successful"]] == ["0", "1"]
    received = await aws.call("sqs", "ReceiveMessage", QueueUrl=queue, MaxNumberOfMessages=10)
    assert [json.loads(item["Body"])["Message"] for item in received["Messages"]] == texts
    error = await failure_of(aws, "sns", "Publish", TopicArn=f"{topic}-not", Message="hello")
    assert (error.code, error.status) == ("NotFound", 404)


async def test_a_reply_can_be_converted_to_a_type(aws):
    class Identity(msgspec.Struct, rename="pascal"):
        account: str

    assert await aws.call_as(Identity, "sts", "GetCallerIdentity") == Identity("123456789012")


@pytest.mark.slow
async def test_ec2s_protocol_gives_results_and_errors(aws):
    found = await aws.call("ec2", "DescribeRegions", RegionNames=["eu-west-1"])
    assert [region["RegionName"] for region in found["Regions"]] == ["eu-west-1"]
    error = await failure_of(aws, "ec2", "DescribeVpcs", VpcIds=["vpc-0"])
    assert error.code == "InvalidVpcID.NotFound"


async def test_rest_json_gives_results_and_errors(aws):
    await aws.call("scheduler", "CreateScheduleGroup", Name="nightly")
    assert (await aws.call("scheduler", "GetScheduleGroup", Name="nightly"))["Name"] == "nightly"
    error = await failure_of(aws, "scheduler", "GetScheduleGroup", Name="weekly")
    assert error.code == "ResourceNotFoundException"


async def test_a_stand_in_serves_them_whatever_the_users_settings(moto_url, bucket, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "missing")
    monkeypatch.setenv("AWS_USE_FIPS_ENDPOINT", "true")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "many")
    with EndpointOverride(region="us-east-1", endpoint_url=moto_url).installed():
        async with AwsClient() as aws:
            await aws.call("s3", "PutObject", Bucket=bucket, Key="k", Body=b"v")
            assert (await aws.call("s3", "GetObject", Bucket=bucket, Key="k"))["Body"] == b"v"
            assert "Topics" in await aws.call("sns", "ListTopics")
            assert "Account" in await aws.call("sts", "GetCallerIdentity")

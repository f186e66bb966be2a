"""What LocalAws and moto agree on about SNS, S3 and STS, as boto3 sees it."""

import base64
import hashlib
import io
import json
import uuid
import zlib
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import boto3
import pytest
from botocore.exceptions import ClientError

from tests.local.helpers import text
from trioruntime.cli._endpoint import serving_in_thread
from trioruntime.local import LocalAws

BODY = 'Zoë said "✓ 🚚" & <left> a+b=c%20\r\n'


@pytest.fixture(scope="module", params=["server", "moto"])
def clients(request):
    with ExitStack() as stack:
        if request.param == "moto":
            url = request.getfixturevalue("moto_url")
        else:
            url = stack.enter_context(serving_in_thread(LocalAws(), 0))
        session = boto3.Session("testing", "testing", region_name="us-east-1")
        yield SimpleNamespace(
            **{
                name: stack.enter_context(closing(session.client(name, endpoint_url=url)))
                for name in ("sns", "sqs", "s3", "sts")
            }
        )


@pytest.fixture
def sns(clients):
    return clients.sns


@pytest.fixture
def s3(clients):
    return clients.s3


@pytest.fixture
def bucket(s3):
    name = uuid.uuid4().hex
    s3.create_bucket(Bucket=name)
    return name


def refused(code):
    return pytest.raises(ClientError, check=lambda error: error.response["Error"]["Code"] == code)


def make_topic(sns, **attributes):
    name = uuid.uuid4().hex + (".fifo" if "FifoTopic" in attributes else "")
    return sns.create_topic(Name=name, Attributes=attributes)["TopicArn"]


class Subscriber:
    """A new queue that is subscribed to *topic*."""

    def __init__(self, clients, topic, **attributes):
        self.sqs = clients.sqs
        fifo = {"FifoQueue": "true"} if topic.endswith(".fifo") else {}
        name = uuid.uuid4().hex + (".fifo" if fifo else "")
        self.url = self.sqs.create_queue(QueueName=name, Attributes=fifo)["QueueUrl"]
        described = self.sqs.get_queue_attributes(QueueUrl=self.url, AttributeNames=["QueueArn"])
        self.queue_arn = described["Attributes"]["QueueArn"]
        self.arn = clients.sns.subscribe(
            TopicArn=topic, Protocol="sqs", Endpoint=self.queue_arn, Attributes=attributes
        )["SubscriptionArn"]

    def receive(self):
        everything = {"MessageAttributeNames": ["All"], "MessageSystemAttributeNames": ["All"]}
        reply = self.sqs.receive_message(QueueUrl=self.url, MaxNumberOfMessages=10, **everything)
        return reply.get("Messages", [])

    def bodies(self):
        return [message["Body"] for message in self.receive()]


def test_the_callers_account_is_the_one_in_a_topics_arn(clients, sns):
    identity = clients.sts.get_caller_identity()
    assert identity["Arn"].startswith("arn:aws:")
    assert make_topic(sns).startswith(f"arn:aws:sns:us-east-1:{identity['Account']}:")


def test_a_topic_is_made_once_then_listed_changed_and_deleted(sns):
    def listed():
        return list(sns.get_paginator("list_topics").paginate().search("Topics[].TopicArn"))

    topic = make_topic(sns)
    assert sns.create_topic(Name=topic.rpartition(":")[2])["TopicArn"] == topic
    assert listed().count(topic) == 1
    sns.set_topic_attributes(TopicArn=topic, AttributeName="DisplayName", AttributeValue="A & B")
    attributes = sns.get_topic_attributes(TopicArn=topic)["Attributes"]
    assert (attributes["TopicArn"], attributes["DisplayName"]) == (topic, "A & B")
    sns.delete_topic(TopicArn=topic)
    sns.delete_topic(TopicArn=topic)
    assert topic not in listed()
    with pytest.raises(sns.exceptions.NotFoundException):
        sns.publish(TopicArn=topic, Message="a")


def test_one_queue_gets_an_envelope_and_another_the_raw_message(clients, sns):
    topic = make_topic(sns)
    wrapped = Subscriber(clients, topic)
    raw = Subscriber(clients, topic, RawMessageDelivery="true")
    attributes = {"name": text("Zoë"), "count": text("3", "Number")}
    sent = sns.publish(TopicArn=topic, Message=BODY, Subject="Hi", MessageAttributes=attributes)
    [message] = raw.receive()
    assert (message["Body"], message["MessageAttributes"]) == (BODY, attributes)
    [message] = wrapped.receive()
    assert "MessageAttributes" not in message
    envelope = json.loads(message["Body"])
    assert (
        abs(datetime.fromisoformat(envelope.pop("Timestamp")) - datetime.now(UTC)).total_seconds()
        < 100
    )
    for name in ("Signature", "SignatureVersion", "SigningCertURL", "UnsubscribeURL"):
        assert envelope.pop(name)
    assert envelope == {
        "Type": "Notification",
        "MessageId": sent["MessageId"],
        "TopicArn": topic,
        "Subject": "Hi",
        "Message": BODY,
        "MessageAttributes": {
            "name": {"Type": "String", "Value": "Zoë"},
            "count": {"Type": "Number", "Value": "3"},
        },
    }


def test_a_subscription_is_listed_changed_and_ended(clients, sns):
    topic = make_topic(sns)
    subscriber = Subscriber(clients, topic)
    [listed] = sns.list_subscriptions_by_topic(TopicArn=topic)["Subscriptions"]
    assert (listed["SubscriptionArn"], listed["Endpoint"]) == (subscriber.arn, subscriber.queue_arn)
    assert listed in sns.get_paginator("list_subscriptions").paginate().search("Subscriptions")
    sns.set_subscription_attributes(
        SubscriptionArn=subscriber.arn, AttributeName="RawMessageDelivery", AttributeValue="true"
    )
    described = sns.get_subscription_attributes(SubscriptionArn=subscriber.arn)
    assert described["Attributes"]["RawMessageDelivery"] == "true"
    sns.publish(TopicArn=topic, Message="before")
    sns.unsubscribe(SubscriptionArn=subscriber.arn)
    sns.publish(TopicArn=topic, Message="after")
    assert subscriber.bodies() == ["before"]


def test_a_fifo_topic_keeps_a_batchs_order_and_drops_repeats(clients, sns):
    topic = make_topic(sns, FifoTopic="true")
    subscriber = Subscriber(clients, topic, RawMessageDelivery="true")
    entries = [
        {"Id": body, "Message": body, "MessageGroupId": "g", "MessageDeduplicationId": body}
        for body in "jihgfedcba"
    ]
    for _ in range(2):
        reply = sns.publish_batch(TopicArn=topic, PublishBatchRequestEntries=entries)
        assert [entry["Id"] for entry in reply["Successful"]] == list("jihgfedcba")
        assert reply["Failed"] == []
    messages = subscriber.receive()
    assert [message["Body"] for message in messages] == list("jihgfedcba")
    assert messages[0]["Attributes"]["MessageGroupId"] == "g"
    counts = clients.sqs.get_queue_attributes(QueueUrl=subscriber.url, AttributeNames=["All"])
    assert counts["Attributes"]["ApproximateNumberOfMessages"] == "0"


def test_a_structured_message_gives_a_queue_its_own_text(clients, sns):
    topic = make_topic(sns)
    subscriber = Subscriber(clients, topic)
    for texts in ({"default": "a", "sqs": "b"}, {"default": "c", "email": "d"}):
        sns.publish(TopicArn=topic, Message=json.dumps(texts), MessageStructure="json")
    assert [json.loads(body)["Message"] for body in subscriber.bodies()] == ["b", "c"]


@pytest.mark.parametrize("scope", ["MessageAttributes", "MessageBody"])
def test_a_filter_policy_chooses_the_messages(clients, sns, scope):
    messages = [{"kind": "paid", "total": 5}, {"kind": "placed", "total": 50}, {"other": "x"}]
    cases = [
        ({"kind": ["paid", "lost"]}, [0]),
        ({"kind": [{"prefix": "p"}], "total": [{"numeric": [">", 5, "<=", 50]}]}, [1]),
        ({"kind": [{"suffix": "id"}]}, [0]),
        ({"kind": [{"anything-but": ["paid"]}]}, [1]),
        ({"kind": [{"exists": True}]}, [0, 1]),
        ({"kind": [{"exists": False}]}, [2]),
    ]
    topic = make_topic(sns)
    subscribers = [
        Subscriber(clients, topic, FilterPolicyScope=scope, FilterPolicy=json.dumps(policy))
        for policy, _ in cases
    ]
    for fields in messages:
        attributes = {
            name: text(str(value), "Number" if name == "total" else "String")
            for name, value in fields.items()
        }
        sns.publish(TopicArn=topic, Message=json.dumps(fields), MessageAttributes=attributes)
    for subscriber, (policy, indexes) in zip(subscribers, cases, strict=True):
        received = [json.loads(json.loads(body)["Message"]) for body in subscriber.bodies()]
        assert received == [messages[index] for index in indexes], policy


@pytest.mark.parametrize(
    ("attributes", "params"),
    [
        ({}, {"Message": "a" * (2**18 + 1)}),
        ({}, {"Subject": "a" * 101}),
        ({}, {"MessageDeduplicationId": "a"}),
        ({"FifoTopic": "true"}, {"MessageDeduplicationId": "a"}),
        ({"FifoTopic": "true"}, {"MessageGroupId": "g"}),
    ],
    ids=["long", "subject", "not FIFO", "no group", "no deduplication id"],
)
def test_a_bad_message_is_refused(sns, attributes, params):
    topic = make_topic(sns, **attributes)
    with pytest.raises(ClientError, match="Parameter"):
        sns.publish(TopicArn=topic, **{"Message": "a"} | params)


@pytest.mark.parametrize(
    ("ids", "code"),
    [("abcdefghijk", "TooManyEntriesInBatchRequest"), ("aa", "BatchEntryIdsNotDistinct")],
)
def test_a_bad_batch_is_refused_whole(sns, ids, code):
    entries = [{"Id": each, "Message": "a"} for each in ids]
    with refused(code):
        sns.publish_batch(TopicArn=make_topic(sns), PublishBatchRequestEntries=entries)


@pytest.mark.parametrize("key", ["plain", "a b+c%20/Zoë?x=1&y#🚚", "a//b/"])
def test_an_object_is_written_read_listed_and_deleted(s3, bucket, key):
    body = bytes(range(256))
    where = {"Bucket": bucket, "Key": key}
    put = s3.put_object(**where, Body=body, ContentType="a/b", Metadata={"shop": "7"})
    assert put["ETag"] == f'"{hashlib.md5(body).hexdigest()}"'
    got = s3.get_object(**where)
    assert got["Body"].read() == body
    for reply in (got, s3.head_object(**where)):
        assert (reply["ContentLength"], reply["ContentType"]) == (256, "a/b")
        assert (reply["ETag"], reply["Metadata"]) == (put["ETag"], {"shop": "7"})
        assert abs(reply["LastModified"] - datetime.now(UTC)) < timedelta(seconds=100)
    [listed] = s3.list_objects_v2(Bucket=bucket)["Contents"]
    assert (listed["Key"], listed["Size"], listed["ETag"]) == (key, 256, put["ETag"])
    for _ in range(2):
        assert s3.delete_object(**where)["ResponseMetadata"]["HTTPStatusCode"] == 204
    with pytest.raises(s3.exceptions.NoSuchKey):
        s3.get_object(**where)
    with refused("404"):
        s3.head_object(**where)


def test_a_bucket_is_deleted_only_when_empty(s3, bucket):
    s3.head_bucket(Bucket=bucket)
    assert bucket in [each["Name"] for each in s3.list_buckets()["Buckets"]]
    s3.put_object(Bucket=bucket, Key="a", Body=b"")
    with refused("BucketNotEmpty"):
        s3.delete_bucket(Bucket=bucket)
    s3.delete_object(Bucket=bucket, Key="a")
    s3.delete_bucket(Bucket=bucket)
    with pytest.raises(s3.exceptions.NoSuchBucket):
        s3.put_object(Bucket=bucket, Key="a", Body=b"a")


def test_a_listing_has_pages_prefixes_and_a_delimiter(s3, bucket):
    def listed(field, **params):
        pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, **params)
        return list(filter(None, pages.search(field)))

    keys = ["a", "b/1", "b/2", "b/c/3", "d e/4", "f"]
    for key in reversed(keys):
        s3.put_object(Bucket=bucket, Key=key, Body=b"")
    assert listed("Contents[].Key", MaxKeys=4) == keys
    assert listed("KeyCount", MaxKeys=4) == [4, 2]
    assert listed("Contents[].Key", StartAfter="b/2") == keys[3:]
    assert listed("Contents[].Key", Prefix="b/", Delimiter="/") == ["b/1", "b/2"]
    assert listed("CommonPrefixes[].Prefix", Delimiter="/", MaxKeys=1) == ["b/", "d e/"]


def test_a_stored_checksum_comes_back(s3, bucket):
    s3.put_object(Bucket=bucket, Key="a", Body=b"abc", ChecksumAlgorithm="CRC32")
    got = s3.get_object(Bucket=bucket, Key="a", ChecksumMode="ENABLED")
    assert got["Body"].read() == b"abc"
    assert base64.b64decode(got["ChecksumCRC32"]) == zlib.crc32(b"abc").to_bytes(4)


def test_ranges_and_conditions_are_obeyed(s3, bucket):
    where = {"Bucket": bucket, "Key": "a"}
    etag = s3.put_object(**where, Body=b"0123456789", IfNoneMatch="*")["ETag"]
    for wanted, part in {"2-4": b"234", "8-": b"89", "8-99": b"89", "-3": b"789"}.items():
        assert s3.get_object(**where, Range=f"bytes={wanted}", IfMatch=etag)["Body"].read() == part
    with refused("InvalidRange"):
        s3.get_object(**where, Range="bytes=10-")
    with refused("PreconditionFailed"):
        s3.put_object(**where, Body=b"other", IfNoneMatch="*")
    with refused("PreconditionFailed"):
        s3.get_object(**where, IfMatch='"other"')
    with refused("304"):
        s3.get_object(**where, IfNoneMatch=etag)


def test_a_large_object_downloads_in_parts(s3, bucket):
    body = b"0123456" * 1_300_000
    s3.put_object(Bucket=bucket, Key="a", Body=body)
    downloaded = io.BytesIO()
    s3.download_fileobj(bucket, "a", downloaded)
    assert downloaded.getvalue() == body

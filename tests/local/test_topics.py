"""SNS's rules that moto does not enforce, and what a test can do with a `LocalTopic`."""

import json

import httpx
import pytest
import trio

from tests.local.helpers import refused, text
from trioruntime.aws import AwsClient
from trioruntime.local import Fault, LocalAws


@pytest.fixture
def topic(local, queue):
    topic = local.create_topic("events")
    topic.subscribe(queue, raw=True)
    return topic


def bodies(queue):
    return [message.body for message in queue.messages()]


async def publish_batch(aws, topic, *messages, **params):
    entries = [{"Id": str(i), "Message": each} | params for i, each in enumerate(messages)]
    return await aws.call(
        "sns", "PublishBatch", TopicArn=topic.arn, PublishBatchRequestEntries=entries
    )


@pytest.mark.parametrize("limit", [1024, 2**18, 2**20])
def test_the_size_limit_counts_bytes_and_attributes(local, limit):
    topic = local.create_topic("events", max_message_size=limit)
    body = "é" * (limit // 2 - 4)
    topic.send(body, attributes={"a": "b"})
    with pytest.raises(ValueError, match="too long"):
        topic.send(body, attributes={"a": "bc"})


async def test_the_size_limit_holds_for_the_sum_of_a_batch(aws, topic, queue):
    half = "a" * 2**17
    with refused("BatchRequestTooLong"):
        await publish_batch(aws, topic, half, half + "a")
    with refused("EmptyBatchRequest"):
        await publish_batch(aws, topic)
    await publish_batch(aws, topic, half, half)
    change = {"AttributeName": "MaximumMessageSize", "AttributeValue": str(2**19)}
    await aws.call("sns", "SetTopicAttributes", TopicArn=topic.arn, **change)
    await publish_batch(aws, topic, half, half, half)
    assert queue.statistics().sent == 5


@pytest.mark.parametrize(
    ("params", "code"),
    [
        ({"Message": ""}, "InvalidParameter"),
        ({"Subject": ""}, "InvalidParameter"),
        ({"Subject": "a" * 100}, "InvalidParameter"),
        ({"Subject": "a\nb"}, "InvalidParameter"),
        ({"MessageGroupId": "a b"}, "InvalidParameter"),
        ({"MessageStructure": "json"}, "InvalidParameter"),
        ({"TopicArn": "events"}, "InvalidParameter"),
        ({"MessageAttributes": {"a": text("")}}, "ParameterValueInvalid"),
        ({"MessageAttributes": {"a": text("x", "Number")}}, "ParameterValueInvalid"),
    ],
)
async def test_a_bad_message_is_refused_and_not_delivered(aws, topic, queue, params, code):
    with refused(code):
        await aws.call("sns", "Publish", **{"TopicArn": topic.arn, "Message": "a"} | params)
    assert bodies(queue) == []


async def test_binary_attributes_arrive_raw_and_wrapped(aws, local, topic, queue):
    topic.subscribe(wrapped := local.create_queue("wrapped"))
    await publish_batch(
        aws, topic, "a", MessageAttributes={"b": {"DataType": "Binary", "BinaryValue": b"\0\xff"}}
    )
    assert queue.messages()[0].attributes == {"b": b"\0\xff"}
    envelope = json.loads(bodies(wrapped)[0])
    assert envelope["MessageAttributes"] == {"b": {"Type": "Binary", "Value": "AP8="}}


def test_raw_delivery_drops_a_message_with_eleven_attributes(local, topic, queue, caplog):
    topic.subscribe(wrapped := local.create_queue("wrapped"))
    for count in (10, 11):
        topic.send(str(count), attributes={f"a{index}": index for index in range(count)})
    assert bodies(queue) == ["10"]
    assert len(bodies(wrapped)) == 2
    assert "may have 10 at most" in caplog.text


async def test_a_message_for_a_deleted_queue_goes_to_the_dead_letter_queue(
    aws, local, topic, queue
):
    dead = local.create_queue("dead")
    await aws.call(
        "sns",
        "SetSubscriptionAttributes",
        SubscriptionArn=topic.subscribe(queue, raw=True),
        AttributeName="RedrivePolicy",
        AttributeValue=json.dumps({"deadLetterTargetArn": dead.arn}),
    )
    topic.send("delivered")
    local.delete_queue(queue.name)
    topic.send("undeliverable")
    assert bodies(dead) == ["undeliverable"]


async def test_a_fifo_topic_numbers_messages_and_deduplicates_for_five_minutes(
    aws, local, queue, autojump_clock
):
    topic = local.create_topic("events.fifo", content_based_deduplication=True)
    topic.subscribe(queue)
    first, second = (await publish_batch(aws, topic, "a", "b", MessageGroupId="g"))["Successful"]
    assert int(first["SequenceNumber"]) < int(second["SequenceNumber"])
    await trio.sleep(299)
    assert (await publish_batch(aws, topic, "a", MessageGroupId="g"))["Successful"] == [first]
    await trio.sleep(2)
    await publish_batch(aws, topic, "a", MessageGroupId="g")
    envelopes = [json.loads(body) for body in bodies(queue)]
    assert [each["Message"] for each in envelopes] == ["a", "b", "a"]
    assert envelopes[0]["SequenceNumber"] == first["SequenceNumber"]
    assert "Signature" not in envelopes[0]


def test_a_standard_topic_passes_a_group_on(topic, queue):
    topic.send("a", group="tenant")
    assert queue.messages()[0].group == "tenant"


@pytest.mark.parametrize(
    ("policy", "body", "passes"),
    [
        ({"a": {"b": [1]}}, {"a": [{"b": 2}, {"b": [0, 1.0]}]}, True),
        ({"a": [1]}, {"a": True}, False),
        ({"a": [1]}, {"a": "1"}, False),
        ({"a": [{"equals-ignore-case": "PAID"}]}, {"a": "Paid"}, True),
        ({"a": [None]}, {"a": None}, True),
        ({"a": [None]}, {"b": 1}, False),
        ({"a": [{"exists": True}]}, {"a": 0}, True),
        ({"a": [{"exists": True}]}, {"a": {"b": 1}}, False),
        ({"a": [{"exists": False}]}, {}, False),
        ({"a": [{"anything-but": {"prefix": "x"}}]}, {"a": "xy"}, False),
        ({"a": [{"anything-but": {"prefix": "x"}}]}, {"a": "yx"}, True),
        ({"a": ["b"]}, "not JSON", False),
        ({}, "not JSON", True),
    ],
)
def test_a_filter_reads_the_body(local, queue, policy, body, passes):
    topic = local.create_topic("events")
    topic.subscribe(queue, filter_policy=policy, filter_on_body=True)
    topic.send(body)
    assert bool(bodies(queue)) == passes


async def test_a_filter_reads_each_item_of_an_array_attribute(aws, local, queue):
    topic = local.create_topic("events")
    topic.subscribe(queue, raw=True, filter_policy={"tags": ["b"]})
    for tags in ('["a"]', '["a", "b"]'):
        await publish_batch(
            aws, topic, tags, MessageAttributes={"tags": text(tags, "String.Array")}
        )
    assert bodies(queue) == ['["a", "b"]']


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        ({"$or": [{"a": [1]}, {"b": [1]}]}, "support \\$or"),
        ({"a": [{"cidr": "10.0.0.0/8"}]}, "'cidr'"),
        ({"a": [{"anything-but": {"wildcard": "*"}}]}, "anything-but takes"),
        ({"a": [{"numeric": [">", "1"]}]}, "numeric takes"),
        ({"a": "b"}, "lists or objects"),
        ({"a": []}, "not empty"),
        ({"a": {"b": [1]}}, "nested"),
        ({name: [1] for name in "abcdef"}, "5 keys"),
        ({name: list(range(13)) for name in "ab"}, "150 combinations"),
    ],
)
def test_a_policy_that_cannot_be_applied_is_refused(local, queue, policy, reason):
    topic = local.create_topic("events")
    with pytest.raises(ValueError, match=reason):
        topic.subscribe(queue, filter_policy=policy)
    topic.send("a")
    assert bodies(queue) == []


def test_a_repeat_must_agree_with_what_exists(local, topic, queue):
    assert local.create_topic("events") is local.topics["events"] is topic
    with pytest.raises(ValueError, match="different MaximumMessageSize"):
        local.create_topic("events", max_message_size=1024)
    with pytest.raises(ValueError, match="different RawMessageDelivery"):
        topic.subscribe(queue)
    with pytest.raises(ValueError, match="different FilterPolicy"):
        topic.subscribe(queue, raw=True, filter_policy={"a": [1]})
    local.delete_topic("events")
    assert not local.topics


async def test_topics_are_listed_a_hundred_to_a_page(aws, local):
    arns = [local.create_topic(f"t{index:03}").arn for index in range(101)]
    first = await aws.call("sns", "ListTopics")
    second = await aws.call("sns", "ListTopics", NextToken=first["NextToken"])
    assert [each["TopicArn"] for each in first["Topics"]] == arns[:100]
    assert second["Topics"] == [{"TopicArn": arns[100]}]
    assert "NextToken" not in second


async def test_faults_apply_and_calls_are_recorded(aws, local, topic, queue):
    local.inject("PublishBatch", Fault.throttle())
    local.inject("PublishBatch", Fault.lose_reply())
    local.inject("PublishBatch", Fault.entries({0: "InternalError"}))
    with refused("Throttling"):
        await publish_batch(aws, topic, "throttled")
    with refused("ConnectionError"):
        await publish_batch(aws, topic, "unconfirmed")
    failed = (await publish_batch(aws, topic, "failed", "sent", ""))["Failed"]
    assert [(each["Id"], each["Code"], each["SenderFault"]) for each in failed] == [
        ("0", "InternalError", False),
        ("2", "InvalidParameter", True),
    ]
    assert bodies(queue) == ["unconfirmed", "sent"]
    assert [call.operation for call in local.calls] == ["PublishBatch"] * 3
    assert local.calls[0].params == {
        "TopicArn": topic.arn,
        "PublishBatchRequestEntries": [{"Id": "0", "Message": "throttled"}],
    }


@pytest.mark.parametrize(
    ("form", "code"),
    [
        ("Version=2010-03-31&Action=Publish&Message=%ff", "MalformedQueryString"),
        ("Version=2010-03-31&Action=Publish&a=1&a.b=2", "MalformedQueryString"),
        ("Version=2010-03-31&Action=Publish&a.member.x=1", "MalformedQueryString"),
        ("Version=2010-03-31&Action=TagResource", "UnknownOperation"),
        ("Version=2012-11-05&Action=ListQueues", "UnknownOperation"),
    ],
)
async def test_a_bad_form_is_refused(local, form, code):
    async with httpx.AsyncClient(transport=local.transport) as client:
        reply = await client.post("http://local-aws.invalid/", content=form)
    assert reply.status_code == 400
    assert code in reply.text


async def test_auto_create_makes_a_topic_and_a_bucket_when_they_are_named():
    local = LocalAws(auto_create=True)
    form = {"Version": "2010-03-31", "Action": "Publish", "Message": "a", "MessageGroupId": "g"}
    async with httpx.AsyncClient(
        transport=local.transport, base_url="http://local-aws.invalid"
    ) as client:
        arn = "arn:aws:sns:eu-west-1:123456789012:events.fifo"
        (await client.post("/", data=form | {"TopicArn": arn})).raise_for_status()
        (await client.put("/payloads/a", content=b"b")).raise_for_status()
    assert list(local.topics) == ["events.fifo"]
    assert local.buckets["payloads"].objects() == {"a": b"b"}


async def test_what_auto_create_made_takes_the_settings_of_the_first_call_that_creates_it():
    local = LocalAws(auto_create=True)
    with local.standing_in():
        async with AwsClient() as aws:
            url = (await aws.call("sqs", "GetQueueUrl", QueueName="a.fifo"))["QueueUrl"]
            await aws.call(
                "sns", "GetTopicAttributes", TopicArn="arn:aws:sns:us-east-1:000000000000:a"
            )
            await aws.call("s3", "PutObject", Bucket="files", Key="a", Body=b"kept")
            local.create_queue("a.fifo", visibility_timeout=90)
            topic = local.create_topic("a", max_message_size=2000)
            assert local.create_bucket("files", region="eu-west-1").get("a") == b"kept"
            queue = await aws.call(
                "sqs", "GetQueueAttributes", QueueUrl=url, AttributeNames=["All"]
            )
            found = await aws.call("sns", "GetTopicAttributes", TopicArn=topic.arn)
    assert queue["Attributes"]["VisibilityTimeout"] == "90"
    assert queue["Attributes"]["ContentBasedDeduplication"] == "false"
    assert found["Attributes"]["MaximumMessageSize"] == "2000"
    with pytest.raises(ValueError, match="different VisibilityTimeout"):
        local.create_queue("a.fifo")
    with pytest.raises(ValueError, match="different MaximumMessageSize"):
        local.create_topic("a")
    with pytest.raises(ValueError, match="different region"):
        local.create_bucket("files")

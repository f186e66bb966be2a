import json
import uuid
from decimal import Decimal
from unittest.mock import ANY

import httpx
import pytest
import trio

from tests.sqs.helpers import calls
from trioruntime import ConfigError, StartError
from trioruntime.aws import AwsClient, AwsError
from trioruntime.local import Fault
from trioruntime.s3 import S3Payloads
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import InvalidMessage, Outgoing, Publisher, PublishError

PUBLISH = "PublishBatch"


def subscribed_queue(local_aws, name, **settings):
    queue = local_aws.create_queue(name)
    local_aws.create_topic(name, **settings).subscribe(queue, raw=True)
    return queue


@pytest.fixture
def queue(local_aws):
    return subscribed_queue(local_aws, "events")


def bodies(queue):
    return [message.body for message in queue.messages()]


def batch_sizes(local_aws):
    return [len(call.params["PublishBatchRequestEntries"]) for call in calls(local_aws, PUBLISH)]


async def test_a_message_reaches_raw_and_wrapped_subscribers(local_aws, queue, autojump_clock):
    wrapped = local_aws.create_queue("audit")
    local_aws.topics["events"].subscribe(wrapped)
    attributes = {"s": "é &=+", "b": b"\0", "n": Decimal("1.5")}
    async with TopicPublisher("events").running() as topic:
        message_id = await topic.send({"id": "상자 &=+"}, attributes=attributes, subject="Paid")
    [raw] = queue.messages()
    assert (raw.body, raw.attributes) == (
        '{"id":"상자 &=+"}',
        attributes | {"n": "1.5", "trioruntime.event_id": ANY},
    )
    envelope = json.loads(bodies(wrapped)[0])
    assert (envelope["MessageId"], envelope["Subject"]) == (message_id, "Paid")
    assert (topic.name, topic.backend) == ("events-publisher", "sns")


async def test_concurrent_sends_share_batches(local_aws, queue, autojump_clock):
    async with TopicPublisher("events").running() as topic, trio.open_nursery() as nursery:
        for number in range(25):
            nursery.start_soon(topic.send, number)
    assert sorted(batch_sizes(local_aws)) == [5, 10, 10]
    assert sorted(map(int, bodies(queue))) == list(range(25))


@pytest.mark.parametrize(("limit", "sizes"), [(2**18, [1, 2]), (2**20, [3])])
async def test_a_batch_stays_within_the_topics_own_limit(local_aws, limit, sizes, autojump_clock):
    subscribed_queue(local_aws, "events", max_message_size=limit)
    async with TopicPublisher("events").running() as topic:
        # With its event ID, each message has 128 KiB.
        await topic.send_many(["é" * (2**16 - 31)] * 3)
        assert sorted(batch_sizes(local_aws)) == sizes
        await topic.send("x" * limit)
        with pytest.raises(InvalidMessage, match=r"payloads=S3Payloads"):
            await topic.send("x" * limit + "x")


@pytest.mark.parametrize(
    ("message", "says"),
    [
        (Outgoing(""), "empty"),
        (Outgoing("x" * 2**18, attributes={"a": "b"}), "the topic allows 262,144"),
        (Outgoing("a", attributes={f"a{n}": n for n in range(11)}), "10 attributes"),
        (Outgoing("a", subject=""), "subject"),
        (Outgoing("a", subject="x" * 100), "subject"),
        (Outgoing("a", subject="two\nlines"), "subject"),
        (Outgoing("a", subject="\ud800"), "subject"),
        (Outgoing("a", subject=7), "subject"),
        (Outgoing("a", delay=1), "a topic takes no delay"),
        (Outgoing("a", dedup_id="1"), "FIFO topic"),
    ],
)
async def test_what_sns_would_refuse_costs_its_neighbours_nothing(
    local_aws, queue, message, says, autojump_clock
):
    async with TopicPublisher("events").running() as topic:
        with pytest.raises(PublishError, match=f"1 of 3 .* item 1 .*{says}"):
            await topic.send_many(["before", message, "after"])
    assert (bodies(queue), batch_sizes(local_aws)) == (["before", "after"], [2])


async def test_a_queue_takes_no_subject(queue, autojump_clock):
    async with Publisher("events").running() as publisher:
        with pytest.raises(PublishError, match="only a topic takes a subject"):
            await publisher.send_many([Outgoing("a", subject="Paid")])


async def test_a_refused_batch_is_sent_singly_so_only_the_culprit_fails(local_aws, autojump_clock):
    queue = subscribed_queue(local_aws, "events", max_message_size=1024)
    # The publisher cannot learn the topic's limit, so SNS is the one to refuse.
    local_aws.inject("GetTopicAttributes", Fault.error("AuthorizationError", status=403))
    async with TopicPublisher("events").running() as topic:
        with pytest.raises(PublishError, match=r"1 of 3 .* item 1"):
            await topic.send_many(["a", "x" * 2000, "c"])
    # The culprit has one more try, without its event ID.
    assert (bodies(queue), batch_sizes(local_aws)) == (["a", "c"], [3, 1, 1, 1, 1])


async def test_a_culprit_holds_back_the_rest_of_its_group_and_no_other(local_aws, autojump_clock):
    queue = subscribed_queue(
        local_aws, "events.fifo", max_message_size=1024, content_based_deduplication=True
    )
    local_aws.inject("GetTopicAttributes", Fault.error("AuthorizationError", status=403))
    items = [("a", "g"), ("x" * 2000, "g"), ("c", "g"), ("d", "other")]
    async with TopicPublisher("events.fifo").running() as topic:
        with pytest.raises(PublishError) as raised:
            await topic.send_many(Outgoing(body, group=group) for body, group in items)
    assert raised.value.results[2].code == "EarlierMessageFailed"
    assert bodies(queue) == ["a", "d"]


async def test_a_fault_of_the_set_up_is_not_sent_again_singly(local_aws, queue, autojump_clock):
    local_aws.inject(PUBLISH, Fault.error("KMSDisabled"))
    async with TopicPublisher("events").running() as topic:
        with pytest.raises(PublishError, match=r"3 of 3 .*KMSDisabled"):
            await topic.send_many(["a", "b", "c"])
    assert batch_sizes(local_aws) == [3]


async def test_only_the_entries_that_may_succeed_are_sent_again(
    local_aws, queue, observations, autojump_clock
):
    codes = {0: "InternalError", 1: "InvalidParameter", 2: "KMSThrottling"}
    local_aws.inject(PUBLISH, Fault.entries(codes, sender_fault={1, 2}))
    async with TopicPublisher("events", observers=[observations]).running() as topic:
        with pytest.raises(PublishError, match=r"1 of 4 .*InvalidParameter"):
            await topic.send_many(["a", "b", "c", "d"])
    assert bodies(queue) == ["d", "a", "c"]
    assert (observations.total("send"), observations.total("send", "failure")) == (3, 1)


async def test_an_entry_that_the_reply_leaves_out_is_sent_again(local_aws, queue, autojump_clock):
    empty = b"<PublishBatchResponse><PublishBatchResult/></PublishBatchResponse>"
    local_aws.inject(PUBLISH, Fault.reply(200, empty))
    async with TopicPublisher("events").running() as topic:
        await topic.send("a")
    assert bodies(queue) == ["a"]


async def test_a_group_keeps_its_order_and_is_flushed_at_the_stop(local_aws, autojump_clock):
    queue = subscribed_queue(local_aws, "events.fifo", content_based_deduplication=True)
    local_aws.inject(PUBLISH, Fault.slow(3))
    local_aws.inject(PUBLISH, Fault.throttle())
    async with TopicPublisher("events.fifo").running() as topic:
        with trio.move_on_after(1):
            await topic.send_many(Outgoing(n, group="g") for n in range(45))
        assert topic.statistics().buffered_events == 45
    assert bodies(queue) == [str(n) for n in range(45)]


async def test_a_fifo_topic_says_what_it_needs(local_aws, autojump_clock):
    local_aws.create_topic("strict.fifo")
    async with TopicPublisher("strict.fifo").running() as topic:
        with pytest.raises(InvalidMessage, match="FIFO topic needs a group"):
            await topic.send("a")
        with pytest.raises(InvalidMessage, match="topic needs a dedup_id"):
            await topic.send("a", group="g")


async def test_a_missing_topic_fails_the_start_and_is_not_created(local_aws, autojump_clock):
    with pytest.raises(StartError, match=r"arn:aws:sns:us-east-1:\d+:evnets does not exist"):
        async with TopicPublisher("evnets").running():
            pass
    assert not local_aws.topics


async def test_a_topic_that_is_deleted_later_fails_the_send(local_aws, queue, autojump_clock):
    async with TopicPublisher("events").running() as topic:
        local_aws.delete_topic("events")
        with pytest.raises(AwsError, match="does not exist"):
            await topic.send("a")


@pytest.mark.parametrize(
    "topic", ["", "two words", "x" * 257, None, "arn:aws:sqs:us-east-1:1:a", "https://u:secret@h/a"]
)
def test_a_bad_address_is_refused_in_the_constructor(topic):
    with pytest.raises(ConfigError, match="topic must be a topic's ARN or name") as raised:
        TopicPublisher(topic)
    assert "u:secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("address", "region", "services"),
    [
        ("events", "ap-south-1", ["sts", "sns", "sns"]),
        ("arn:aws:sns:eu-west-1:123456789012:events", "eu-west-1", ["sns", "sns"]),
    ],
)
async def test_calls_go_to_the_region_of_the_arn_or_else_of_the_client(
    local_aws, queue, address, region, services
):
    scopes = []

    class Recorder(httpx.AsyncBaseTransport):
        async def handle_async_request(self, request):
            scopes.append(request.headers["authorization"].split("/")[2:4])
            return await local_aws.transport.handle_async_request(request)

    async with (
        AwsClient(transport=Recorder()) as aws,
        TopicPublisher(address, aws=aws.with_options(region="ap-south-1")).running() as topic,
    ):
        await topic.send("a")
    assert scopes == [[region, service] for service in services]
    assert calls(local_aws, PUBLISH)[0].params["TopicArn"].split(":")[3] == region


async def test_on_moto_a_named_topic_delivers_small_and_large_bodies(moto_url):
    name = f"t-{uuid.uuid4()}"
    async with AwsClient(endpoint_url=moto_url) as aws:
        await aws.call("s3", "CreateBucket", Bucket=name)
        arn = (await aws.call("sns", "CreateTopic", Name=name))["TopicArn"]
        url = (await aws.call("sqs", "CreateQueue", QueueName=name))["QueueUrl"]
        endpoint = arn.replace(":sns:", ":sqs:")
        await aws.call("sns", "Subscribe", TopicArn=arn, Protocol="sqs", Endpoint=endpoint)
        async with TopicPublisher(name, aws=aws, payloads=S3Payloads(name)).running() as topic:
            ids = await topic.send_many([Outgoing("é &=+", subject="Paid"), "é" * 200_000])
        reply = await aws.call("sqs", "ReceiveMessage", QueueUrl=url, MaxNumberOfMessages=10)
        envelopes = [json.loads(message["Body"]) for message in reply["Messages"]]
        small, large = sorted(envelopes, key=lambda envelope: ids.index(envelope["MessageId"]))
        key = json.loads(large["Message"])[1]["s3Key"]
        stored = await aws.call("s3", "GetObject", Bucket=name, Key=key)
    assert (small["Message"], small["Subject"]) == ("é &=+", "Paid")
    assert float(large["MessageAttributes"]["ExtendedPayloadSize"]["Value"]) == 400_000
    assert stored["Body"].decode() == "é" * 200_000


@pytest.mark.parametrize(
    ("attributes", "problem"),
    [
        pytest.param([("kind", "paid")], "must map names to values, got list", id="pairs"),
        pytest.param({"note": "\ud800" * 2**21}, "'note' is over 1,048,576 bytes", id="long"),
    ],
)
async def test_unusable_attributes_are_an_invalid_message(local_aws, attributes, problem):
    local_aws.create_topic("notes")
    async with TopicPublisher("notes").running() as publisher:
        with pytest.raises(InvalidMessage, match=problem):
            await publisher.send("text", attributes=attributes)

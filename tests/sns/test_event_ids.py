"""Both publishers put an event ID on each message that has room for one."""

import random
import subprocess
import sys
import uuid

import pytest
import trio

from tests.sns.test_both_publishers import OVER_FIVE, attributes
from trioruntime.aws import AwsClient
from trioruntime.local import Fault
from trioruntime.s3 import S3Payloads
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import Consumer, Message, Outgoing, PublishError, Sns

EVENT_ID = "trioruntime.event_id"
STAMP_BYTES = 62


def event_ids(destination):
    return [message.attributes.get(EVENT_ID) for message in destination.queue.messages()]


SENDS = {
    "send": lambda publisher: publisher.send("payload"),
    "send_many": lambda publisher: publisher.send_many(["payload"]),
    "send_sync": lambda publisher: trio.to_thread.run_sync(publisher.send_sync, "payload"),
    "send_many_sync": lambda publisher: trio.to_thread.run_sync(
        publisher.send_many_sync, ["payload"]
    ),
}


@pytest.mark.parametrize("payloads", [None, OVER_FIVE])
@pytest.mark.parametrize("send", SENDS.values(), ids=SENDS)
async def test_a_retry_repeats_the_event_id_and_another_send_does_not(
    local_aws, standard, send, payloads
):
    local_aws.inject(standard.operation, Fault.lose_reply())
    async with standard.publisher(payloads).running() as publisher:
        await send(publisher)
        await send(publisher)
    first, copy, second = map(uuid.UUID, event_ids(standard))
    assert first == copy != second


async def test_one_outgoing_is_a_new_event_each_time_whatever_the_seed(standard, autojump_clock):
    message, state = Outgoing("a", attributes={"a": "b"}), random.getstate()
    async with standard.publisher().running() as publisher:
        for _ in range(2):
            random.setstate(state)
            await publisher.send_many([message, message])
    assert len(set(event_ids(standard))) == 4
    assert message == Outgoing("a", attributes={"a": "b"})


async def test_the_callers_own_id_stays(standard, autojump_clock):
    async with standard.publisher().running() as publisher:
        await publisher.send("a", attributes={EVENT_ID: "mine"})
    assert event_ids(standard) == ["mine"]


async def test_failed_items_keep_their_ids_when_they_are_sent_again(
    local_aws, standard, autojump_clock
):
    items = ["a", Outgoing("b", attributes={"n": 1}), Outgoing("c", attributes=attributes(10))]
    async with standard.publisher().running() as publisher:
        local_aws.inject(standard.operation, Fault.lose_reply())
        local_aws.inject(standard.operation, Fault.error("AccessDenied", status=403), times=2)
        for _ in range(2):
            with pytest.raises(PublishError) as raised:
                await publisher.send_many(items)
            items = raised.value.failed(items)
        await publisher.send_many(items)
    first_try, last_try = standard.queue.messages()[:3], standard.queue.messages()[3:]
    assert [(each.body, each.attributes) for each in first_try] == [
        (each.body, each.attributes) for each in last_try
    ]
    assert len(set(event_ids(standard))) == 3


async def test_failed_leaves_out_what_was_sent_and_needs_the_same_items(standard, autojump_clock):
    async with standard.publisher().running() as publisher:
        with pytest.raises(PublishError) as raised:
            await publisher.send_many(["a", "", "c"])
    assert raised.value.failed(["a", "", "c"]) == [Outgoing("")]
    with pytest.raises(ValueError, match="has 3 results, and got 1 items"):
        raised.value.failed(["a"])


@pytest.mark.parametrize(("payloads", "places"), [(None, 10), (OVER_FIVE, 9)])
async def test_the_id_takes_only_a_free_attribute(standard, payloads, places, autojump_clock):
    async with standard.publisher(payloads).running() as publisher:
        await publisher.send("payload", attributes=attributes(places - 1))
        await publisher.send("payload", attributes=attributes(places))
    assert [each is not None for each in event_ids(standard)] == [True, False]
    assert [len(each.attributes) for each in standard.queue.messages()] == [10, 10]


@pytest.mark.parametrize("payloads", [None, S3Payloads("payloads")])
async def test_the_id_takes_only_free_bytes_and_sends_no_body_to_s3(
    standard, payloads, autojump_clock
):
    async with standard.publisher(payloads).running() as publisher:
        for spare in (STAMP_BYTES, STAMP_BYTES - 1, 0):
            await publisher.send("x" * (standard.limit - spare))
    assert [each is not None for each in event_ids(standard)] == [True, False, False]
    assert standard.bucket.objects() == {}


async def test_the_id_gives_way_to_a_size_limit_that_the_role_may_not_read(
    local_aws, standard, autojump_clock
):
    async with AwsClient() as aws:
        if standard.publisher_class is TopicPublisher:
            setting = {"AttributeName": "MaximumMessageSize", "AttributeValue": "2000"}
            await aws.call(
                "sns", "SetTopicAttributes", TopicArn=local_aws.topics["events"].arn, **setting
            )
        else:
            setting = {"Attributes": {"MaximumMessageSize": "2000"}}
            await aws.call("sqs", "SetQueueAttributes", QueueUrl=standard.queue.url, **setting)
    for operation in ("GetQueueAttributes", "GetTopicAttributes"):
        local_aws.inject(operation, Fault.error("AccessDenied", status=403))
    async with standard.publisher().running() as publisher:
        with pytest.raises(PublishError, match=r"1 of 3 .* item 2 gave AwsError"):
            await publisher.send_many(["x" * 1500, "x" * 2000, "x" * 2001])
    assert [list(each.attributes) for each in standard.queue.messages()] == [[EVENT_ID], []]


@pytest.mark.parametrize("raw", [True, False])
async def test_a_handler_sees_the_id_as_event_id_and_not_as_an_attribute(
    local_aws, raw, autojump_clock
):
    queue, seen = local_aws.create_queue("orders"), []
    local_aws.create_topic("events").subscribe(queue, raw=raw)

    async def handle(message: Message[Sns[str]]):
        seen.append((message.body.attributes, message.event_id))

    async with TopicPublisher("events").running() as topic:
        await topic.send("a", attributes={"tenant": "t", EVENT_ID: "7", "trioruntime.other": 1})
    async with Consumer("orders", handle).running():
        await queue.wait_for(acked=1)
    assert seen == [({"tenant": "t"}, "7")]


FORKING = """
import os, random
random.seed(0)
from trioruntime._messaging.event_ids import new_event_id
for _ in range(2):
    if os.fork() == 0:
        os.write(1, f"{new_event_id()} ".encode())
        os._exit(0)
    os.wait()
print(new_event_id())
"""


def test_forked_processes_draw_different_ids():
    output = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, check=True)
    assert len(set(output.stdout.split())) == 3

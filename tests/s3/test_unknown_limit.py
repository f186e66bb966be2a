"""A publisher whose role may not read the queue's size limit."""

import pytest

from tests.sqs.helpers import calls
from trioruntime import App
from trioruntime.aws import AwsClient, AwsError
from trioruntime.local import Fault
from trioruntime.s3 import S3Payloads
from trioruntime.sqs import Consumer, Outgoing, Publisher

PAYLOADS = S3Payloads("payloads")
DENIED = Fault.error("AccessDenied", status=403)


async def make_queue(local_aws, name, limit):
    local_aws.create_bucket("payloads")
    queue = local_aws.create_queue(name, content_based_deduplication=name.endswith(".fifo"))
    async with AwsClient() as aws:
        attributes = {"MaximumMessageSize": str(limit)}
        await aws.call("sqs", "SetQueueAttributes", QueueUrl=queue.url, Attributes=attributes)
    local_aws.inject("GetQueueAttributes", DENIED)
    return queue


@pytest.mark.parametrize("limit", [2**10, 2**16, 2**18])
@pytest.mark.parametrize("name", ["orders", "orders.fifo"])
async def test_a_refused_body_goes_to_s3(local_aws, name, limit, autojump_clock):
    queue, received = await make_queue(local_aws, name, limit), []
    bodies = ["first", "x" * 300_000, "last"]
    async with Publisher(name, payloads=PAYLOADS).running() as publisher:
        await publisher.send_many(Outgoing(body, group="g") for body in bodies)
    assert len(calls(local_aws, "PutObject")) == 1
    assert all("trioruntime.event_id" in repr(each.attributes) for each in queue.messages())

    async def handle(body: str):
        received.append(body)

    async with App(Consumer(name, handle, payloads=PAYLOADS)).running():
        await queue.wait_for(acked=3, timeout=60)
    assert received == bodies if name.endswith(".fifo") else sorted(received) == sorted(bodies)


@pytest.mark.parametrize("payloads", [None, PAYLOADS])
async def test_a_body_that_the_queue_takes_is_sent_as_it_is(local_aws, payloads, autojump_clock):
    queue = await make_queue(local_aws, "orders", 2**20)
    async with Publisher("orders", payloads=payloads).running() as publisher:
        await publisher.send("x" * 300_000)
    assert [each.body for each in queue.messages()] == ["x" * 300_000]


async def test_a_failed_upload_is_the_error_of_the_send(local_aws, autojump_clock):
    await make_queue(local_aws, "orders", 2**18)
    local_aws.inject("PutObject", DENIED)
    async with Publisher("orders", payloads=PAYLOADS).running() as publisher:
        with pytest.raises(AwsError, match="could not be stored"):
            await publisher.send("x" * 300_000)
        assert publisher.statistics().buffered_events == 0

"""Some extended clients write a pointer with no class name, and mark it only by its attribute."""

import json

import pytest
import trio

from tests.sqs.helpers import calls, counts
from trioruntime.s3 import S3Payloads
from trioruntime.sqs import BatchConsumer, Consumer, Router, Sns

BARE = {"s3BucketName": "payloads", "s3Key": "k"}
PAYLOADS = S3Payloads("payloads")


@pytest.fixture(params=["raw", "envelope"])
def topic(local_aws, queue, request):
    local_aws.create_bucket("payloads").put("k", '{"order": 7}')
    topic = local_aws.create_topic("events")
    topic.subscribe(queue, raw=request.param == "raw")
    return topic


@pytest.fixture
def queue(local_aws):
    return local_aws.create_queue("orders")


@pytest.fixture
def seen():
    return []


@pytest.fixture(params=["plain", "router", "batch"])
def make_consumer(request, seen):
    async def handle(event: Sns[dict]):
        seen.append(event.message)

    async def handle_inner(body: dict):
        seen.append(body)

    async def handle_all(events: list[Sns[dict]]):
        seen.extend(event.message for event in events)

    kind, handler = {
        "plain": (Consumer, handle),
        "router": (Consumer, Router({"paid": handle_inner}, attribute="type")),
        "batch": (BatchConsumer, handle_all),
    }[request.param]
    return lambda **options: kind("orders", handler, **options)


@pytest.mark.parametrize("attribute", ["ExtendedPayloadSize", "SQSLargePayloadSize"])
async def test_a_bare_pointer_with_its_size_is_fetched(
    queue, topic, make_consumer, seen, attribute, autojump_clock
):
    topic.send(json.dumps(BARE), attributes={attribute: 12, "type": "paid"})
    async with make_consumer(payloads=PAYLOADS).running():
        await queue.wait_for(acked=1)
    assert seen == [{"order": 7}]


async def test_a_bare_pointer_with_its_size_fails_without_payloads(
    queue, topic, make_consumer, seen, caplog, autojump_clock
):
    topic.send(json.dumps(BARE), attributes={"ExtendedPayloadSize": 12, "type": "paid"})
    async with make_consumer().running():
        await trio.sleep(3)
    assert (seen, counts(queue)[2]) == ([], 0)
    assert "payloads=S3Payloads(bucket)" in caplog.text


@pytest.mark.parametrize("payloads", [PAYLOADS, None])
async def test_the_same_fields_without_a_size_are_an_ordinary_body(
    local_aws, queue, topic, make_consumer, seen, payloads, autojump_clock
):
    topic.send(json.dumps(BARE), attributes={"type": "paid"})
    async with make_consumer(payloads=payloads).running():
        await queue.wait_for(acked=1)
    assert (seen, calls(local_aws, "GetObject")) == ([BARE], [])


async def test_a_payload_that_has_those_fields_is_an_ordinary_body(
    local_aws, queue, topic, make_consumer, seen, autojump_clock
):
    local_aws.create_bucket("others").put("k", json.dumps(BARE))
    pointer = json.dumps(BARE | {"s3BucketName": "others"})
    topic.send(pointer, attributes={"ExtendedPayloadSize": 12, "type": "paid"})
    async with make_consumer(payloads=S3Payloads("others")).running():
        await queue.wait_for(acked=1)
    assert seen == [BARE]

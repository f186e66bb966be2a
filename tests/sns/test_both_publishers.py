"""What `Publisher` and `TopicPublisher` share: payloads, traces, and messages encoded earlier."""

import hashlib
import json
from contextlib import contextmanager
from unittest.mock import ANY

import msgspec
import pytest
import trio
from opentelemetry.sdk.trace import TracerProvider

from tests.sqs.helpers import calls
from trioruntime import ConfigError, LifecycleError, ShutdownError
from trioruntime._messaging.batching import MAX_PENDING_BYTES, MAX_UPLOADS
from trioruntime._messaging.destination import destination_of, is_message_fault
from trioruntime._messaging.outgoing import Encoded
from trioruntime._messaging.wire import Attribute
from trioruntime.aws import AwsError
from trioruntime.local import Fault
from trioruntime.s3 import S3Payloads
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import InvalidMessage, Outgoing, Publisher, PublishError

OVER_FIVE = S3Payloads("payloads", threshold=5)


@contextmanager
def in_trace():
    """Yield the ID of a new trace, as `traceparent` spells it."""
    with TracerProvider().get_tracer("test").start_as_current_span("span") as span:
        yield f"{span.get_span_context().trace_id:032x}"


def attributes(count):
    return {f"a{n}": "x" for n in range(count)}


async def test_only_what_is_over_the_destinations_limit_goes_to_s3(standard, autojump_clock):
    at_limit = "é" * (standard.limit // 2)
    async with standard.publisher(S3Payloads("payloads", prefix="big/")).running() as publisher:
        await publisher.send(at_limit)
        assert standard.bucket.objects() == {}
        await publisher.send(at_limit, attributes={"a": "b"})
    [(key, stored)] = standard.bucket.objects().items()
    pointer = standard.queue.messages()[1]
    assert (key[:4], stored) == ("big/", at_limit.encode())
    assert pointer.attributes == {
        "a": "b",
        "ExtendedPayloadSize": str(standard.limit),
        "trioruntime.event_id": ANY,
    }
    assert json.loads(pointer.body) == [
        "software.amazon.payloadoffloading.PayloadS3Pointer",
        {"s3BucketName": "payloads", "s3Key": key},
    ]


async def test_the_threshold_counts_the_bytes_of_the_body(standard, autojump_clock):
    async with standard.publisher(OVER_FIVE).running() as publisher:
        await publisher.send_many([Outgoing("12345", attributes={"a": "b"}), "ééé"])
    assert list(standard.bucket.objects().values()) == ["ééé".encode()]


@pytest.mark.parametrize(
    ("message", "says"),
    [
        (Outgoing("x" * 2**21 + "x"), "max_bytes of S3Payloads allows 2,097,152"),
        (Outgoing("é" * 2**20 + "x"), "max_bytes of S3Payloads allows 2,097,152"),
        (Outgoing("x" * 2**20 + "\ud800"), "U\\+D800"),
        (Outgoing("a", attributes=attributes(10)), "room for 9 attributes"),
        (Outgoing("a", attributes={"SQSLargePayloadSize": 1}), "marking an S3 pointer"),
        (Outgoing("a", attributes={"a": "x" * 2**20}), "only the body goes to S3"),
    ],
)
async def test_a_message_that_cannot_be_sent_is_not_uploaded(
    local_aws, standard, message, says, autojump_clock
):
    async with standard.publisher(S3Payloads("payloads", max_bytes=2**21)).running() as publisher:
        with pytest.raises(PublishError, match=f"InvalidMessage.*{says}"):
            await publisher.send_many([message])
    assert calls(local_aws, "PutObject") == []


def test_payloads_must_be_a_setting(publisher_class):
    with pytest.raises(ConfigError, match="payloads must be of type S3Payloads"):
        publisher_class("events", payloads="bucket")


async def test_a_trace_gives_way_to_the_pointers_attribute(standard, autojump_clock):
    async with standard.publisher(OVER_FIVE).running() as publisher:
        with in_trace() as trace_id:
            await publisher.send("payload", attributes=attributes(8))
            await publisher.send("payload", attributes=attributes(9))
    traced, full = (message.attributes for message in standard.queue.messages())
    assert trace_id in traced["traceparent"]
    assert full.keys() == {*attributes(9), "ExtendedPayloadSize"}


async def test_uploads_run_side_by_side_up_to_a_bound(local_aws, standard, autojump_clock):
    async with standard.publisher(OVER_FIVE).running() as publisher:
        local_aws.inject("PutObject", Fault.slow(1), times=100)
        began = trio.current_time()
        await publisher.send_many(["payload"] * (3 * MAX_UPLOADS))
        assert trio.current_time() - began == pytest.approx(3)


async def test_a_sender_waits_while_payloads_fill_the_buffer(local_aws, standard, autojump_clock):
    async with standard.publisher(OVER_FIVE).running() as publisher:
        local_aws.inject("PutObject", Fault.slow(2), times=100)
        with trio.move_on_after(1):
            await publisher.send_many(["x" * (MAX_PENDING_BYTES // 4)] * 6)
        assert publisher.statistics().buffered_events == 4
    assert len(standard.queue.messages()) == 4


async def test_a_slow_upload_holds_back_its_group_and_no_other(local_aws, fifo, autojump_clock):
    local_aws.inject("PutObject", Fault.slow(5))
    async with fifo.publisher(OVER_FIVE).running() as publisher, trio.open_nursery() as nursery:
        for body, group in [("payload 1", "g"), ("payload 2", "g"), ("3", "g"), ("4", "other")]:
            nursery.start_soon(publisher.send_many, [Outgoing(body, group=group)])
            await trio.sleep(1)
        assert (fifo.bodies(), list(fifo.bucket.objects().values())) == (["4"], [b"payload 2"])
    assert fifo.bodies() == ["4", "payload 1", "payload 2", "3"]


async def test_a_failed_upload_fails_its_message_and_the_rest_of_its_group(
    local_aws, fifo, autojump_clock
):
    local_aws.inject("PutObject", Fault.error("AccessDenied", status=403))
    items = [Outgoing("1", group="g"), Outgoing("payload", group="g"), Outgoing("3", group="g")]
    async with fifo.publisher(OVER_FIVE).running() as publisher:
        with pytest.raises(PublishError) as raised:
            await publisher.send_many([*items, Outgoing("4", group="other")])
        await publisher.send("payload 5", group="g")
    codes = [getattr(result, "code", None) for result in raised.value.results]
    assert codes == [None, "AccessDenied", "EarlierMessageFailed", None]
    assert fifo.bodies() == ["1", "4", "payload 5"]


async def test_a_repeated_payload_is_deduplicated_by_its_content(local_aws, fifo, autojump_clock):
    async with fifo.publisher(OVER_FIVE).running() as publisher:
        await publisher.send("payload", group="g")
        await publisher.send("payload", group="g")
        await publisher.send("payload", group="g", dedup_id="mine")
    assert fifo.bodies() == ["payload", "payload"]
    assert hashlib.sha256(b"payload").hexdigest() in str(calls(local_aws, fifo.operation)[0].params)


async def test_uploads_are_flushed_at_the_stop_though_their_caller_left(
    local_aws, standard, autojump_clock
):
    local_aws.inject("PutObject", Fault.slow(1), times=100)
    async with standard.publisher(OVER_FIVE).running() as publisher:
        with trio.move_on_after(0.1):
            await publisher.send_many(["payload"] * 12)
        assert standard.bodies() == []
    assert standard.bodies() == ["payload"] * 12


async def test_an_upload_that_outlasts_the_stop_fails_its_sender(
    local_aws, standard, autojump_clock
):
    async def send():
        with pytest.raises(AwsError, match="closed before"):
            await publisher.send("payload")

    local_aws.inject("PutObject", Fault.hang())
    async with trio.open_nursery() as nursery:
        with pytest.raises(ShutdownError):
            async with standard.publisher(OVER_FIVE, close_timeout=2).running() as publisher:
                nursery.start_soon(send)
                await trio.sleep(1)
    assert standard.bodies() == []


async def test_an_encoded_message_can_be_stored_and_sent_later_with_its_own_trace(
    fifo, autojump_clock
):
    publisher = fifo.publisher(OVER_FIVE)
    message = Outgoing({"id": 1}, attributes={"b": b"\0"}, group="g")
    with in_trace() as trace_id:
        stored = msgspec.json.encode(
            await trio.to_thread.run_sync(destination_of(publisher).encode, message)
        )
    assert destination_of(publisher).fifo
    traced = msgspec.json.decode(stored, type=Encoded)
    traced.attributes["event"] = Attribute("String", string_value="7")
    traced.payload_key = "event-7"
    untraced = destination_of(publisher).encode(Outgoing("b", group="g"))
    async with publisher.running():
        with in_trace():
            await destination_of(publisher).send([traced, untraced])
    first, second = (message.attributes for message in fifo.queue.messages())
    assert trace_id in first.pop("traceparent")
    assert (first, second) == ({"b": b"\0", "event": "7", "ExtendedPayloadSize": "8"}, {})
    assert fifo.bucket.objects() == {"event-7": b'{"id":1}'}


async def test_reserved_room_is_kept_from_the_user_and_from_the_trace(standard, autojump_clock):
    publisher = standard.publisher()
    with in_trace():
        encoded = destination_of(publisher).encode(
            Outgoing("a", attributes=attributes(9)), reserved=1
        )
    assert encoded.attributes.keys() == attributes(9).keys()
    with pytest.raises(InvalidMessage, match="room for 9 attributes"):
        destination_of(publisher).encode(Outgoing("a", attributes=attributes(10)), reserved=1)
    with pytest.raises(InvalidMessage, match="bytes with its attributes"):
        destination_of(publisher).encode(Outgoing("x" * standard.limit), reserved=1)


@pytest.mark.parametrize(
    ("operation", "fault", "is_own_fault"),
    [
        (None, Fault.entries({0: "InvalidParameterValue"}, sender_fault={0}), True),
        (None, Fault.error("InvalidParameterValue"), True),
        (None, Fault.entries({0: "KMSDisabled"}, sender_fault={0}), False),
        (None, Fault.error("AccessDenied", status=403), False),
        (None, Fault.throttle(), False),
        (None, Fault.hang(), False),
        ("PutObject", Fault.error("NoSuchBucket", status=404), False),
    ],
)
async def test_a_messages_own_fault_is_told_from_an_outage(
    local_aws, standard, operation, fault, is_own_fault, autojump_clock
):
    local_aws.inject(operation or standard.operation, fault, times=100)
    async with standard.publisher(OVER_FIVE).running() as publisher:
        [error] = await destination_of(publisher).send([Encoded("payload", {})])
    assert isinstance(error, AwsError)
    assert is_message_fault(error) is is_own_fault


async def test_an_encoded_message_is_checked_against_the_limit_again(standard, autojump_clock):
    async with standard.publisher().running() as publisher:
        too_large = Encoded("x" * (standard.limit + 1), {})
        error, _ = await destination_of(publisher).send([too_large, Encoded("a", {})])
    assert is_message_fault(error)
    assert standard.bodies() == ["a"]
    with pytest.raises(LifecycleError) as raised:
        await destination_of(publisher).send([Encoded("a", {})])
    assert not is_message_fault(raised.value)


@pytest.mark.parametrize("publisher_class", [Publisher, TopicPublisher])
def test_a_message_is_encoded_without_trio_or_an_open_publisher(publisher_class):
    destination = destination_of(publisher_class("events.fifo"))
    with in_trace() as trace_id:
        encoded = destination.encode(Outgoing({"id": 1}, group="g"))
    assert (encoded.body, encoded.group) == ('{"id":1}', "g")
    assert trace_id in encoded.attributes["traceparent"].value
    assert not destination.needs_upload(encoded)
    with pytest.raises(InvalidMessage, match="needs a group"):
        destination.encode(Outgoing("a"))

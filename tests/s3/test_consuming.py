import gc
import json
import weakref
from dataclasses import dataclass

import pytest
import trio

from tests.sqs.helpers import Handler, calls, counts, fail
from trioruntime import ConfigError
from trioruntime.aws import AwsError
from trioruntime.local import Fault
from trioruntime.s3 import S3Payloads
from trioruntime.sqs import BatchConsumer, Consumer, DeadLetter, Message, Router, Sns

NEW_CLASS = "software.amazon.payloadoffloading.PayloadS3Pointer"
OLD_CLASS = "com.amazon.sqs.javamessaging.MessageS3Pointer"
PAYLOADS = S3Payloads("payloads", prefix="in/", max_bytes=1000)


@dataclass(eq=False)
class Order:
    note: str


def pointer(key, bucket="payloads", name=NEW_CLASS):
    return json.dumps([name, {"s3BucketName": bucket, "s3Key": key}])


@pytest.fixture
def queue(local_aws):
    return local_aws.create_queue("orders")


@pytest.fixture
def fifo(local_aws):
    return local_aws.create_queue("orders.fifo")


@pytest.fixture
def store(local_aws):
    """Store a payload, and return its pointer."""
    bucket = local_aws.create_bucket("payloads")

    def store(payload, **options):
        key = f"in/{len(bucket.objects())} é+%"
        bucket.put(key, payload)
        return pointer(key, **options)

    return store


@pytest.mark.parametrize("name", [NEW_CLASS, OLD_CLASS])
@pytest.mark.parametrize("attribute", ["ExtendedPayloadSize", "SQSLargePayloadSize"])
@pytest.mark.parametrize("raw", [True, False])
async def test_every_kind_of_pointer_is_followed_through_sns(
    local_aws, queue, store, name, attribute, raw, autojump_clock
):
    topic, seen = local_aws.create_topic("events"), []
    topic.subscribe(queue, raw=raw)
    topic.send(store('{"note": "상자"}', name=name), attributes={attribute: 18, "tenant": "t"})

    async def handle(event: Sns[Order]):
        seen.append((event.message.note, event.attributes, event.topic_arn is None))

    async with Consumer("orders", handle, payloads=PAYLOADS).running():
        await queue.wait_for(acked=1)
    assert seen == [("상자", {"tenant": "t"}, raw)]


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("place", [{"field": "type"}, {"attribute": "type"}])
async def test_a_router_chooses_by_the_payload(local_aws, queue, store, raw, place):
    topic, seen = local_aws.create_topic("events"), []
    topic.subscribe(queue, raw=raw)
    for kind in ("paid", "sent"):
        topic.send(store(json.dumps({"type": kind, "note": kind})), attributes={"type": kind})

    async def on_paid(order: Order):
        seen.append((order.note, trio.lowlevel.in_trio_task()))

    def on_sent(order: Order):
        seen.append((order.note, trio.lowlevel.in_trio_task()))

    router = Router({"paid": on_paid, "sent": on_sent}, **place)
    async with Consumer("orders", router, payloads=PAYLOADS, finish_polls=False).running():
        await queue.wait_for(acked=2)
    assert sorted(seen) == [("paid", True), ("sent", False)]


async def test_the_body_is_the_payload_and_raw_is_the_pointer(queue, store, autojump_clock):
    sent, seen = store("large"), []
    queue.send(sent, attributes={"ExtendedPayloadSize": 5})
    queue.send("a small one that mentions an S3Pointer")

    async def handle(message: Message[str]):
        seen.append((message.body, message.raw))
        assert not message.attributes

    async with Consumer("orders", handle, payloads=PAYLOADS, concurrency=1).running():
        await queue.wait_for(acked=2)
    assert seen == [("large", sent), ("a small one that mentions an S3Pointer",) * 2]


@pytest.mark.parametrize(
    ("make_body", "causes", "fetches"),
    [
        (lambda store: pointer("in/1", bucket="secrets"), ["outside", "also_read"], 0),
        (lambda store: pointer("other/1"), ["outside"], 0),
        (lambda store: pointer("in/../other/1"), ["outside"], 0),
        (lambda store: json.dumps([NEW_CLASS, {"s3Key": 1}]), ["malformed pointer"], 0),
        (lambda store: pointer("in/absent"), ["in/absent", "lifecycle rule", "s3:GetObject"], 1),
        (lambda store: store("x" * 1001), ["over max_bytes, which is 1,000"], 1),
        (lambda store: store(b"\xff"), ["not UTF-8"], 1),
        (lambda store: store(pointer("in/0")), ["another pointer"], 1),
    ],
)
@pytest.mark.parametrize("batched", [False, True])
async def test_a_bad_pointer_fails_alone_and_says_why(
    local_aws, queue, store, make_body, causes, fetches, batched, caplog, autojump_clock
):
    queue.send(make_body(store), attributes={"ExtendedPayloadSize": 5})
    queue.send(store("x" * 1000))
    seen = []

    async def handle(body: str):
        seen.append(body)

    async def handle_all(bodies: list[str]):
        seen.extend(bodies)

    kind, handler = (BatchConsumer, handle_all) if batched else (Consumer, handle)
    async with kind("orders", handler, payloads=PAYLOADS).running():
        await queue.wait_for(acked=1)
    assert (seen, counts(queue)) == (["x" * 1000], (0, 1, 1))
    assert len(calls(local_aws, "GetObject")) == fetches + 1
    [record] = [each for each in caplog.records if each.levelname == "ERROR"]
    assert all(cause in record.getMessage() for cause in causes)
    assert record.exc_info is None


async def test_the_retry_function_gets_the_error_of_s3(local_aws, queue, store, autojump_clock):
    queue.send(store("a"))
    local_aws.inject("GetObject", Fault.error("AccessDenied", status=403))
    handler, errors = Handler(), []

    def retry(message, error):
        errors.append(error)
        return 1

    async with Consumer("orders", handler, payloads=PAYLOADS, retry=retry).running():
        await queue.wait_for(acked=1)
    [error] = errors
    assert (type(error), error.code, handler.finished) == (AwsError, "AccessDenied", ["a"])
    assert "the object is gone" in str(error)


@pytest.mark.parametrize("wrapped", [False, True])
async def test_without_payloads_the_error_says_how_to_turn_them_on(
    local_aws, queue, store, wrapped, caplog, autojump_clock
):
    topic = local_aws.create_topic("events")
    topic.subscribe(queue, raw=not wrapped)
    topic.send(store("a"))
    async with Consumer("orders", Router({"paid": Handler()}, field="type")).running():
        await trio.sleep(1)
    assert "payloads=S3Payloads(bucket)" in caplog.text
    assert not calls(local_aws, "GetObject")


def test_payloads_must_be_the_setting():
    with pytest.raises(ConfigError, match="payloads must be of type S3Payloads"):
        Consumer("orders", Handler(), payloads="bucket")


async def test_a_dead_letter_keeps_the_pointer_and_its_attribute(
    local_aws, queue, store, autojump_clock
):
    dead, sent = local_aws.create_queue("dead"), store("large")
    queue.send(sent, attributes={"SQSLargePayloadSize": 5})
    dead_letter = DeadLetter("dead", max_receives=1)
    async with Consumer("orders", fail, payloads=PAYLOADS, dead_letter=dead_letter).running():
        await queue.wait_for(acked=1)
    [copy] = dead.messages()
    assert (copy.body, copy.attributes["SQSLargePayloadSize"]) == (sent, "5")


@pytest.mark.parametrize("where", ["handler", "decode"])
async def test_an_error_that_quotes_the_payload_is_withheld(
    queue, store, where, caplog, autojump_clock
):
    queue.send(store("card 4111 1111 1111 1111"))

    async def handle(body: str):
        int(body)

    decode = int if where == "decode" else None
    async with Consumer("orders", handle, payloads=PAYLOADS, decode=decode).running():
        await trio.sleep(1)
    assert "ValueError: <withheld" in caplog.text
    assert "4111 1111" not in caplog.text


async def test_a_slow_fetch_runs_under_the_heartbeat_and_outside_the_timeout(
    local_aws, queue, store, autojump_clock
):
    queue.send(store("a:0.5"))
    local_aws.inject("GetObject", Fault.slow(15))
    handler = Handler()
    options = {"visibility_timeout": 3, "handler_timeout": 1}
    async with Consumer("orders", handler, payloads=PAYLOADS, **options).running():
        await trio.sleep(14)
        assert [each.receive_count for each in queue.messages()] == [1]
        await queue.wait_for(acked=1)
    assert handler.finished == ["a:0.5"]
    assert len(calls(local_aws, "GetObject")) == 1


@pytest.mark.parametrize("kind", [Consumer, BatchConsumer])
async def test_the_stop_cancels_a_fetch_and_releases_its_message(
    local_aws, queue, store, kind, autojump_clock
):
    queue.send(store("a"))
    local_aws.inject("GetObject", Fault.hang())
    options = {"wait_time": 1, "on_interrupt": "expire"}
    async with kind("orders", fail, payloads=PAYLOADS, **options).running():
        await trio.sleep(3)
        stopped_at = trio.current_time()
    assert trio.current_time() <= stopped_at + 1.1
    assert [(each.visible, each.receive_count) for each in queue.messages()] == [(True, 1)]


async def test_a_pause_cancels_a_fetch_and_releases_its_message(
    local_aws, queue, store, autojump_clock
):
    queue.send(store("a"))
    local_aws.inject("GetObject", Fault.hang())
    consumer = Consumer("orders", Handler(), payloads=PAYLOADS, concurrency=1)
    async with consumer.running():
        await trio.sleep(1)
        assert consumer.statistics().buffered_events == 1
        consumer.pause()
        await queue.wait_for(visible=1, timeout=1)
        consumer.resume()
        await queue.wait_for(acked=1, timeout=1)


async def test_a_slow_fetch_holds_up_only_its_own_group(local_aws, fifo, store, autojump_clock):
    for body, group in [(store("a1"), "a"), ("a2", "a"), (store("a3"), "a"), ("b1", "b")]:
        fifo.send(body, group=group)
    local_aws.inject("GetObject", Fault.slow(5))
    handler = Handler()
    async with Consumer("orders.fifo", handler, payloads=PAYLOADS).running():
        await fifo.wait_for(acked=4)
    assert handler.started == ["b1", "a1", "a2", "a3"]


async def test_in_a_fifo_batch_a_missing_payload_fails_only_in_its_turn(
    local_aws, fifo, store, autojump_clock
):
    dead, seen = local_aws.create_queue("dead.fifo"), []
    for body in (store("first"), pointer("in/absent"), store("third")):
        fifo.send(body, group="a")

    async def handle(bodies: list[str]):
        await trio.sleep(1)
        seen.append((bodies, len(dead.messages())))

    options = {"payloads": PAYLOADS, "dead_letter": DeadLetter("dead.fifo", max_receives=1)}
    async with BatchConsumer("orders.fifo", handle, **options).running():
        await fifo.wait_for(acked=3)
    assert seen == [(["first"], 0), (["third"], 1)]


@pytest.mark.parametrize("fails", [False, True])
async def test_only_running_handlers_hold_a_payload(local_aws, queue, store, fails, autojump_clock):
    for _ in range(30):
        queue.send(store('{"note": "n"}'))
    # The leases stay in the consumer for as long as their verdicts cannot be sent.
    for operation in ("DeleteMessageBatch", "ChangeMessageVisibilityBatch"):
        local_aws.inject(operation, Fault.slow(8), times=30)
    held, most_held, fetched_ahead = weakref.WeakSet(), [], []

    async def handle(message: Message[Order]):
        held.add(message.body)
        await trio.sleep(0.1)
        most_held.append(len(held))
        fetched_ahead.append(len(calls(local_aws, "GetObject")) - len(fetched_ahead))
        if fails:
            message.retry(600)

    consumer = Consumer("orders", handle, payloads=PAYLOADS, concurrency=2, prefetch=28)
    async with consumer.running():
        await trio.sleep(3)
        gc.collect()
        assert (consumer.statistics().unsent_verdicts, len(held)) == (30, 0)
    assert max(most_held) == max(fetched_ahead) == 2

from decimal import Decimal
from unittest.mock import ANY

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.sqs.helpers import calls
from tests.sqs.test_bodies import Order, OrderModel
from trioruntime import LifecycleError, ShutdownError
from trioruntime._messaging.batching import MAX_PENDING_MESSAGES
from trioruntime.aws import AwsError
from trioruntime.local import Fault
from trioruntime.sqs import InvalidMessage, Outgoing, Publisher, PublishError

SEND = "SendMessageBatch"


def bodies(queue):
    return [message.body for message in queue.messages()]


def batch_sizes(local_aws):
    return sorted(len(call.params["Entries"]) for call in calls(local_aws, SEND))


@pytest.mark.parametrize(
    ("body", "sent"),
    [
        ("상자\r\n", "상자\r\n"),
        ("é".encode(), "é"),
        ({"id": 1}, '{"id":1}'),
        (Order(1, "A"), '{"id":1,"sku":"A"}'),
        (OrderModel(id=1, sku="A"), '{"id":1,"sku":"A"}'),
    ],
)
async def test_text_goes_as_it_is_and_the_rest_as_json(queue, body, sent, autojump_clock):
    async with Publisher("orders").running() as publisher:
        message_id = await publisher.send(body)
    assert [(each.id, each.body) for each in queue.messages()] == [(message_id, sent)]
    assert (publisher.name, trio.current_time()) == ("orders-publisher", 0)


async def test_attributes_and_delay_arrive(queue, autojump_clock):
    async with Publisher("orders").running() as publisher:
        await publisher.send("a", attributes={"s": "é", "b": b"\0", "n": Decimal("1.5")}, delay=9)
    await queue.wait_for(visible=1)
    assert trio.current_time() == pytest.approx(9, abs=0.2)
    assert queue.messages()[0].attributes == {
        "s": "é",
        "b": b"\0",
        "n": "1.5",
        "trioruntime.event_id": ANY,
    }


async def test_concurrent_sends_share_batches_and_get_their_own_ids(
    local_aws, queue, autojump_clock
):
    ids = {}

    async def send(body):
        ids[body] = await publisher.send(body)

    async with Publisher("orders").running() as publisher, trio.open_nursery() as nursery:
        for number in range(25):
            nursery.start_soon(send, str(number))
    assert batch_sizes(local_aws) == [5, 10, 10]
    assert ids == {message.body: message.id for message in queue.messages()}


async def test_batches_are_split_by_bytes_with_attributes_included(
    local_aws, queue, autojump_clock
):
    half = Outgoing("é" * 2**17, attributes={"a": "x" * 2**18})
    async with Publisher("orders").running() as publisher:
        await publisher.send_many([half, half, "x" * 2**20])
    assert batch_sizes(local_aws) == [1, 1, 1]


@pytest.mark.parametrize(
    ("message", "says"),
    [
        (Outgoing(""), "empty"),
        (Outgoing("secret\0"), "U\\+0000 at position 6"),
        (Outgoing("secret\ud800"), "U\\+D800"),
        (Outgoing(b"secret\xff"), "UTF-8"),
        (Outgoing(trio.Event), "JSON"),
        (Outgoing("é" * 2**19 + "!"), "1,048,577 bytes"),
        (Outgoing("x" * 2**20, attributes={"a": "b"}), "with its attributes"),
        (Outgoing("a", attributes={f"a{n}": n for n in range(11)}), "10 attributes"),
        (Outgoing("a", attributes={"AWS.x": "a"}), "name"),
        (Outgoing("a", attributes={"a": ""}), "empty"),
        (Outgoing("a", attributes={"a": None}), "text, bytes or a number"),
        (Outgoing("a", attributes={"a": float("inf")}), "38 digits"),
        (Outgoing("a", attributes={"a": 2**1024}), "38 digits"),
        (Outgoing("a", delay=901), "0 to 900"),
        (Outgoing("a", group="two words"), "group"),
        (Outgoing("a", dedup_id="1"), "FIFO"),
    ],
)
async def test_what_sqs_would_refuse_costs_its_neighbours_nothing(
    local_aws, queue, message, says, autojump_clock
):
    async with Publisher("orders").running() as publisher:
        with pytest.raises(PublishError, match=f"1 of 3 .* item 1 .*{says}") as raised:
            await publisher.send_many(["before", message, "after"])
    before, error, after = raised.value.results
    assert isinstance(error, InvalidMessage)
    assert "secret" not in str(raised.value)
    assert [before, after] == [message.id for message in queue.messages()]
    assert batch_sizes(local_aws) == [2]


async def test_a_fifo_queue_says_what_it_needs(local_aws, autojump_clock):
    local_aws.create_queue("strict.fifo")
    async with Publisher("strict.fifo").running() as publisher:
        with pytest.raises(InvalidMessage, match="group"):
            await publisher.send("a")
        with pytest.raises(InvalidMessage, match="dedup_id"):
            await publisher.send("a", group="g")
    assert calls(local_aws, SEND) == []


@pytest.mark.parametrize(("strict_order", "failing"), [(True, [0]), (False, [8, 9])])
async def test_a_group_keeps_its_order_though_a_call_is_slow_or_fails(
    local_aws, fifo, strict_order, failing, autojump_clock
):
    local_aws.inject(SEND, Fault.slow(3))
    local_aws.inject(SEND, Fault.throttle())
    local_aws.inject(SEND, Fault.entries(dict.fromkeys(failing, "InternalError")))
    async with Publisher("orders.fifo", strict_order=strict_order).running() as publisher:
        await publisher.send_many(Outgoing(str(n), group="g") for n in range(45))
    assert bodies(fifo) == [str(n) for n in range(45)]


async def test_an_entry_that_its_group_has_overtaken_is_not_retried(
    local_aws, fifo, autojump_clock
):
    local_aws.inject(SEND, Fault.entries({8: "InternalError"}))
    async with Publisher("orders.fifo", strict_order=False).running() as publisher:
        with pytest.raises(PublishError) as raised:
            await publisher.send_many(Outgoing(str(n), group="g") for n in range(12))
    codes = [getattr(result, "code", None) for result in raised.value.results[8:]]
    assert codes == ["InternalError", None, "EarlierMessageFailed", "EarlierMessageFailed"]
    assert bodies(fifo) == list("012345679")


async def test_only_the_entries_with_a_server_fault_are_sent_again(
    local_aws, queue, observations, autojump_clock
):
    local_aws.inject(SEND, Fault.entries({0: "InternalError", 1: "Refused"}, sender_fault={1}))
    async with Publisher("orders", observers=[observations]).running() as publisher:
        with pytest.raises(PublishError, match="Refused"):
            await publisher.send_many(["a", "b", "c"])
    assert bodies(queue) == ["c", "a"]
    assert (observations.total("send"), observations.total("send", "failure")) == (2, 1)


async def test_a_refused_call_raises_in_its_sender(local_aws, queue, autojump_clock):
    local_aws.inject(SEND, Fault.error("AccessDenied", status=403))
    async with Publisher("orders").running() as publisher:
        with pytest.raises(AwsError) as raised:
            await publisher.send("a")
        await publisher.send("b")
    assert (raised.value.code, raised.value.status) == ("AccessDenied", 403)


async def test_a_role_that_may_only_send_is_enough(local_aws, queue, autojump_clock):
    local_aws.inject("GetQueueAttributes", Fault.error("AccessDenied", status=403))
    async with Publisher(queue.url).running() as publisher:
        await publisher.send("a")
    assert bodies(queue) == ["a"]


async def test_accepted_sends_are_flushed_at_close_though_their_caller_left(
    local_aws, fifo, autojump_clock
):
    local_aws.latency = 0.2
    async with Publisher("orders.fifo").running() as publisher:
        with trio.move_on_after(0.1):
            await publisher.send_many(Outgoing(str(n), group="g") for n in range(20))
        assert publisher.statistics().buffered_events == 20
    assert len(bodies(fifo)) == 20


async def test_a_flush_that_runs_out_of_time_fails_its_senders(local_aws, queue, autojump_clock):
    async def send():
        with pytest.raises(AwsError, match="may have arrived"):
            await publisher.send("a")

    local_aws.inject(SEND, Fault.hang())
    async with trio.open_nursery() as nursery:
        with pytest.raises(ShutdownError):
            async with Publisher("orders", close_timeout=2).running() as publisher:
                nursery.start_soon(send)
                await wait_all_tasks_blocked()
    assert trio.current_time() == 2


async def test_a_fast_sender_waits_for_room(local_aws, queue, autojump_clock):
    local_aws.latency = 1
    async with Publisher("orders").running() as publisher, trio.open_nursery() as nursery:
        nursery.start_soon(publisher.send_many, range(2 * MAX_PENDING_MESSAGES))
        await wait_all_tasks_blocked()
        assert publisher.statistics().buffered_events == MAX_PENDING_MESSAGES
    assert queue.statistics().sent == 2 * MAX_PENDING_MESSAGES


async def test_a_publisher_that_is_not_open_says_so(queue, autojump_clock):
    publisher = Publisher("orders")
    with pytest.raises(LifecycleError, match="not open"):
        await publisher.send("early")
    async with publisher.running():
        assert await publisher.send_many([]) == []
        with pytest.raises(TypeError, match="not a str"):
            await publisher.send_many("abc")
    with pytest.raises(LifecycleError, match="not open"):
        await publisher.send("late")


async def test_subclasses_of_str_are_text(queue, autojump_clock):
    class Markup(str):
        pass

    text = Markup("b")
    async with Publisher("orders").running() as publisher:
        await publisher.send_many(["a", Outgoing(text, attributes={text: text}, group=text)])
    assert bodies(queue) == ["a", "b"]


async def test_a_later_failure_does_not_hold_back_an_earlier_send(local_aws, fifo, autojump_clock):
    local_aws.inject(SEND, Fault.entries({0: "InternalError", 1: "Refused"}, sender_fault={1}))
    async with Publisher("orders.fifo", strict_order=False).running() as publisher:
        with pytest.raises(PublishError, match="1 of 2"):
            await publisher.send_many(Outgoing(body, group="g") for body in "ab")
    assert bodies(fifo) == ["a"]

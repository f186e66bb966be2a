"""`message.defer`, which sends a delayed copy and then deletes the original."""

import pytest
import trio

from tests.sqs.helpers import counts
from trioruntime import ConfigError, testing
from trioruntime.local import Fault
from trioruntime.sqs import BatchConsumer, Consumer, DeadLetter, Message


def deferring(times, seen):
    async def handle(message: Message[str]):
        seen.append((round(trio.current_time()), message.receive_count, message))
        if len(seen) <= times:
            message.defer(60)

    return handle


async def test_a_message_comes_back_whole_and_uses_no_receive(
    local_aws, observations, autojump_clock
):
    dead = local_aws.create_queue("dead")
    queue = local_aws.create_queue("orders", dead_letter_queue=dead, max_receives=1)
    attributes = {"text": "é", "bytes": b"\0", "number": 7}
    queue.send("body", attributes=attributes, group="tenant")
    seen, options = [], {"dead_letter": DeadLetter("dead", max_receives=1)}
    async with Consumer(
        "orders", deferring(3, seen), observers=[observations], **options
    ).running():
        await trio.sleep(200)
    assert [each[:2] for each in seen] == [(0, 1), (60, 1), (120, 1), (180, 1)]
    last = seen[-1][2]
    assert (last.body, last.group) == ("body", "tenant")
    assert last.attributes == {"text": "é", "bytes": b"\0", "number": "7"}
    assert (counts(queue), dead.messages()) == ((0, 0, 4), [])
    assert observations.total("defer", "success") == 3


async def test_a_failed_copy_leaves_the_original(local_aws, queue, caplog, autojump_clock):
    local_aws.inject("SendMessageBatch", Fault.error("AccessDenied", status=403), times=None)
    message_id, seen = queue.send("body"), []
    async with Consumer("orders", deferring(1, seen)).running():
        await trio.sleep(59)
        assert counts(queue) == (0, 1, 0)
        await trio.sleep(2)
    assert [(at, count, each.id) for at, count, each in seen] == [
        (0, 1, message_id),
        (60, 2, message_id),
    ]
    assert f"could not defer message {message_id}" in caplog.text


async def test_a_stop_waits_for_the_copy_and_the_delete(local_aws, queue, autojump_clock):
    async def handle(messages: list[Message[str]]):
        consumer.request_stop()
        messages[0].defer(10)

    local_aws.latency = 0.5
    original = queue.send("a")
    consumer = BatchConsumer("orders", handle, batch_size=1)
    await consumer.serve()
    [copy] = queue.messages()
    assert (copy.body, copy.visible) == ("a", False)
    assert copy.id != original


async def test_on_a_fifo_queue_the_message_fails_and_stays(local_aws, caplog, autojump_clock):
    queue = local_aws.create_queue("orders.fifo")
    queue.send("a", group="g")
    async with Consumer("orders.fifo", deferring(1, [])).running():
        await trio.sleep(1)
    assert counts(queue) == (0, 1, 0)
    assert "defer() needs a standard queue" in caplog.text


def test_a_test_sees_the_verdict_and_a_bad_delay_is_refused():
    message = testing.message("a")
    with pytest.raises(ConfigError, match="900"):
        message.defer(901)
    message.defer(900)
    assert (message.verdict.action, message.verdict.delay) == ("defer", 900)

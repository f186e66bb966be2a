"""Consumers and publishers under an App's grace period."""

import threading

import pytest
import trio

from tests.sqs.helpers import Handler, calls, counts, fill, succeed, visibilities
from trioruntime import App, ShutdownError, ShutdownStuck
from trioruntime.local import Fault
from trioruntime.sqs import Consumer, Publisher

each_grace_period = pytest.mark.parametrize("grace_period", [5, 30])


async def test_a_handler_that_needs_18_more_seconds_finishes_under_30(queue, autojump_clock):
    fill(queue, "slow:18")
    handler = Handler()
    async with App(Publisher("orders"), Consumer("orders", handler), grace_period=30).running():
        await handler.has_started(1)
    assert handler.finished == ["slow:18"]
    assert counts(queue) == (0, 0, 1)


@each_grace_period
async def test_interrupted_messages_are_released_and_sends_flushed(
    local_aws, queue, grace_period, autojump_clock
):
    local_aws.latency = 0.1
    shipments = local_aws.create_queue("shipments")
    publisher = Publisher("shipments")
    started = trio.Event()

    async def handle(body: str):
        started.set()
        await trio.sleep(consumer.shutdown_timeout - 0.01)
        local_aws.inject("SendMessageBatch", Fault.slow(grace_period / 12))
        await publisher.send(body)

    fill(queue, "a")
    consumer = Consumer("orders", handle)
    async with App(publisher, consumer, grace_period=grace_period).running():
        await started.wait()
        began = trio.current_time()
    assert trio.current_time() - began <= grace_period - 1
    assert counts(queue) == (1, 0, 0)
    assert [message.body for message in shipments.messages()] == ["a"]


@each_grace_period
async def test_the_stop_ends_in_time_though_aws_is_silent(
    local_aws, queue, grace_period, autojump_clock, caplog
):
    publisher = Publisher("orders")
    started = trio.Event()

    async def handle(body: str):
        for operation in ("ReceiveMessage", "SendMessageBatch", "ChangeMessageVisibilityBatch"):
            local_aws.inject(operation, Fault.hang(), times=1000)
        started.set()
        # The send begins late, so that its own timeout does not end it before the stop does.
        await trio.sleep(consumer.shutdown_timeout - 0.01)
        await publisher.send(body)

    fill(queue, "a")
    consumer = Consumer("orders", handle)
    app = App(publisher, consumer, grace_period=grace_period)
    with pytest.raises(ShutdownError, match="orders-publisher") as raised:
        async with app.running():
            await started.wait()
    assert not isinstance(raised.value, ShutdownStuck)
    assert trio.current_time() <= grace_period - 1
    assert "could not settle 1 messages" in caplog.text


async def test_a_slow_delete_may_use_the_time_that_the_drain_left(local_aws, queue, autojump_clock):
    local_aws.inject("DeleteMessageBatch", Fault.slow(8))
    fill(queue, "a:1")
    handler = Handler()
    async with App(Consumer("orders", handler, concurrency=1), grace_period=30).running():
        await handler.has_started(1)
    assert len(calls(local_aws, "DeleteMessageBatch")) == 1
    assert counts(queue) == (0, 0, 1)


@each_grace_period
async def test_a_hung_release_is_tried_again_in_time(
    local_aws, queue, grace_period, autojump_clock
):
    local_aws.inject("ChangeMessageVisibilityBatch", Fault.hang())
    fill(queue, "a:inf")
    handler = Handler()
    async with App(Consumer("orders", handler), grace_period=grace_period).running():
        await handler.has_started(1)
    assert counts(queue) == (1, 0, 0)


@each_grace_period
async def test_a_stuck_threads_message_is_never_released(
    local_aws, queue, grace_period, mock_clock
):
    started, may_end = trio.Event(), threading.Event()

    def handle(body: str):
        trio.from_thread.run_sync(started.set)
        may_end.wait()

    fill(queue, "a")
    consumer = Consumer("orders", handle, visibility_timeout=600)
    try:
        with pytest.raises(ShutdownStuck):
            async with App(consumer, grace_period=grace_period).running():
                await started.wait()
                mock_clock.autojump_threshold = 0
    finally:
        may_end.set()
    assert trio.current_time() <= grace_period - 1
    assert visibilities(local_aws) == []
    assert counts(queue) == (0, 1, 0)


@pytest.mark.parametrize(
    ("grace_period", "options", "wait_time"),
    [
        (5, {}, 2),
        (2, {}, 1),
        (30, {}, 5),
        (30, {"wait_time": 20}, 18),
        (5, {"finish_polls": False}, 5),
        (None, {"wait_time": 20}, 18),
        (None, {"wait_time": 20, "shutdown_timeout": 25}, 20),
    ],
)
async def test_polls_are_shortened_to_fit_the_drain(
    local_aws, queue, grace_period, options, wait_time, autojump_clock
):
    inner = App(Consumer("orders", succeed, **options), name="inner")
    async with App(inner, grace_period=grace_period).running():
        await trio.sleep(0.01)
    [poll] = calls(local_aws, "ReceiveMessage")
    assert poll.params["WaitTimeSeconds"] == wait_time

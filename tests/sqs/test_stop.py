import threading

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.sqs.helpers import Handler, calls, counts, fill, succeed, visibilities
from trioruntime import App, LifecycleError, ShutdownStuck, StartError, StartTimeout, State
from trioruntime.aws import AwsClient
from trioruntime.local import Fault
from trioruntime.sqs import Consumer, Message, Publisher


async def test_what_a_poll_brings_during_the_stop_is_released(local_aws, queue, autojump_clock):
    local_aws.inject("ReceiveMessage", Fault.slow(2))
    fill(queue, "a", "b", "c")
    handler = Handler()
    async with Consumer("orders", handler).running():
        await trio.sleep(1)
    assert handler.started == []
    assert visibilities(local_aws) == [0, 0, 0]
    assert counts(queue) == (3, 0, 0)


async def test_finished_messages_are_deleted_at_once_when_stopping(
    local_aws, queue, autojump_clock
):
    fill(queue, "a:1", "b:1", "c:1")
    handler = Handler()
    async with Consumer("orders", handler, concurrency=3).running():
        await handler.has_started(3)
    assert counts(queue) == (0, 0, 3)
    assert trio.current_time() == 1


@pytest.mark.parametrize(
    ("options", "sent", "left"),
    [
        ({}, [0], (1, 0, 1)),
        ({"on_interrupt": "expire"}, [], (0, 1, 1)),
        ({"on_interrupt": "fail", "retry": 7}, [7], (0, 1, 1)),
    ],
)
async def test_the_deadline_cancels_and_on_interrupt_settles(
    local_aws, queue, options, sent, left, autojump_clock
):
    fill(queue, "quick:1", "endless:inf")
    handler = Handler()
    async with Consumer("orders", handler, concurrency=2, shutdown_timeout=2, **options).running():
        await handler.has_started(2)
    assert (handler.finished, handler.cancelled) == (["quick:1"], ["endless:inf"])
    assert trio.current_time() == 2
    assert visibilities(local_aws) == sent
    assert counts(queue) == left


async def test_a_message_that_never_started_is_released_under_any_policy(queue, autojump_clock):
    fill(queue, "a:inf", "b", "c")
    handler = Handler()
    options = {"concurrency": 1, "prefetch": 2, "on_interrupt": "expire"}
    async with Consumer("orders", handler, **options).running():
        await handler.has_started(1)
    assert handler.started == ["a:inf"]
    assert counts(queue) == (2, 1, 0)


async def test_an_idle_stop_takes_no_longer_than_the_open_poll(queue, autojump_clock):
    async with Consumer("orders", succeed).running():
        await trio.sleep(1)
    assert trio.current_time() == 5


async def test_an_aborted_poll_does_not_swallow_what_is_released(local_aws, queue, autojump_clock):
    local_aws.polls_outlive_clients = True
    fill(queue, "a:inf")
    handler = Handler()
    async with Consumer("orders", handler, finish_polls=False, shutdown_timeout=1).running():
        await handler.has_started(1)
        await trio.sleep(1)
    assert trio.current_time() == 2
    await queue.wait_for(visible=1, timeout=6)
    assert queue.statistics().received == 1


async def test_cancellation_propagates_after_the_verdicts_have_been_sent(
    local_aws, queue, autojump_clock
):
    local_aws.latency = 0.2
    fill(queue, "done", "endless:inf")
    handler = Handler()
    consumer = Consumer("orders", handler, concurrency=2, wait_time=0)
    with trio.CancelScope() as scope:
        async with consumer.running():
            await handler.has_started(2)
            await wait_all_tasks_blocked()
            scope.cancel()
            await trio.sleep_forever()
    assert scope.cancelled_caught
    assert consumer.state is State.STOPPED
    assert queue.statistics().acked == 1
    await queue.wait_for(visible=1, timeout=2)


async def test_a_silent_server_costs_the_stop_only_its_close_timeout(
    local_aws, queue, caplog, autojump_clock
):
    local_aws.inject("DeleteMessageBatch", Fault.hang(), times=None)
    fill(queue, "a:1")
    handler = Handler()
    async with Consumer("orders", handler, concurrency=1, close_timeout=3).running():
        await handler.has_started(1)
    assert trio.current_time() == 4
    assert "could not settle 1 messages" in caplog.text


async def test_a_handler_can_see_the_drain_begin(queue, autojump_clock):
    async def wind_up(message: Message[str]):
        while not message.stopping:
            await trio.sleep(1)
        message.ack()

    fill(queue, "a")
    async with Consumer("orders", wind_up, concurrency=1).running():
        await trio.sleep(2.5)
        assert queue.statistics().acked == 0
    assert (queue.statistics().acked, trio.current_time()) == (1, 3)


async def test_a_draining_handler_can_still_publish(local_aws, queue, autojump_clock):
    shipped, publisher = local_aws.create_queue("shipped"), Publisher("shipped")

    async def ship(body: str):
        await trio.sleep(3)
        await publisher.send(body)

    fill(queue, "a")
    async with App(publisher, Consumer("orders", ship)).running():
        await queue.wait_for(received=1)
        await trio.sleep(1)
    assert [message.body for message in shipped.messages()] == ["a"]
    assert counts(queue) == (0, 0, 1)


async def test_a_handler_may_request_the_stop_but_not_wait_for_it(queue, autojump_clock):
    async def handler(message):
        with pytest.raises(LifecycleError):
            await consumer.stop()
        consumer.request_stop()

    fill(queue, "a")
    consumer = Consumer("orders", handler)
    await consumer.serve()
    assert counts(queue) == (0, 0, 1)


async def test_a_handler_that_ignores_cancellation_is_not_released(queue, caplog, autojump_clock):
    async def handler(body: str):
        with trio.move_on_after(100 if body == "stuck" else 0, shield=True):
            await trio.sleep_forever()
        await trio.sleep_forever()

    fill(queue, "stuck", "willing")
    consumer = Consumer("orders", handler, concurrency=2, shutdown_timeout=1)
    with pytest.raises(ShutdownStuck):
        async with consumer.running():
            await trio.sleep(1)
            await consumer.stop()
            assert trio.current_time() == 7
            assert [each.body for each in queue.messages() if each.visible] == ["willing"]
    assert "test_stop.py" in caplog.text


async def test_one_missing_queue_keeps_every_handler_from_running(
    queue, monkeypatch, autojump_clock
):
    closed, aclose = [], AwsClient.aclose
    monkeypatch.setattr(AwsClient, "aclose", lambda self: closed.append(self) or aclose(self))
    fill(queue, "a")
    app = App(Consumer("orders", succeed), Consumer("missing", succeed))
    with pytest.raises(StartError, match=r"'missing' does not exist.*AWS_REGION"):
        await app.serve()
    assert queue.statistics().received == 0
    assert len(closed) == len(set(closed)) == 2


async def test_an_injected_client_stays_open(queue, autojump_clock):
    async with AwsClient() as aws:
        async with App(
            Consumer("orders", succeed, aws=aws), Publisher("orders", aws=aws)
        ).running():
            pass
        assert await aws.call("sqs", "GetQueueUrl", QueueName="orders") == {"QueueUrl": queue.url}


async def test_the_queue_is_resolved_inside_the_start_timeout(local_aws, queue, autojump_clock):
    local_aws.inject("GetQueueUrl", Fault.hang())
    with pytest.raises(StartTimeout, match="orders did not start within 2 s"):
        await Consumer("orders", succeed, start_timeout=2).serve()
    assert calls(local_aws, "ReceiveMessage") == []


async def test_no_task_is_left_after_the_stop(queue, autojump_clock):
    before = trio.lowlevel.current_statistics().tasks_living
    fill(queue, "a", "b:inf")
    async with Consumer("orders", Handler()).running():
        await trio.sleep(60)
    assert trio.lowlevel.current_statistics().tasks_living == before


class Blocking:
    """A `def` handler that runs until it is let go or, if *cooperative*, cancelled."""

    def __init__(self, cooperative=False):
        self.cooperative = cooperative
        self.started, self.go = trio.Event(), threading.Event()

    def __call__(self, body: str):
        trio.from_thread.run_sync(self.started.set)
        while not self.go.wait(0.005):
            if self.cooperative:
                trio.from_thread.check_cancelled()


async def test_a_thread_that_is_still_running_is_left_to_expire(local_aws):
    queue, handler = local_aws.create_queue("orders"), Blocking()
    fill(queue, "a")
    options = {"concurrency": 1, "shutdown_timeout": 0, "close_timeout": 0.3}
    with pytest.raises(ShutdownStuck):
        async with Consumer("orders", handler, **options).running():
            await handler.started.wait()
    handler.go.set()
    assert counts(queue) == (0, 1, 0)


async def test_a_thread_that_checks_for_cancellation_is_released(local_aws):
    queue, handler = local_aws.create_queue("orders"), Blocking(cooperative=True)
    fill(queue, "a")
    async with Consumer("orders", handler, concurrency=1, shutdown_timeout=0).running():
        await handler.started.wait()
    assert counts(queue) == (1, 0, 0)


async def test_a_thread_that_finishes_just_after_the_deadline_is_acknowledged(local_aws):
    queue, handler = local_aws.create_queue("orders"), Blocking()
    fill(queue, "a")
    async with Consumer("orders", handler, concurrency=1).running() as consumer:
        await handler.started.wait()
        consumer.request_stop(timeout=0)
        await wait_all_tasks_blocked()
        handler.go.set()
    assert counts(queue) == (0, 0, 1)


@pytest.mark.parametrize("operation", ["DeleteMessageBatch", "ChangeMessageVisibilityBatch"])
async def test_one_hung_call_leaves_time_for_another(local_aws, queue, autojump_clock, operation):
    local_aws.inject(operation, Fault.hang())
    fill(queue, "a:20.5", "b")
    options = {"concurrency": 1, "prefetch": 1, "visibility_timeout": 60}
    async with Consumer("orders", Handler(), **options).running():
        await trio.sleep(20.2)
    assert counts(queue) == (1, 0, 1)


async def test_an_error_during_a_handlers_cleanup_fails_only_its_message(queue, autojump_clock):
    async def clumsy():
        try:
            await trio.sleep_forever()
        finally:
            raise ValueError("in the cleanup")

    async def handler(message):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(clumsy)
            await trio.sleep_forever()

    fill(queue, "a")
    async with Consumer("orders", handler, retry=100, shutdown_timeout=15).running():
        await trio.sleep(1)
    await queue.wait_for(visible=1, timeout=101)
    assert trio.current_time() == pytest.approx(116, abs=0.5)


async def test_a_message_that_waits_for_a_thread_has_not_started(local_aws):
    queue, handler = local_aws.create_queue("orders"), Blocking()
    fill(queue, "a", "b", "c")
    limiter = trio.CapacityLimiter(1)
    async with Consumer("orders", handler, concurrency=3, limiter=limiter).running() as consumer:
        await handler.started.wait()
        assert limiter.borrowed_tokens == 1
        consumer.request_stop()
        handler.go.set()
    assert counts(queue) == (2, 0, 1)

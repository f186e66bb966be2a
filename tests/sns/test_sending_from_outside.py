"""Both publishers, used from threads and from asyncio code."""

import asyncio
import threading
from unittest.mock import ANY

import pytest
import trio
import trio.testing

from tests.sns.conftest import Destination
from tests.sns.test_both_publishers import in_trace
from tests.sqs.helpers import counts
from trioruntime import App, LifecycleError
from trioruntime.aws import AwsError
from trioruntime.bridge import AsyncioBridge, running_in_asyncio
from trioruntime.local import Fault
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import Consumer, InvalidMessage, Outgoing, Publisher, PublishError


@pytest.fixture(params=[Publisher, TopicPublisher])
def events(local_aws, request):
    return Destination(local_aws, request.param, "events")


@pytest.fixture
def orders(local_aws):
    return local_aws.create_queue("orders")


@pytest.fixture
def bridge(loop_kind):
    return AsyncioBridge()


async def wait_until_accepted(publisher):
    while not publisher.statistics().buffered_events:
        await trio.lowlevel.checkpoint()
    await trio.testing.wait_all_tasks_blocked()


async def test_a_def_handler_sends_one_message_and_many(events, orders):
    def handle(body: str):
        ids.append(publisher.send_sync(body, attributes={"a": "b"}))
        ids.extend(publisher.send_many_sync([{"n": 1}, Outgoing("last")]))

    publisher, ids = events.publisher(), []
    orders.send("first")
    async with App(publisher, Consumer("orders", handle, finish_polls=False)).running():
        await orders.wait_for(acked=1)
    assert events.bodies() == ["first", '{"n":1}', "last"]
    assert events.queue.messages()[0].attributes == {"a": "b", "trioruntime.event_id": ANY}
    assert len(set(ids)) == 3


async def test_a_thread_that_trio_did_not_start_can_send(events):
    async with events.publisher().running() as publisher:
        thread = threading.Thread(target=publisher.send_sync, args=["a"])
        thread.start()
        await trio.to_thread.run_sync(thread.join)
    assert events.bodies() == ["a"]


async def test_a_thread_gets_the_errors_that_trio_code_gets(events, local_aws):
    publisher = events.publisher()
    with pytest.raises(LifecycleError, match="not open"):
        await trio.to_thread.run_sync(publisher.send_sync, "early")
    async with publisher.running():
        with pytest.raises(InvalidMessage, match="empty"):
            await trio.to_thread.run_sync(publisher.send_sync, "")
        with pytest.raises(TypeError, match="list of messages"):
            await trio.to_thread.run_sync(publisher.send_many_sync, "text")
        with pytest.raises(PublishError, match="1 of 2") as raised:
            await trio.to_thread.run_sync(publisher.send_many_sync, ["", "good"])
        local_aws.inject(events.operation, Fault.error("AccessDenied"))
        with pytest.raises(AwsError, match="AccessDenied"):
            await trio.to_thread.run_sync(publisher.send_sync, "refused")
    with pytest.raises(LifecycleError, match="not open"):
        await trio.to_thread.run_sync(publisher.send_many_sync, ["late"])
    assert [type(result) for result in raised.value.results] == [InvalidMessage, str]
    assert events.bodies() == ["good"]


async def test_items_are_read_in_the_callers_thread_and_carry_its_trace(events):
    def items():
        yield threading.get_ident()

    def send():
        with in_trace() as trace_id:
            publisher.send_many_sync(items())
        return threading.get_ident(), trace_id

    async with events.publisher().running() as publisher:
        thread_id, trace_id = await trio.to_thread.run_sync(send)
    [message] = events.queue.messages()
    assert message.body == str(thread_id)
    assert trace_id in message.attributes["traceparent"]


async def test_a_blocking_send_is_refused_on_an_event_loop(events, bridge):
    async def block():
        publisher.send_many_sync(["a"])

    publisher = events.publisher()
    async with App(bridge, publisher).running():
        with pytest.raises(RuntimeError, match=r"await send\(\)"):
            publisher.send_sync("a")
        with pytest.raises(RuntimeError, match=r"await send_many\(\)"):
            await bridge.run(block)
        await trio.to_thread.run_sync(publisher.send_sync, "b")
    assert events.bodies() == ["b"]


async def test_a_handlers_timeout_ends_a_blocking_send(events, orders, local_aws, mock_clock):
    def handle(body: str):
        try:
            publisher.send_sync(body)
        except trio.Cancelled:
            token.run_sync_soon(cancelled.set)
            raise

    token, cancelled = trio.lowlevel.current_trio_token(), trio.Event()
    publisher = events.publisher()
    consumer = Consumer("orders", handle, handler_timeout=1, finish_polls=False)
    local_aws.inject(events.operation, Fault.slow(2))
    orders.send("a")
    async with App(publisher, consumer).running():
        await wait_until_accepted(publisher)
        mock_clock.jump(1)
        await cancelled.wait()
        assert events.bodies() == []
        mock_clock.autojump_threshold = 0.05
    assert (counts(orders)[2], events.bodies()) == (0, ["a"])


async def test_the_close_gives_a_waiting_thread_its_id(events, local_aws, mock_clock):
    async def send():
        ids.append(await trio.to_thread.run_sync(publisher.send_sync, "a"))

    ids = []
    local_aws.inject(events.operation, Fault.slow(1))
    async with trio.open_nursery() as nursery, events.publisher().running() as publisher:
        nursery.start_soon(send)
        await wait_until_accepted(publisher)
        mock_clock.autojump_threshold = 0
    assert ([type(each) for each in ids], events.bodies()) == ([str], ["a"])


async def test_an_asyncio_handler_awaits_sends(events, orders, bridge):
    async def handle(body: str):
        await publisher.send(body)
        await asyncio.gather(publisher.send("b"), publisher.send_many(["c", "d"]))
        with pytest.raises(InvalidMessage):
            await publisher.send("")
        with pytest.raises(PublishError):
            await publisher.send_many([""])

    publisher = events.publisher()
    orders.send("a")
    consumer = Consumer("orders", bridge.wrap(handle), finish_polls=False)
    async with App(bridge, publisher, consumer).running():
        await orders.wait_for(acked=1)
    assert sorted(events.bodies()) == ["a", "b", "c", "d"]


async def test_cancelling_an_asyncio_send_does_not_wait_for_aws(
    events, bridge, local_aws, mock_clock
):
    async def send():
        await publisher.send("a")

    publisher = events.publisher()
    local_aws.inject(events.operation, Fault.slow(1))
    async with App(bridge, publisher).running():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(bridge.run, send)
            await wait_until_accepted(publisher)
            nursery.cancel_scope.cancel()
        assert (trio.current_time(), events.bodies()) == (0, [])
        mock_clock.jump(1)
    assert events.bodies() == ["a"]


async def test_a_cancelled_asyncio_send_stops_waiting_for_room(
    events, bridge, local_aws, mock_clock, monkeypatch
):
    async def send():
        await publisher.send("waits")

    def is_sending():
        nurseries = trio.lowlevel.current_root_task().child_nurseries
        tasks = [task for nursery in nurseries for task in nursery.child_tasks]
        return any(task.name == f"{publisher.name} send" for task in tasks)

    monkeypatch.setattr("trioruntime._messaging.batching.MAX_PENDING_MESSAGES", 1)
    publisher = events.publisher()
    local_aws.inject(events.operation, Fault.slow(1))
    async with App(bridge, publisher).running(), trio.open_nursery() as outer:
        outer.start_soon(publisher.send, "fills")
        await wait_until_accepted(publisher)
        async with trio.open_nursery() as inner:
            inner.start_soon(bridge.run, send)
            while not is_sending():
                await trio.lowlevel.checkpoint()
            await trio.testing.wait_all_tasks_blocked()
            inner.cancel_scope.cancel()
        await trio.testing.wait_all_tasks_blocked()
        assert not is_sending()
        mock_clock.jump(1)
    assert events.bodies() == ["fills"]


def test_an_asyncio_host_awaits_sends(events):
    async def main():
        async with running_in_asyncio(events.publisher()) as publisher:
            await publisher.send("a")
        with pytest.raises(LifecycleError, match="not open"):
            await publisher.send("late")

    asyncio.run(main())
    assert events.bodies() == ["a"]

"""Asyncio handlers under an App's grace period."""

import asyncio
import contextlib
import threading

import pytest
import trio

from tests.sqs.helpers import counts
from trioruntime import App, ShutdownStuck, State
from trioruntime.bridge import AsyncioBridge
from trioruntime.sqs import Consumer


async def set_in_trio(event):
    event.set()


@pytest.mark.parametrize("grace_period", [5, 30])
async def test_an_interrupted_asyncio_handlers_message_is_released(
    local_aws, loop_kind, grace_period, mock_clock
):
    queue, bridge, started = local_aws.create_queue("orders"), AsyncioBridge(), trio.Event()

    async def handle(body: str):
        await bridge.call_trio(set_in_trio, started)
        await asyncio.Event().wait()

    queue.send("a")
    consumer = Consumer("orders", bridge.wrap(handle), concurrency=1)
    async with App(bridge, consumer, grace_period=grace_period).running():
        await started.wait()
        consumer.request_stop()
        # The clock then stands still, so that a loop in a thread has all the time that it needs.
        mock_clock.jump(consumer.shutdown_timeout)
    assert counts(queue) == (1, 0, 0)


@pytest.mark.parametrize("grace_period", [5, 30])
async def test_the_stop_goes_on_without_an_asyncio_handler_that_ignores_it(
    local_aws, loop_kind, grace_period, mock_clock
):
    queue, bridge, started = local_aws.create_queue("orders"), AsyncioBridge(), trio.Event()
    may_end = threading.Event()
    tasks = []

    async def handle(body: str):
        tasks.append(asyncio.current_task())
        while not may_end.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                if not started.is_set():
                    await bridge.call_trio(set_in_trio, started)
                await asyncio.Event().wait()

    async def end_the_handler_after_the_stop():
        await app.stop()
        stopped.append((app.state, trio.current_time(), counts(queue)))
        may_end.set()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            tasks[0].get_loop().call_soon_threadsafe(tasks[0].cancel)

    queue.send("a")
    stopped = []
    consumer = Consumer("orders", bridge.wrap(handle), visibility_timeout=600)
    app = App(bridge, consumer, grace_period=grace_period)
    async with trio.open_nursery() as nursery:
        with pytest.raises(ShutdownStuck):
            async with app.running():
                await started.wait()
                mock_clock.autojump_threshold = 0
                nursery.start_soon(end_the_handler_after_the_stop)
    [(state, seconds, left)] = stopped
    assert (state, left) == (State.STOPPED, (0, 1, 0))
    assert seconds <= grace_period - 1

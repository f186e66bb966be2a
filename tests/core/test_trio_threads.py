"""Each private name of Trio that `trio_threads.py` uses has a test, which fails when it changes."""

import random
import threading

import pytest
import trio
from trio.testing import active_thread_count

from trioruntime._core.trio_threads import (
    ThreadCancellation,
    attach_thread,
    counted_as_active,
    detach_thread,
    is_cancelled,
    remove_shields,
    scheduling_by,
)


async def run_in_a_plain_thread(fn):
    results = []
    thread = threading.Thread(target=lambda: results.append(fn()))
    thread.start()
    await trio.to_thread.run_sync(thread.join)
    return results[0]


async def test_a_thread_finds_trio_only_while_it_is_attached():
    token = trio.lowlevel.current_trio_token()

    def call_trio():
        attach_thread(token)
        found = trio.from_thread.run_sync(trio.lowlevel.current_trio_token)
        detach_thread()
        with pytest.raises(RuntimeError, match="wasn't created by Trio"):
            trio.from_thread.run_sync(int)
        return found

    assert await run_in_a_plain_thread(call_trio) is token


async def test_a_cancellation_is_met_only_when_the_thread_checks_for_it():
    cancellation = ThreadCancellation()

    def raise_cancel():
        raise InterruptedError

    def check():
        cancellation.bind_thread()
        trio.from_thread.check_cancelled()
        cancellation.cancel(raise_cancel)
        before = cancellation.was_met
        with pytest.raises(InterruptedError):
            trio.from_thread.check_cancelled()
        return before, cancellation.was_met

    assert await run_in_a_plain_thread(check) == (False, True)


async def test_a_task_is_cancelled_by_an_outer_scope_unless_it_is_shielded():
    task = trio.lowlevel.current_task()
    with trio.CancelScope() as outer, trio.CancelScope() as inner:
        found = [is_cancelled(task)]
        outer.cancel()
        found.append(is_cancelled(task))
        inner.shield = True
        found.append(is_cancelled(task))
    assert found == [False, True, False]


async def test_trios_testing_tools_count_the_block_as_a_thread():
    with counted_as_active():
        assert active_thread_count() == 1
    assert active_thread_count() == 0


async def test_a_seed_fixes_the_order_of_tasks():
    async def order_under(seed):
        async def note(number):
            order.append(number)

        order = []
        with scheduling_by(random.Random(seed)):
            async with trio.open_nursery() as nursery:
                for number in range(20):
                    nursery.start_soon(note, number)
        return tuple(order)

    orders = [await order_under(seed) for seed in (1, 2, 3, 1, 2, 3)]
    assert orders[:3] == orders[3:]
    assert len(set(orders)) == 3


async def test_a_cancellation_reaches_a_task_whose_shields_are_removed():
    task = trio.lowlevel.current_task()
    around, cancelled = trio.CancelScope(shield=True), trio.CancelScope()
    with around, cancelled, trio.CancelScope(shield=True), trio.CancelScope(shield=True):
        cancelled.cancel()
        remove_shields(task, within=cancelled)
        await trio.lowlevel.checkpoint()
    assert cancelled.cancelled_caught
    assert around.shield

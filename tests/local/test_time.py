"""Everything that waits does so on Trio's clock."""

import pytest
import trio
import trio.testing

from tests.local.helpers import FIFO, Remote
from trioruntime.local import LocalAws, WaitTimeout


async def poll_into(results, remote, wait=20):
    bodies = await remote.bodies(WaitTimeSeconds=wait)
    results.append((trio.current_time(), bodies))


async def test_a_send_ends_the_oldest_poll_and_the_next_waits_on(remote, queue, autojump_clock):
    results = []
    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(poll_into, results, remote)
            await trio.sleep(1)
        queue.send("a")
    assert results == [(2, ["a"]), (21, [])]


async def test_an_open_poll_gets_a_message_when_its_delay_ends(remote, queue, autojump_clock):
    results = []
    async with trio.open_nursery() as nursery:
        nursery.start_soon(poll_into, results, remote)
        await trio.sleep(1)
        queue.send("a", delay=3)
    assert results == [(4, ["a"])]


async def test_a_change_of_visibility_counts_from_the_call(remote, queue, autojump_clock):
    queue.send("a")
    [message] = await remote.receive()
    await trio.sleep(10)
    await remote.hide(message, 5)
    await queue.wait_for(visible=1, hidden=0)
    assert trio.current_time() == 15


@pytest.mark.parametrize(("outlive", "visible_at"), [(False, 4), (True, 34)])
async def test_an_abandoned_poll_can_swallow_a_message(
    local, remote, queue, autojump_clock, outlive, visible_at
):
    local.polls_outlive_clients = outlive
    with trio.move_on_after(1):
        await remote.receive(WaitTimeSeconds=5)
    queue.send("a", delay=3)
    await queue.wait_for(visible=1)
    assert trio.current_time() == visible_at


@pytest.mark.parametrize(("delay", "received"), [(3, 1), (5, 0)])
async def test_an_abandoned_poll_acts_on_time_with_nobody_looking(
    local, remote, queue, autojump_clock, delay, received
):
    local.polls_outlive_clients = True
    with trio.move_on_after(1):
        await remote.receive(WaitTimeSeconds=5)
    queue.send("a", delay=delay)
    await trio.sleep(34)
    assert (queue.statistics().visible, queue.statistics().received) == (1, received)


async def test_deduplication_lasts_five_minutes_also_past_a_delete(aws, autojump_clock):
    remote = await Remote.create(aws, **FIFO)
    first = await remote.send("a", MessageGroupId="g")
    await remote.delete(*await remote.receive())
    await trio.sleep(299)
    assert await remote.send("a", MessageGroupId="g") == first
    assert await remote.bodies() == []
    await trio.sleep(1)
    await remote.send("a", MessageGroupId="g")
    assert await remote.bodies() == ["a"]


async def test_a_fifo_group_waits_for_its_first_hidden_message(local, aws, autojump_clock):
    queue = local.create_queue("orders.fifo", visibility_timeout=10)
    remote = Remote(aws, queue.url)
    for body in "abc":
        queue.send(body, group="g")
    first, _ = await remote.receive(2)
    await remote.delete(first)
    assert await remote.bodies(WaitTimeSeconds=20) == ["b", "c"]
    assert trio.current_time() == 10


async def test_a_message_expires_with_the_retention_period(remote, queue, autojump_clock):
    queue.send("a")
    await remote.call("SetQueueAttributes", Attributes={"MessageRetentionPeriod": "60"})
    await queue.wait_for(visible=0)
    assert (trio.current_time(), queue.statistics().acked) == (60, 0)


async def test_timestamps_follow_the_virtual_clock(remote, queue, autojump_clock):
    queue.send("a")
    await trio.sleep(1000)
    [message] = await remote.receive()
    times = message["Attributes"]
    waited = int(times["ApproximateFirstReceiveTimestamp"]) - int(times["SentTimestamp"])
    assert waited == pytest.approx(1_000_000, abs=1)


async def test_half_of_the_latency_comes_before_the_operation(local, remote, queue, autojump_clock):
    local.latency = 4
    async with trio.open_nursery() as nursery:
        nursery.start_soon(remote.send, "a")
        await queue.wait_for(sent=1)
        assert trio.current_time() == 2
    assert trio.current_time() == 4


async def test_deleting_a_queue_ends_its_polls(local, remote, autojump_clock):
    results = []
    async with trio.open_nursery() as nursery:
        nursery.start_soon(poll_into, results, remote)
        await trio.sleep(1)
        local.delete_queue("orders")
    assert results == [(1, [])]


async def test_a_wait_that_times_out_shows_the_counts(queue, autojump_clock):
    queue.send("a")
    queue.send("b")
    await queue.wait_for(sent=1, visible=2)
    with pytest.raises(WaitTimeout, match=r"reach visible=1 within 5 s.*visible=2") as caught:
        await queue.wait_for(visible=1, timeout=5)
    assert isinstance(caught.value, AssertionError)
    assert trio.current_time() == 5
    with pytest.raises(TypeError, match="deleted"):
        await queue.wait_for(deleted=1)


def test_time_stands_still_outside_trio_and_carries_on_in_each_run():
    queue = LocalAws().create_queue("orders", delay=10)
    queue.send("a")

    async def seconds_until_visible(timeout):
        await trio.sleep(0.1)  # An origin that floats can't add exactly.
        with trio.move_on_after(timeout):
            await queue.wait_for(visible=1)
        queue.statistics()
        return trio.current_time() - 0.1

    for timeout, expected in [(4, 4), (100, 6)]:
        clock = trio.testing.MockClock(autojump_threshold=0)
        assert trio.run(seconds_until_visible, timeout, clock=clock) == pytest.approx(expected)

"""A FIFO receive can be repeated with its ReceiveRequestAttemptId."""

import pytest
import trio

from tests.local.helpers import Remote, refused
from trioruntime.aws import AwsError
from trioruntime.local import Fault

SAME = {"ReceiveRequestAttemptId": "first"}


@pytest.fixture
def queue(local):
    queue = local.create_queue("orders.fifo", visibility_timeout=600)
    for body in "ab":
        queue.send(body, group="g")
    return queue


async def test_a_repeat_gives_the_same_reply_and_restarts_the_timeout(
    remote, queue, autojump_clock
):
    first = await remote.receive(**SAME)
    assert await remote.receive(ReceiveRequestAttemptId="other") == []
    for _ in range(2):
        await trio.sleep(100)
        assert await remote.receive(**SAME) == first
    await queue.wait_for(visible=2)
    assert (trio.current_time(), queue.statistics().received) == (800, 2)


async def test_a_lost_reply_is_recovered_ahead_of_older_polls(local, remote, autojump_clock):
    local.inject("ReceiveMessage", Fault.lose_reply())
    with pytest.raises(AwsError):
        await remote.receive(**SAME)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: remote.receive(WaitTimeSeconds=20))
        await trio.sleep(1)
        assert await remote.bodies(**SAME) == ["a", "b"]


async def test_a_retry_gets_what_its_abandoned_poll_takes(local, remote, queue, autojump_clock):
    local.polls_outlive_clients = True
    await remote.receive()
    with trio.move_on_after(1):
        await remote.receive(WaitTimeSeconds=20, **SAME)

    async def send_later():
        await trio.sleep(1)
        queue.send("c", group="h")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send_later)
        assert await remote.bodies(WaitTimeSeconds=20, **SAME) == ["c"]


@pytest.mark.parametrize("change", ["delete", "extend", "five minutes"])
async def test_a_receive_is_not_repeated_after(change, remote, autojump_clock):
    head, _ = await remote.receive(**SAME)
    if change == "delete":
        await remote.delete(head)
    elif change == "extend":
        await remote.hide(head, 900)
    else:
        await trio.sleep(299)
        assert await remote.bodies(**SAME) == ["a", "b"]
        await trio.sleep(1)
    assert await remote.receive(**SAME) == []


async def test_the_id_is_checked_and_a_standard_queue_ignores_it(aws, remote):
    with refused("InvalidParameterValue"):
        await remote.receive(ReceiveRequestAttemptId="x" * 129)
    standard = await Remote.create(aws)
    await standard.send("a")
    assert [await standard.bodies(**SAME) for _ in range(2)] == [["a"], []]

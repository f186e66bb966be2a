"""A call on a connection that is open already has no cancel scope, and still ends in time."""

import os

import trio
import trio.testing

from tests.aws.servers import failure_of, hang_up, reply, silence
from trioruntime.aws import _service_client
from trioruntime.sqs._queue import Address


async def open_connections(peer, aws, count):
    async def answer_together(request):
        await peer.until_requests(count)
        return reply()

    peer.will(answer_together)
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(aws.call, "sqs", "ListQueues")
    peer.requests.clear()


async def test_each_call_ends_at_its_own_deadline(mock_clock, peer, aws):
    await open_connections(peer, aws, 3)
    peer.will(silence)
    ended, ends = trio.open_memory_channel(3)

    async def call(timeout):
        error = await failure_of(aws.with_options(timeout=timeout))
        await ended.send((timeout, error.code))

    async with trio.open_nursery() as nursery:
        for count, timeout in enumerate([30, 5, 60], start=1):
            nursery.start_soon(call, timeout)
            await peer.until_requests(count)
        for timeout in (5, 30, 60):
            mock_clock.jump(timeout - 0.5 - trio.current_time())
            await trio.testing.wait_all_tasks_blocked()
            assert ends.statistics().current_buffer_used == 0
            mock_clock.jump(0.5)
            assert await ends.receive() == (timeout, "Timeout")
    await peer.until_all_closed()
    assert len(peer.requests) == peer.accepted == 3


async def test_the_deadline_of_a_call_that_has_ended_spares_the_next(mock_clock, peer, aws):
    async def answer_later(request):
        mock_clock.jump(2)
        await trio.testing.wait_all_tasks_blocked()
        return reply({"a": 1})

    await open_connections(peer, aws, 1)
    peer.will(reply(), answer_later)
    await aws.with_options(timeout=1).call("sqs", "ListQueues")
    assert await aws.call("sqs", "ListQueues") == {"a": 1}
    assert peer.accepted == 1


async def test_a_reply_that_came_while_trio_was_blocked_is_read(mock_clock, server, once):
    async def answer_and_block(request):
        os.write(request.stream.socket.fileno(), reply({"a": 1}))
        mock_clock.jump(21)
        return b""

    await open_connections(server, once, 1)
    server.will(answer_and_block)
    # Trio runs the timer and the caller in a random order.
    for _ in range(20):
        assert await once.call("sqs", "ListQueues") == {"a": 1}


async def test_a_request_that_is_sent_again_keeps_its_deadline(mock_clock, peer, once):
    async def wait_out_the_deadline(request):
        mock_clock.jump(20)
        await silence(request)

    await open_connections(peer, once, 1)
    peer.will(hang_up, wait_out_the_deadline)
    assert (await failure_of(once)).code == "Timeout"


async def test_a_wait_for_a_connection_ends_at_the_deadline(mock_clock, peer, aws, monkeypatch):
    monkeypatch.setattr(_service_client, "MAX_OTHER_CALLS", 1)
    peer.will(silence)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(aws.call, "sqs", "ListQueues")
        await peer.until_requests(1)
        trio.lowlevel.current_trio_token().run_sync_soon(mock_clock.jump, 1)
        assert (await failure_of(aws.with_options(timeout=1))).code == "Timeout"
        nursery.cancel_scope.cancel()
    assert len(peer.requests) == 1


async def test_an_aborted_batch_ends_at_once_and_is_not_sent_again(mock_clock, peer, aws):
    queue = await Address.parse("test", "http://127.0.0.1/123456789012/orders").resolve(aws)

    async def abort(request):
        queue.abort_batches()
        await silence(request)

    await open_connections(peer, aws, 1)
    peer.will(abort)
    [error] = await queue.delete(["handle"])
    assert (error.code, error.retryable) == ("Timeout", True)
    assert "no answer in time" in str(error)
    assert len(peer.requests) == 1


async def test_closing_the_client_leaves_no_task(server, aws):
    def timers():
        nurseries = trio.lowlevel.current_root_task().child_nurseries
        return [task for each in nurseries for task in each.child_tasks if "AwsClient" in task.name]

    await open_connections(server, aws, 1)
    await aws.call("sqs", "ListQueues")
    assert len(timers()) == 1
    await aws.aclose()
    await trio.testing.wait_all_tasks_blocked()
    assert timers() == []

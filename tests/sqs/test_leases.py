import pytest
import trio

from tests.sqs.helpers import Handler, calls, counts, fill, visibilities
from trioruntime import App
from trioruntime.local import Fault
from trioruntime.sqs import Consumer

EXTEND = "ChangeMessageVisibilityBatch"


async def test_a_ten_minute_handler_keeps_its_message(local_aws, queue, autojump_clock):
    fill(queue, *(f"{n}:600" for n in range(5)))
    async with Consumer("orders", Handler()).running():
        await queue.wait_for(acked=5, timeout=601)
    assert queue.statistics().received == 5
    assert set(visibilities(local_aws)) == {30}
    assert {len(call.params["Entries"]) for call in calls(local_aws, EXTEND)} == {5}


async def test_messages_that_wait_for_a_slot_are_kept_from_a_second_consumer(queue, autojump_clock):
    bodies = [f"{n}:2" for n in range(10)]
    fill(queue, *bodies)
    first, second = Handler(), Handler()
    async with Consumer("orders", first, concurrency=1, prefetch=9, visibility_timeout=5).running():
        await first.has_started(1)
        async with Consumer("orders", second).running():
            await queue.wait_for(acked=10)
    assert (first.started, second.started) == (bodies, [])


async def test_the_retry_delay_lands_after_a_heartbeat_on_the_wire(
    local_aws, queue, caplog, autojump_clock
):
    local_aws.inject(EXTEND, Fault.slow(4))
    fill(queue, "a:11")
    handler = Handler(failing=["a:11"])
    async with Consumer("orders", handler, retry=200).running():
        await handler.has_started(2)
    assert handler.times[1] == 214
    assert "could not" not in caplog.text


async def test_a_heartbeat_that_loses_the_race_with_a_delete_is_no_error(
    local_aws, queue, caplog, autojump_clock
):
    local_aws.inject(EXTEND, Fault.slow(4))
    fill(queue, "a:11")
    async with Consumer("orders", Handler()).running():
        await trio.sleep(20)
    assert len(calls(local_aws, EXTEND)) == 1
    assert counts(queue) == (0, 0, 1)
    assert caplog.text == ""


async def test_a_failed_heartbeat_is_tried_again_in_time(local_aws, queue, autojump_clock):
    local_aws.inject(EXTEND, Fault.hang())
    local_aws.inject(EXTEND, Fault.throttle())
    fill(queue, "a:100")
    async with Consumer("orders", Handler()).running():
        await queue.wait_for(acked=1, timeout=101)
    assert queue.statistics().received == 1


@pytest.mark.parametrize(("policy", "cancelled"), [("cancel", ["a:40"]), ("continue", [])])
async def test_on_lease_lost_says_whether_the_handler_goes_on(
    local_aws, queue, caplog, policy, cancelled, autojump_clock
):
    local_aws.inject(EXTEND, Fault.refuse(), times=None)
    fill(queue, "a:40")
    handler = Handler()
    async with Consumer("orders", handler, concurrency=1, on_lease_lost=policy).running():
        await trio.sleep(31)
        assert handler.cancelled == cancelled
    assert caplog.text.count("lost its lease") == 1


async def test_without_a_heartbeat_nothing_is_extended(local_aws, queue, autojump_clock):
    fill(queue, "a:40")
    handler = Handler()
    async with Consumer("orders", handler, concurrency=1, heartbeat=False).running():
        await trio.sleep(35)
        assert counts(queue) == (1, 0, 0)
    assert calls(local_aws, EXTEND) == []
    assert handler.finished == ["a:40"]


async def test_the_heartbeat_goes_on_through_the_drain(queue, autojump_clock):
    fill(queue, "a:100")
    handler = Handler()
    async with App(Consumer("orders", handler), shutdown_timeout=120).running() as app:
        await handler.has_started(1)
        app.request_stop()
        await trio.sleep(99)
        assert counts(queue) == (0, 1, 0)
    assert counts(queue) == (0, 0, 1)


async def test_no_extension_goes_past_twelve_hours(local_aws, queue, caplog, autojump_clock):
    fill(queue, "a:inf")
    handler = Handler()
    async with Consumer("orders", handler, concurrency=1, visibility_timeout=7200).running():
        await handler.has_started(2)
    assert 43_190 <= handler.times[1] <= 43_200
    assert "could not extend" not in caplog.text

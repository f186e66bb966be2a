import pytest
import trio

from tests.sqs.helpers import Handler, calls, counts, fill, succeed
from trioruntime import Status
from trioruntime.local import Fault
from trioruntime.sqs import Consumer


async def test_one_hung_handler_holds_up_only_its_own_slot(queue, autojump_clock):
    fill(queue, "hung:inf", *(f"{n}:1" for n in range(99)))
    handler = Handler()
    async with Consumer("orders", handler, concurrency=50).running() as consumer:
        await queue.wait_for(acked=99, timeout=4)
        assert consumer.statistics().active_jobs == 1
    assert handler.most_running == 50


async def test_no_more_is_received_than_slots_and_prefetch_allow(queue, autojump_clock):
    fill(queue, *(f"{n}:inf" for n in range(40)))
    async with Consumer("orders", Handler(), concurrency=12, prefetch=3).running() as consumer:
        await trio.sleep(10)
        statistics = consumer.statistics()
        assert (statistics.active_jobs, statistics.buffered_events) == (12, 3)
        assert counts(queue) == (25, 15, 0)


async def test_an_idle_consumer_goes_back_to_one_poll(local_aws, queue, autojump_clock):
    local_aws.latency = 0.02
    fill(queue, *map(str, range(1000)))
    async with Consumer("orders", succeed, concurrency=100).running():
        await queue.wait_for(acked=1000, timeout=1)  # One poll at a time would need two seconds.
        await trio.sleep(10)
        local_aws.calls.clear()
        await trio.sleep(60)
        assert 11 <= len(local_aws.calls) <= 12


async def test_short_polls_of_an_empty_queue_do_not_spin(local_aws, queue, autojump_clock):
    async with Consumer("orders", succeed, wait_time=0).running():
        await trio.sleep(10)
    assert len(calls(local_aws, "ReceiveMessage")) <= 41


async def test_receives_and_deletes_travel_in_full_batches(local_aws, queue, autojump_clock):
    local_aws.latency = 0.002
    fill(queue, *(f"{n}:{n % 7 / 1000}" for n in range(2000)))
    async with Consumer("orders", Handler(), concurrency=100).running():
        await queue.wait_for(acked=2000)
    assert len(local_aws.calls) / 2000 <= 0.22


async def test_a_poll_that_is_never_answered_times_out_and_shows_in_health(
    local_aws, queue, autojump_clock
):
    local_aws.inject("ReceiveMessage", Fault.hang(), times=2)
    fill(queue, "a")
    async with Consumer("orders", succeed).running() as consumer:
        await trio.sleep(20)
        assert (await consumer.health()).status is Status.DOWN
        await queue.wait_for(acked=1, timeout=20)
        assert (await consumer.health()).status is Status.UP


async def test_polling_outlives_replies_that_are_not_from_sqs(
    local_aws, queue, observations, autojump_clock
):
    for status, body in (500, b""), (502, b"<html>Bad Gateway</html>"), (200, b"<html>Hi</html>"):
        local_aws.inject("ReceiveMessage", Fault.reply(status, body))
    fill(queue, "a")
    async with Consumer("orders", succeed, observers=[observations]).running() as consumer:
        await queue.wait_for(acked=1, timeout=5)
    assert observations.total("poll", "failure") == 3
    assert consumer.statistics().restarts == 0


async def test_a_minute_of_refused_connections_is_quiet_and_recovers(
    local_aws, queue, caplog, autojump_clock
):
    fill(queue, "a")
    local_aws.inject("ReceiveMessage", Fault.refuse(), times=None)
    async with Consumer("orders", succeed).running():
        await trio.sleep(60)
        assert len(calls(local_aws, "ReceiveMessage")) < 15
        assert 1 <= caplog.text.count("could not poll") <= 4
        local_aws.clear_faults()
        await queue.wait_for(acked=1, timeout=11)


async def test_the_stop_interrupts_the_backoff(local_aws, queue, autojump_clock):
    local_aws.inject("ReceiveMessage", Fault.refuse(), times=None)
    async with Consumer("orders", succeed).running():
        await trio.sleep(60)
    assert trio.current_time() == 60


async def test_deletes_that_keep_failing_slow_the_polling(local_aws, queue, autojump_clock):
    local_aws.inject("DeleteMessageBatch", Fault.throttle(), times=None)
    fill(queue, *map(str, range(1000)))
    async with Consumer("orders", succeed).running() as consumer:
        await trio.sleep(60)
        assert consumer.statistics().unsent_verdicts == queue.statistics().received <= 110
        local_aws.clear_faults()
        await queue.wait_for(acked=1000, timeout=10)
    assert queue.statistics().received == 1000


@pytest.mark.parametrize("form", ["name", "url", "arn"])
async def test_a_queue_goes_by_name_url_or_arn(queue, form, autojump_clock):
    fill(queue, "a")
    async with Consumer(getattr(queue, form), succeed).running() as consumer:
        await queue.wait_for(acked=1)
    assert consumer.name == "orders"

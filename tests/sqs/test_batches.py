import pytest
import trio

from tests.sqs.helpers import counts, fill
from trioruntime import ConfigError, StartError
from trioruntime.sqs import BatchConsumer, Message


class Batches(list):
    def __init__(self, seconds=0, judge=lambda messages: None):
        self.seconds, self.judge, self.times = seconds, judge, []

    async def __call__(self, messages: list[Message[int]]):
        self.append([message.body for message in messages])
        self.times.append(trio.current_time())
        await trio.sleep(self.seconds)
        self.judge(messages)


async def test_a_batch_goes_when_it_is_full_or_has_waited(queue, autojump_clock):
    fill(queue, *range(55))
    batches = Batches()
    async with BatchConsumer("orders", batches, batch_size=25, batch_wait=3).running():
        await queue.wait_for(acked=55)
    assert ([len(batch) for batch in batches], batches.times) == ([25, 25, 5], [0, 0, 3])


async def test_a_wait_that_no_message_could_outlast_fails_the_start(queue, autojump_clock):
    consumer = BatchConsumer("orders", Batches(), batch_wait=30, heartbeat=False)
    with pytest.raises(StartError, match="batch_wait is not below the visibility of 30 s"):
        async with consumer.running():
            pass


async def test_concurrency_counts_batches(queue, autojump_clock):
    fill(queue, *range(100))
    async with BatchConsumer(
        "orders", Batches(10), batch_size=15, concurrency=2
    ).running() as consumer:
        await trio.sleep(1)
        assert (consumer.statistics().active_jobs, counts(queue)) == (2, (70, 30, 0))


@pytest.mark.parametrize(
    ("raises", "left"), [(False, ["2", "junk"]), (True, ["1", "2", "junk", "3"])]
)
async def test_verdicts_are_per_message_and_junk_fails_alone(queue, autojump_clock, raises, left):
    def judge(messages):
        messages[0].ack()
        messages[1].retry(100)
        assert not raises

    fill(queue, 1, 2, "junk", 3)
    batches = Batches(judge=judge)
    async with BatchConsumer("orders", batches).running():
        await trio.sleep(2)
    assert batches == [[1, 2, 3]]
    assert [message.body for message in queue.messages()] == left


async def test_a_fifo_message_that_comes_again_is_not_overtaken(fifo, autojump_clock):
    def judge(messages):
        for message in messages:
            if message.body == 2 and message.receive_count == 1:
                message.retry(1)

    fill(fifo, 1, 2, 3, "junk", 5, group="A")
    fill(fifo, 11, 12, group="B")
    batches = Batches(judge=judge)
    async with BatchConsumer("orders.fifo", batches).running():
        await trio.sleep(20)
    assert batches == [[1, 2, 3, 11, 12], [2, 3]]
    assert [message.body for message in fifo.messages()] == ["junk", "5"]


async def test_a_fifo_group_is_in_one_batch_at_a_time(fifo, autojump_clock):
    fill(fifo, *range(9), group="A")
    batches = Batches(1)
    async with BatchConsumer("orders.fifo", batches, batch_size=3).running():
        await fifo.wait_for(acked=9)
    assert (batches, batches.times) == ([[0, 1, 2], [3, 4, 5], [6, 7, 8]], [0, 1, 2])


@pytest.mark.parametrize("finish_polls", [True, False])
async def test_a_part_filled_batch_is_handled_at_the_stop(queue, autojump_clock, finish_polls):
    fill(queue, 1, 2, 3)
    batches = Batches(1)
    async with BatchConsumer(
        "orders", batches, batch_wait=600, finish_polls=finish_polls
    ).running():
        await trio.sleep(100)
    assert (batches, batches.times, counts(queue)) == ([[1, 2, 3]], [100], (0, 0, 3))


async def test_cancellation_releases_a_running_batch_and_a_waiting_one(queue, autojump_clock):
    fill(queue, 1, 2, 3)
    with trio.move_on_after(1):
        await BatchConsumer("orders", Batches(60), batch_size=2, batch_wait=60, wait_time=0).serve()
    await queue.wait_for(visible=3, timeout=2)


async def test_a_def_handler_can_take_bare_bodies_through_middleware(local_aws):
    async def count(messages, call_next):
        seen.append(len(messages))
        await call_next()

    def handler(numbers: list[int]):
        seen.append(numbers)

    queue, seen = local_aws.create_queue("orders"), []
    fill(queue, 1, 2)
    options = {"batch_size": 2, "middleware": [count], "finish_polls": False}
    async with BatchConsumer("orders", handler, **options).running():
        await queue.wait_for(acked=2, timeout=20)
    assert seen == [2, [1, 2]]


def test_bad_batch_settings_are_refused():
    async def single(message: Message[int]): ...

    with pytest.raises(ConfigError, match=r"list\[Message\[T\]\]"):
        BatchConsumer("orders", single)
    with pytest.raises(ConfigError, match="batch_size"):
        BatchConsumer("orders", Batches(), batch_size=0)


async def test_a_pause_costs_a_fifo_batch_one_receive(fifo, autojump_clock):
    fill(fifo, 1, 2, 3, group="A")
    async with BatchConsumer("orders.fifo", Batches(), batch_wait=30).running() as consumer:
        await trio.sleep(1)
        consumer.pause()
        await fifo.wait_for(visible=3)
        consumer.resume()
        await fifo.wait_for(acked=3)
    assert fifo.statistics().received == 6

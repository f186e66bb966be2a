"""A batch handler that retries a message does not go on to the later messages of its group."""

import contextlib

import pytest
import trio

from tests.sqs.helpers import fill
from trioruntime.sqs import BatchConsumer, Message


class Store(list):
    def take(self, message):
        """Do as the manual's sample does, with 1 sold out on its first try."""
        if message.body == 1 and message.attempt == 1:
            message.retry(600)
        else:
            self.append(message.body)


async def run(fifo, function):
    async def handle(messages: list[Message[int]]):
        function(messages)

    fill(fifo, 0, 1, 2, 3, group="A")
    fill(fifo, 10, 11, group="B")
    async with BatchConsumer("orders.fifo", handle).running():
        await fifo.wait_for(acked=6, timeout=1000)


async def test_the_manuals_sample_stores_each_message_once_and_in_order(
    fifo, caplog, autojump_clock
):
    def handle(messages):
        for message in messages:
            store.take(message)

    store = Store()
    await run(fifo, handle)
    assert store == [0, 10, 11, 1, 2, 3]
    assert trio.current_time() > 600
    assert "failed" not in caplog.text


@pytest.mark.parametrize(
    "arrange",
    [
        list,
        lambda messages: messages[:],
        lambda messages: sorted(messages, key=lambda message: message.sent_at),
        lambda messages: sorted(messages, key=lambda message: message.body),
        lambda messages: [message for message in messages if message.body >= 0],
        lambda messages: (messages[index] for index in range(len(messages))),
    ],
)
async def test_a_loop_over_a_copy_is_refused_before_it_breaks_the_order(
    fifo, arrange, caplog, autojump_clock
):
    def handle(messages):
        for message in arrange(messages):
            store.take(message)

    store = Store()
    await run(fifo, handle)
    # Each refusal fails the batch and halves it, until 1 has no follower in it.
    assert [each for each in store if each < 10] == [0, 0, 0, 1, 2, 3]
    assert [each for each in store if each >= 10] == [10, 11]
    assert "an earlier message of its FIFO group has been retried" in caplog.text


@pytest.mark.parametrize(
    "results_for",
    [
        lambda messages: [message.body for message in messages],
        lambda messages: [message.body for message in messages.copy()],
        lambda messages: [message.body for message in [] + messages],  # noqa: RUF005
        lambda messages: [message.body for message in reversed(messages)][::-1],
        lambda messages: [messages[index].body for index in range(len(messages))],
    ],
)
async def test_a_list_that_is_zipped_with_its_results_stays_aligned(
    fifo, results_for, caplog, autojump_clock
):
    def handle(messages):
        for message, result in zip(messages, results_for(messages), strict=True):
            pairs.append((message.body, result))
            Store().take(message)

    pairs = []
    await run(fifo, handle)
    assert pairs == [(body, body) for body in [0, 1, 2, 3, 10, 11, 1, 2, 3]]
    assert "failed" not in caplog.text


@pytest.mark.parametrize("results_come_first", [False, True])
async def test_a_list_that_is_zipped_with_lazy_results_stays_aligned(
    fifo, results_come_first, autojump_clock
):
    def handle(messages):
        results = (message.id for message in messages) if results_come_first else None
        members = iter(messages)
        for message, result in zip(members, results or (m.id for m in messages), strict=False):
            pairs.append((message.id, result))
            Store().take(message)

    pairs = []
    await run(fifo, handle)
    assert [pair for pair in pairs if pair[0] != pair[1]] == []
    assert len(set(pairs)) == 6


@pytest.mark.parametrize("arrange", [iter, list])
async def test_a_retry_of_a_message_that_is_deleted_already_loses_none_behind_it(
    fifo, arrange, autojump_clock
):
    def handle(messages):
        for message in arrange(messages):
            with contextlib.suppress(RuntimeError):
                store_at_most_once(message.body, message)

    def store_at_most_once(body, message):
        message.ack(now=True)
        try:
            if body == 1:
                raise OSError("down")
            stored.append(body)
        except OSError:
            message.retry()

    stored = []
    await run(fifo, handle)
    assert stored == [0, 10, 11, 2, 3]


@pytest.mark.parametrize("order", [[0, 1, 2, 0], [0, 1, 0, 2], [0, 1, 2, 0, 1, 2]])
async def test_middleware_that_tries_a_failed_member_again_loses_none_behind_it(
    fifo, order, autojump_clock
):
    async def one_at_a_time(messages, call_next):
        for index in order if len(messages) == 3 else range(len(messages)):
            with contextlib.suppress(OSError):
                await call_next([messages[index]])

    async def handle(messages: list[Message[int]]):
        if failures:
            raise failures.pop()
        stored.extend(message.body for message in messages)

    stored, failures = [], [OSError("down")]
    fill(fifo, 0, 1, 2, group="A")
    async with BatchConsumer("orders.fifo", handle, middleware=[one_at_a_time]).running():
        await fifo.wait_for(acked=3, timeout=1000)
    assert stored == [0, 1, 2]

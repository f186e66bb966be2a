"""A batch handler that retries a message does not go on to the later messages of its group."""

import contextlib

import pytest
import trio

from tests.sqs.helpers import fill
from trioruntime.sqs import BatchConsumer, DeadLetter, Message


class Store(list):
    def take(self, message):
        """Do as the manual's sample does, with 1 sold out on its first try."""
        if message.body == 1 and message.attempt == 1:
            message.retry(600)
        else:
            self.append(message.body)


def store_unless_1(stored, body):
    if body == 1:
        raise OSError("down")
    stored.append(body)


async def run_until_empty(fifo, function, **options):
    async def handle(messages: list[Message[int]]):
        function(messages)

    async with BatchConsumer("orders.fifo", handle, **options).running():
        await fifo.wait_for(visible=0, hidden=0, timeout=1000)


async def run(fifo, function):
    fill(fifo, 0, 1, 2, 3, group="A")
    fill(fifo, 10, 11, group="B")
    await run_until_empty(fifo, function)
    assert fifo.statistics().acked == 6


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
            store_unless_1(stored, body)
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


async def test_a_handler_that_retries_a_deleted_message_and_returns_loses_none_behind_it(
    fifo, autojump_clock
):
    def handle(messages):
        for message in messages:
            message.ack(now=True)
            try:
                store_unless_1(stored, message.body)
            except OSError:
                message.retry()
                return

    stored = []
    fill(fifo, 0, 1, 2, 3, group="A")
    await run_until_empty(fifo, handle)
    assert stored == [0, 2, 3]


@pytest.mark.parametrize("verdict", [lambda each: each.reject("bad"), lambda each: each.retry(0)])
async def test_a_verdict_on_a_message_whose_body_was_refused_is_void(
    fifo, local_aws, verdict, autojump_clock
):
    def handle(messages):
        for message in list(messages):
            try:
                store_unless_1(stored, message.body)
            except Exception:
                verdict(message)

    stored, dead = [], local_aws.create_queue("dead.fifo")
    fill(fifo, 0, 1, 2, 3, group="A")
    await run_until_empty(fifo, handle, dead_letter=DeadLetter(dead.name, max_receives=1))
    assert (stored, [message.body for message in dead.messages()]) == ([0, 2, 3], ["1"])


async def test_a_message_that_is_held_back_cannot_be_deleted_at_once(fifo, autojump_clock):
    def handle(messages):
        for message in list(messages):
            if message.raw != "1":
                message.ack(now=True)
            store.take(message)

    store = Store()
    fill(fifo, 0, 1, 2, 3, group="A")
    await run_until_empty(fifo, handle)
    assert store == [0, 1, 2, 3]


async def test_middleware_sees_a_retry_on_the_messages_that_were_left_out(fifo, autojump_clock):
    async def skip_repeats(messages, call_next):
        new = [message for message in messages if message.id not in done]
        await call_next(new)
        done.update(message.id for message in new if message.verdict is None)

    def handle(messages):
        for message in messages:
            store.take(message)

    store, done = Store(), set()
    fill(fifo, 0, 1, 2, 3, group="A")
    await run_until_empty(fifo, handle, middleware=[skip_repeats])
    assert store == [0, 1, 2, 3]

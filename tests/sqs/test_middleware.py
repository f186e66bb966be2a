"""Middleware cannot make a message look handled, except by giving it a verdict."""

import contextlib

import pytest
import trio

from tests.sqs.helpers import Handler, counts, fill
from trioruntime.sqs import BatchConsumer, Consumer, DeadLetter, Message

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


async def run(queue, handler, *middleware, kind=Consumer):
    """Give each message one try, and return the bodies that are left."""
    async with kind(queue.name, handler, middleware=middleware, retry=900).running():
        await trio.sleep(100)
    return [message.body for message in queue.messages()]


async def absorb(message, call_next):
    with contextlib.suppress(Exception):
        await call_next(message)


async def move_on(message, call_next):
    with trio.move_on_after(5):
        await call_next(message)


async def time_out(message, call_next):
    with trio.fail_after(5):
        await call_next(message)


async def return_without_await(message, call_next):
    return call_next(message)


async def call_without_await(message, call_next):
    call_next(message)


async def ack_without_await(message, call_next):
    call_next(message)
    message.ack()


async def raise_before(message, call_next):
    raise OSError("no tracer")


async def raise_after(message, call_next):
    await call_next(message)
    raise OSError("no tracer")


async def hang_before(message, call_next):
    await trio.sleep_forever()


async def ack_first(message, call_next):
    message.ack()
    await call_next(message)


async def ack_last(message, call_next):
    await call_next(message)
    message.ack()


async def skip(message, call_next):
    pass


async def try_twice(message, call_next):
    with contextlib.suppress(Exception):
        return await call_next(message)
    return await absorb(message, call_next)


@pytest.mark.parametrize("outer", [[], [absorb]])
@pytest.mark.parametrize("mistake", [return_without_await, call_without_await, ack_without_await])
async def test_a_call_next_without_await_fails(queue, outer, mistake, caplog, autojump_clock):
    fill(queue, "a")
    handler = Handler()
    assert await run(queue, handler, *outer, mistake) == ["a"]
    assert handler.started == []
    assert "call_next() never ran; an `await` is missing" in caplog.text or (
        "call_next() was called but never awaited" in caplog.text
    )


@pytest.mark.parametrize(
    ("middleware", "failures", "logged"),
    [
        ([move_on], 0, "middleware cancelled the handler"),
        ([move_on, absorb], 0, "middleware cancelled the handler"),
        ([move_on, hang_before], 0, "middleware cancelled the handler"),
        ([absorb, time_out], 0, "TooSlowError"),
        ([absorb, raise_before], 0, "no tracer"),
        ([absorb, raise_after], 0, "no tracer"),
        ([absorb], 1, "out of stock"),
        ([try_twice, absorb], 1, "out of stock"),
        ([absorb, ack_first], 1, "out of stock"),
        ([try_twice, time_out], 0, "TooSlowError"),
    ],
)
async def test_an_absorbed_failure_fails_the_message(
    queue, middleware, failures, logged, caplog, autojump_clock
):
    fill(queue, "a:60")
    assert await run(queue, Handler(["a:60"] * failures), *middleware) == ["a:60"]
    assert counts(queue) == (0, 1, 0)
    assert logged in caplog.text


@pytest.mark.parametrize(
    ("middleware", "failures", "tries", "left"),
    [
        ([try_twice], 1, 2, []),
        ([try_twice], 2, 2, ["a"]),
        ([ack_last, absorb], 1, 1, []),
        ([skip], 0, 0, []),
    ],
)
async def test_a_success_an_ack_or_a_skip_deletes_the_message(
    queue, middleware, failures, tries, left, autojump_clock
):
    fill(queue, "a")
    handler = Handler("a" * failures)
    assert await run(queue, handler, *middleware) == left
    assert len(handler.started) == tries


class Store(list):
    """A batch handler that stores nothing of a batch that holds "bad"."""

    async def __call__(self, messages: list[Message[str]]):
        bodies = [message.body for message in messages]
        assert bodies
        if "bad" in bodies:
            raise ValueError("unknown product")
        self.extend(bodies)


def each_alone(container, *, after_the_whole):
    async def middleware(messages, call_next):
        if after_the_whole:
            with contextlib.suppress(ValueError):
                return await call_next(messages)
        for message in messages:
            await absorb(container([message]), call_next)
        return None

    return middleware


@pytest.mark.parametrize("after_the_whole", [False, True])
@pytest.mark.parametrize("container", [list, tuple])
async def test_of_members_that_are_tried_alone_only_the_bad_one_fails(
    queue, container, after_the_whole, autojump_clock
):
    fill(queue, "a", "bad", "c")
    store, middleware = Store(), each_alone(container, after_the_whole=after_the_whole)
    assert await run(queue, store, middleware, kind=BatchConsumer) == ["bad"]
    assert store == ["a", "c"]


async def test_a_success_for_unknown_members_cancels_no_failure(queue, autojump_clock):
    fill(queue, "a", "bad", "c")
    middleware = each_alone(iter, after_the_whole=False)
    assert "bad" in await run(queue, Store(), middleware, kind=BatchConsumer)


@pytest.mark.parametrize("after_the_whole", [False, True])
async def test_a_member_that_fails_alone_holds_back_its_fifo_group(
    fifo, after_the_whole, caplog, autojump_clock
):
    fill(fifo, "a", "bad", "c", group="1")
    fill(fifo, "x", group="2")
    store, middleware = Store(), each_alone(list, after_the_whole=after_the_whole)
    assert await run(fifo, store, middleware, kind=BatchConsumer) == ["bad", "c"]
    assert store == ["a", "x"]
    assert "AssertionError" not in caplog.text


async def test_members_that_an_absorbed_failure_kept_from_the_handler_stay(queue, autojump_clock):
    async def until_the_first_failure(messages, call_next):
        with contextlib.suppress(ValueError):
            for message in messages:
                await call_next([message])

    fill(queue, "a", "bad", "c")
    assert await run(queue, Store(), until_the_first_failure, kind=BatchConsumer) == ["bad", "c"]


async def test_members_that_middleware_leaves_out_are_deleted(queue, autojump_clock):
    async def leave_out(messages, call_next):
        await call_next([message for message in messages if message.body != "bad"])

    fill(queue, "a", "bad", "c")
    assert await run(queue, Store(), leave_out, kind=BatchConsumer) == []


async def test_a_member_is_no_dead_letter_for_a_failure_that_middleware_blamed_on_another(
    local_aws, queue, autojump_clock
):
    async def reject_the_first(messages, call_next):
        try:
            await call_next()
        except ValueError:
            messages[0].reject("unknown product")

    fill(queue, "bad", "c")
    store, dead = Store(), local_aws.create_queue("dead")
    options = {"middleware": [reject_the_first], "dead_letter": DeadLetter("dead", max_receives=1)}
    async with BatchConsumer("orders", store, **options).running():
        await queue.wait_for(acked=2, timeout=10)
    assert (store, [each.body for each in dead.messages()]) == (["c"], ["bad"])

"""Handlers that end before their work is done, and verdicts that wait for a handler's end."""

import functools
import threading

import pytest
import sqlalchemy
import trio
from sqlalchemy import text

from tests.sqs.helpers import counts, fill, visibilities
from trioruntime import App
from trioruntime.db import Database, TransactionError
from trioruntime.sqs import BatchConsumer, Consumer, DeadLetter, Message


@pytest.mark.parametrize(("acks", "left"), [(False, (1, 0, 0)), (True, (0, 0, 1))])
async def test_a_loop_that_gives_way_to_the_stop_keeps_its_message(
    queue, acks, left, autojump_clock
):
    async def handle(message: Message[str]):
        for step in range(100):
            if message.stopping:
                return message.ack() if acks else None
            steps.append(step)
            await trio.sleep(1)
        return None

    steps = []
    fill(queue, "a")
    async with Consumer("orders", handle).running():
        await trio.sleep(9.5)
    assert (len(steps), counts(queue)) == (10, left)


async def test_a_batch_that_gives_way_to_the_stop_keeps_what_it_has_not_acked(
    queue, autojump_clock
):
    async def handle(messages: list[Message[str]]):
        for message in messages:
            if message.stopping:
                return
            await trio.sleep(1)
            message.ack()

    fill(queue, *"abcd")
    async with BatchConsumer("orders", handle, batch_size=4).running():
        await trio.sleep(1.5)
    assert [(each.body, each.visible) for each in queue.messages()] == [("c", True), ("d", True)]


async def test_a_lambda_around_an_async_function_is_awaited(queue):
    async def ship(message):
        await trio.lowlevel.checkpoint()
        shipped.append(message.body)

    shipped = []
    fill(queue, "a")
    async with Consumer("orders", lambda message: ship(message), finish_polls=False).running():
        await queue.wait_for(acked=1)
    assert shipped == ["a"]


def steps(message):
    yield


async def async_steps(message):
    yield


def decorated(function):
    return functools.wraps(function)(lambda message: function(message))


@pytest.mark.parametrize("generator", [steps, async_steps])
@pytest.mark.parametrize("wrap", [decorated, lambda function: lambda message: function(message)])
async def test_a_generator_behind_a_plain_function_fails(queue, generator, wrap, caplog):
    fill(queue, "a")
    async with Consumer("orders", wrap(generator), retry=900, finish_polls=False).running():
        await queue.wait_for(received=1)
        await trio.testing.wait_all_tasks_blocked()
    assert counts(queue) == (0, 1, 0)
    assert f"generator, so the code of {generator.__name__} never ran" in caplog.text


@pytest.mark.parametrize(("catches", "seconds"), [(False, 900), (True, 7)])
async def test_an_ack_is_void_if_the_commit_fails(
    local_aws, queue, tmp_path, catches, seconds, caplog
):
    async def handle(message: Message[str]):
        try:
            async with db.transaction() as tx:
                await tx.execute(text("INSERT INTO items VALUES (7)"))
                message.ack()
        except TransactionError:
            if not catches:
                raise
            message.retry(7)
        finally:
            ended.set()

    def enforce_keys(connection, record):
        connection.cursor().execute("PRAGMA foreign_keys = ON")

    fill(queue, "a")
    ended, db = trio.Event(), Database(f"sqlite+aiosqlite:///{tmp_path}/shop.db")
    sqlalchemy.event.listen(sqlalchemy.Engine, "connect", enforce_keys)
    try:
        async with db.running():
            async with db.transaction() as tx:
                await tx.execute(text("CREATE TABLE orders (id INTEGER PRIMARY KEY)"))
                key = "REFERENCES orders DEFERRABLE INITIALLY DEFERRED"
                await tx.execute(text(f"CREATE TABLE items (order_id {key})"))
            async with Consumer("orders", handle, retry=900, finish_polls=False).running():
                await ended.wait()
            async with db.transaction() as tx:
                assert await tx.scalar(text("SELECT count(*) FROM items")) == 0
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "connect", enforce_keys)
    assert counts(queue) == (0, 1, 0)
    assert visibilities(local_aws) == [seconds]
    assert ("FOREIGN KEY" in caplog.text) is not catches


async def test_an_ack_stands_against_a_retry_outside_an_except_block(queue, autojump_clock):
    async def handle(message: Message[str]):
        message.ack()
        message.retry(7)

    fill(queue, "a")
    async with Consumer("orders", handle).running():
        await trio.sleep(1)
    assert counts(queue) == (0, 0, 1)


async def test_a_retry_waits_for_the_handlers_cleanup(queue, autojump_clock):
    async def handle(message: Message[str]):
        began.append(trio.current_time())
        if len(began) == 1:
            message.retry(0)
            await trio.sleep(10)

    began = []
    fill(queue, "a")
    async with App(*(Consumer("orders", handle, name=name) for name in "ab")).running():
        await queue.wait_for(acked=1, timeout=20)
    assert began == pytest.approx([0, 10], abs=0.1)


async def test_the_third_retry_makes_a_dead_letter(local_aws, queue, autojump_clock):
    async def handle(message: Message[str]):
        attempts.append(message.attempt)
        message.retry(10)

    attempts, dead = [], local_aws.create_queue("dead")
    fill(queue, "a")
    limit = DeadLetter("dead", max_receives=3)
    async with Consumer("orders", handle, dead_letter=limit).running():
        await trio.sleep(600)
    assert attempts == [1, 2, 3]
    assert (counts(queue), counts(dead)) == ((0, 0, 1), (1, 0, 0))


async def test_a_def_handler_that_finishes_late_is_deleted_and_reported(
    queue, observations, caplog, mock_clock
):
    def handle(body: str):
        trio.from_thread.run_sync(began.set)
        may_end.wait(60)

    began, may_end = trio.Event(), threading.Event()
    fill(queue, "a")
    options = {"handler_timeout": 0.3, "concurrency": 1, "observers": [observations]}
    async with Consumer("orders", handle, **options).running():
        await began.wait()
        mock_clock.jump(1)
        await trio.testing.wait_all_tasks_blocked()
        may_end.set()
    assert counts(queue) == (0, 0, 1)
    assert (observations.total("invoke", "timeout"), observations.total("invoke")) == (1, 0)
    [record] = [each for each in caplog.records if "handler_timeout of 0.3 s" in each.message]
    assert record.levelname == "WARNING"

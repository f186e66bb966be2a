"""A handler that swallows its cancellation has not succeeded. A thread that never met it has."""

import asyncio
import contextlib
import threading

import pytest
import sqlalchemy
import trio

from tests.sqs.helpers import counts, fill
from trioruntime.bridge import AsyncioBridge
from trioruntime.db import BlockingDatabase
from trioruntime.local import Fault
from trioruntime.sqs import BatchConsumer, Consumer


async def swallow(message):
    with contextlib.suppress(BaseException):
        await trio.sleep_forever()


async def swallow_in_a_child(message):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(swallow, message)


async def swallow_around_a_nursery(message):
    with contextlib.suppress(BaseException):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)


async def swallow_after_a_shield(message):
    await finish_late(message)
    await swallow(message)


async def swallow_with_a_timeout_of_its_own(message):
    """Its `Cancelled` is raised by its own scope, and is on its way out when ours is cancelled."""
    with contextlib.suppress(BaseException), trio.move_on_after(0.1):
        try:
            await trio.sleep_forever()
        finally:
            await finish_late(message)


async def finish_late(message):
    with trio.move_on_after(5, shield=True):
        await trio.sleep(4)


async def hang(message):
    await trio.sleep_forever()


async def swallowing_middleware(message, call_next):
    with contextlib.suppress(BaseException):
        await call_next(message)


async def run_until_cancelled(cause, local_aws, kind, handler, **options):
    """Run a consumer whose handler is cancelled for *cause* within 3 s of its start."""
    options |= {
        "timeout": {"handler_timeout": 1, "retry": 100},
        "lost lease": {"visibility_timeout": 2},
        "stop": {"shutdown_timeout": 1},
    }[cause]
    if cause == "lost lease":
        local_aws.inject("ChangeMessageVisibilityBatch", Fault.refuse(), times=100)
    if kind is BatchConsumer:
        options["batch_size"] = 1
    async with kind("orders", handler, concurrency=1, **options).running():
        await trio.sleep(0.5)


CAUSES = pytest.mark.parametrize("cause", ["timeout", "lost lease", "stop"])
KINDS = pytest.mark.parametrize("kind", [Consumer, BatchConsumer])


@CAUSES
@KINDS
@pytest.mark.parametrize(
    ("handler", "middleware"),
    [
        (swallow, []),
        (swallow_in_a_child, []),
        (swallow_around_a_nursery, []),
        (swallow_after_a_shield, []),
        (swallow_with_a_timeout_of_its_own, []),
        (finish_late, []),
        (hang, [swallowing_middleware]),
    ],
)
async def test_a_swallowed_cancellation_does_not_delete_the_message(
    local_aws, queue, cause, kind, handler, middleware, autojump_clock
):
    fill(queue, "a")
    await run_until_cancelled(cause, local_aws, kind, handler, middleware=middleware)
    assert (queue.statistics().received, queue.statistics().acked) == (1, 0)


@CAUSES
@KINDS
async def test_a_shielded_last_step_that_calls_ack_is_acknowledged(
    local_aws, queue, cause, kind, autojump_clock
):
    async def handler(given):
        await finish_late(given)
        for message in given if kind is BatchConsumer else [given]:
            message.ack()

    fill(queue, "a")
    await run_until_cancelled(cause, local_aws, kind, handler)
    assert counts(queue) == (0, 0, 1)


async def test_a_swallowed_timeout_is_reported(queue, observations, caplog, autojump_clock):
    [message_id] = fill(queue, "a")
    async with Consumer("orders", swallow, handler_timeout=1, observers=[observations]).running():
        await trio.sleep(2)
    assert observations.total("invoke", "timeout") == 1
    assert f"caught its cancellation and returned, so message {message_id}" in caplog.text


async def test_a_verdict_after_the_cancellation_stands(local_aws, queue, caplog, autojump_clock):
    async def handler(message):
        await swallow(message)
        message.ack()

    fill(queue, "a")
    await run_until_cancelled("timeout", local_aws, Consumer, handler)
    assert counts(queue) == (0, 0, 1)
    assert "failed" not in caplog.text


async def test_a_handlers_own_timeout_is_no_cancellation(queue, autojump_clock):
    async def handler(message):
        with trio.move_on_after(1):
            await trio.sleep_forever()

    fill(queue, "a")
    async with Consumer("orders", handler).running():
        await queue.wait_for(received=1, acked=1, timeout=2)


@pytest.mark.parametrize(
    ("is_async", "checks", "acked"),
    [(False, False, 1), (False, True, 0), (True, False, 0), (True, True, 0)],
)
async def test_only_a_def_handler_that_never_met_the_cancellation_is_known_to_be_done(
    queue, is_async, checks, acked, mock_clock
):
    started, go = trio.Event(), threading.Event()

    def blocking(message):
        trio.from_thread.run_sync(started.set)
        go.wait()
        if checks:
            with contextlib.suppress(trio.Cancelled):
                trio.from_thread.check_cancelled()

    async def awaiting(message):
        await trio.to_thread.run_sync(blocking, message)

    fill(queue, "a")
    handler = awaiting if is_async else blocking
    async with Consumer("orders", handler, concurrency=1, handler_timeout=1).running():
        await started.wait()
        mock_clock.jump(2)
        await trio.testing.wait_all_tasks_blocked()
        go.set()
    assert queue.statistics().acked == acked


async def test_an_asyncio_handler_that_swallows_its_cancellation_fails(queue, caplog, mock_clock):
    started, token = trio.Event(), trio.lowlevel.current_trio_token()

    async def handler(message):
        token.run_sync_soon(started.set)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    fill(queue, "a")
    bridge = AsyncioBridge()
    consumer = Consumer("orders", bridge.wrap(handler), concurrency=1, handler_timeout=1)
    async with bridge.running(), consumer.running():
        await started.wait()
        mock_clock.jump(2)
    assert queue.statistics().acked == 0
    assert "caught its cancellation" in caplog.text


async def test_a_commit_that_outlasts_the_timeout_is_acknowledged(queue, tmp_path, mock_clock):
    committing, go = trio.Event(), threading.Event()
    token = trio.lowlevel.current_trio_token()
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/orders.db")

    @sqlalchemy.event.listens_for(engine, "commit")
    def hold_up(connection):
        token.run_sync_soon(committing.set)
        go.wait()

    async def handler(message):
        await db.run(lambda connection: connection.execute(sqlalchemy.text("CREATE TABLE t (a)")))

    fill(queue, "a")
    consumer = Consumer("orders", handler, concurrency=1, handler_timeout=1)
    async with BlockingDatabase(engine).running() as db, consumer.running():
        await committing.wait()
        mock_clock.jump(1.5)
        await trio.testing.wait_all_tasks_blocked()
        go.set()
    engine.dispose()
    assert queue.statistics().acked == 1

"""A transaction does not commit with work left undone, and says when it has outlasted a cancel."""

import contextlib
import sys

import pytest
import trio
from sqlalchemy import text

from tests.db.conftest import make_target
from tests.db.paths import SLEEPING, insert, transact
from trioruntime import App
from trioruntime._core.completion import was_cut_short
from trioruntime.sqs import Consumer, Message, Publisher

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")

FIRST, SECOND = text(insert(1)), text(insert(2))


@pytest.fixture(params=["async aiosqlite"])
def on_async(request, tmp_path, monkeypatch):
    return make_target(request, tmp_path, monkeypatch)


@pytest.fixture(params=["blocking pysqlite"])
def on_blocking(request, tmp_path, monkeypatch):
    return make_target(request, tmp_path, monkeypatch)


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("block", ["transaction", "session"])
async def test_a_statement_without_await_rolls_back(on_async, block, is_held):
    async def write():
        async with getattr(db, block)() as tx:
            await tx.execute(FIRST)
            result = tx.execute(SECOND)
            if not is_held:
                del result

    async with on_async.database().running() as db:
        with pytest.raises(RuntimeError, match=r"execute\(\) was called but never awaited"):
            await write()
    assert on_async.ids() == []


async def test_a_call_that_is_awaited_later_or_closed_is_no_mistake(on_async, local_aws):
    queue, events = local_aws.create_queue("events"), Publisher("events")
    async with on_async.database().running() as db, events.running():
        async with trio.open_nursery() as nursery, db.transaction() as tx:
            statement, send = tx.execute(FIRST), events.send("after the commit")
            tx.execute(SECOND).close()
            await statement
            nursery.start_soon(events.send, "in a task")
        await send
    assert (on_async.ids(), queue.statistics().sent) == ([1], 2)


async def test_a_function_that_leaves_work_undone_rolls_back(target, observations):
    async def save(connection): ...

    def save_each(connection):
        yield

    def send(connection):
        Publisher("events").send("saved")

    async with target.database(observers=[observations]).running() as db:
        for fn, kind, expected in [
            (lambda connection: save(connection), TypeError, "returned a coroutine"),
            (send, RuntimeError, r"send\(\) was called but never awaited"),
            (lambda connection: sys.exit(3), SystemExit, "3"),
            (save_each, TypeError, "returned a generator"),
        ]:
            with pytest.raises(kind, match=expected):
                await run_after_insert(db, fn)
        assert target.ids() == []
        assert list(await run_after_insert(db, lambda _: (each for each in "ab"))) == ["a", "b"]
    assert (target.ids(), observations.total("transaction", "failure")) == ([1], 4)


async def run_after_insert(db, fn):
    def insert_and_call(connection):
        connection.execute(FIRST)
        return fn(connection)

    if hasattr(db, "run"):
        insert_and_call.__wrapped__ = fn
        return await db.run(insert_and_call)
    return await transact(db, insert(1), fn)


async def handle_until_acked(local_aws, db, handler):
    """Return how many receives one message took."""
    queue = local_aws.create_queue("orders")
    queue.send("x")
    async with App(db, Consumer("orders", handler, retry=0, finish_polls=False)).running():
        await queue.wait_for(acked=1)
    return queue.statistics().received


async def test_a_def_handler_that_calls_run_fails(on_blocking, local_aws, caplog):
    def handle(message: Message[str]):
        if message.receive_count == 1:
            db.run(lambda connection: connection.execute(FIRST))
        else:
            trio.from_thread.run(db.run, lambda connection: connection.execute(SECOND))

    db = on_blocking.database()
    assert (await handle_until_acked(local_aws, db, handle), on_blocking.ids()) == (2, [2])
    assert "db: run() was called but never awaited" in caplog.text


async def test_a_handler_that_catches_the_error_fails_all_the_same(on_async, local_aws):
    async def handle(message: Message[str]):
        if message.receive_count == 1:
            with contextlib.suppress(RuntimeError):
                async with db.transaction() as tx:
                    tx.execute(FIRST)
            # The earlier mistake is not held against this transaction.
            await transact(db, insert(2))

    db = on_async.database()
    assert (await handle_until_acked(local_aws, db, handle), on_async.ids()) == (2, [2])


@pytest.mark.parametrize(
    ("on_postgres", "block"),
    [
        ("blocking psycopg", None),
        ("async asyncpg", "transaction"),
        ("async asyncpg", "session"),
        ("async psycopg", "transaction"),
    ],
    indirect=["on_postgres"],
)
async def test_a_commit_that_outlasts_a_cancellation_completes_the_task(on_postgres, block):
    async def write():
        if block is None:
            await db.run(lambda connection: connection.execute(FIRST))
        else:
            async with getattr(db, block)() as tx:
                await tx.execute(FIRST)
        cut_short.append(was_cut_short())
        with contextlib.suppress(trio.Cancelled):
            await trio.lowlevel.checkpoint()
        cut_short.append(was_cut_short())

    cut_short = []
    on_postgres.slow_commits(0.5)
    async with on_postgres.database(cancel_timeout=30).running() as db:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(write)
            await on_postgres.until(SLEEPING, 1)
            nursery.cancel_scope.cancel()
        await on_postgres.assert_nothing_is_held(db)
    assert (cut_short, on_postgres.ids()) == ([False, True], [1])

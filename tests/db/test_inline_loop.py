"""A `Database` without a bridge runs its driver on Trio's thread."""

import asyncio
import contextvars
import gc
import threading
import weakref

import greenlet
import pytest
import sniffio
import trio
from sqlalchemy import text

from tests.db.paths import SLEEPING, insert, transact
from tests.loops import use_loop
from trioruntime import App, LifecycleError
from trioruntime.bridge import AsyncioBridge
from trioruntime.db import Database, TransactionError
from trioruntime.db._drivers import wait_in_greenlet

pytestmark = pytest.mark.parametrize("target", ["async asyncpg"], indirect=True)


def where(connection):
    return threading.current_thread(), asyncio.get_running_loop(), sniffio.current_async_library()


async def test_statements_cross_to_another_thread_only_for_a_given_bridge(target):
    bridge = AsyncioBridge()
    own, bridged = target.database(name="own"), target.database(name="bridged", bridge=bridge)
    async with App(bridge, own, bridged).running():
        thread, loop, library = await transact(own, where)
        assert (thread, library) == (threading.current_thread(), "asyncio")
        assert sniffio.current_async_library() == "trio"
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        assert (await transact(bridged, where))[0] is not threading.current_thread()
    assert loop.is_closed()


async def test_it_works_beside_trio_asyncio(target, monkeypatch):
    async def current_loop():
        await asyncio.sleep(0)
        return asyncio.get_running_loop()

    async with target.database().running() as db:
        use_loop(monkeypatch, "trio")
        async with AsyncioBridge().running() as bridge:
            _, loop, _ = await transact(db, insert(1), where)
            assert await bridge.run(bridge.call_trio, transact, db, insert(2), where) == (
                await transact(db, where)
            )
            assert await bridge.run(current_loop) is not loop
        import trio_asyncio

        async with trio_asyncio.open_loop() as callers_loop:
            assert (await transact(db, insert(3), where))[1] is loop
            assert asyncio.get_running_loop() is callers_loop
    assert target.ids() == [1, 2, 3]


def test_it_works_when_trio_is_a_guest_of_asyncio(target):
    async def use_database():
        async with target.database().running() as db:
            await transact(db, insert(1))

    async def host():
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        trio.lowlevel.start_guest_run(
            use_database,
            run_sync_soon_threadsafe=loop.call_soon_threadsafe,
            done_callback=done.set_result,
            host_uses_signal_set_wakeup_fd=True,
        )
        (await done).unwrap()

    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        runner.run(host())
    assert target.ids() == [1]


async def test_the_loops_timers_fire_and_a_busy_loop_lets_trio_run(target):
    async def spin():
        await asyncio.sleep(0.01)
        started.set()
        while not seen:
            await asyncio.sleep(0)

    started, seen = trio.Event(), []
    async with target.database().running() as db, trio.open_nursery() as nursery:
        nursery.start_soon(transact, db, lambda _: wait_in_greenlet(spin()), insert(1))
        await started.wait()
        seen.append(True)
    assert target.ids() == [1]


async def test_an_error_that_a_caller_is_handling_is_not_chained_to_the_loops(target):
    async def context_of_an_error():
        try:
            raise KeyError("in the driver")
        except KeyError as error:
            return error.__context__

    async with target.database().running() as db, db.transaction() as tx:
        try:
            raise ValueError("secret")
        except ValueError:
            assert await tx.run_sync(lambda _: wait_in_greenlet(context_of_an_error())) is None


async def test_a_caller_inside_a_greenlet_does_not_become_the_parent_of_a_transaction(target):
    async with target.database().running() as db:
        parents, ran = [], trio.Event()

        def note_parent():
            parents.append(greenlet.getcurrent())
            ran.set()

        greenlet.greenlet(db._loop.call_soon).switch(note_parent)
        await ran.wait()
    assert parents == [greenlet.getcurrent()]


async def test_each_statement_sees_its_callers_context(target):
    variable = contextvars.ContextVar("variable")
    async with target.database().running() as db, db.transaction() as tx:
        for value in "ab":
            variable.set(value)
            assert await tx.run_sync(lambda _: variable.get()) == value


async def test_a_statement_that_is_cancelled_while_it_waits_its_turn_never_runs(target):
    ran = []
    async with target.database().running() as db:
        with pytest.raises(TransactionError, match="a statement was cancelled"):
            async with db.transaction() as tx, trio.open_nursery() as nursery:
                nursery.start_soon(tx.execute, text(target.endless))
                await target.until(SLEEPING, 1)
                with trio.move_on_after(0.01):
                    await tx.run_sync(ran.append)
                nursery.cancel_scope.cancel()
        await target.assert_nothing_is_held(db)
    assert ran == []


async def test_a_transaction_whose_task_the_loop_cancels_rolls_back(target):
    async with target.database().running() as db:
        with pytest.raises(LifecycleError, match="its loop cancelled it"):
            async with db.transaction() as tx:
                await tx.execute(text(insert(1)))
                task = await tx.run_sync(lambda _: asyncio.current_task())
                db._loop.call_soon(task.cancel)
                await tx._transaction._permit.released.wait()
        await target.assert_nothing_is_held(db)
    assert target.ids() == []


async def test_a_finished_transaction_is_freed_without_the_collector(target):
    async with Database(target.url).running() as db:
        gc.disable()
        try:
            async with db.transaction() as tx:
                await tx.execute(text(insert(1)))
            reference = weakref.ref(tx._transaction)
            del tx
            await transact(db, insert(2))
            assert reference() is None
        finally:
            gc.enable()

"""The tasks and threads that bridged calls start, and `sys.exit()` in any of them."""

import asyncio
import concurrent.futures
import functools
import gc
import sys
import threading
import warnings
import weakref

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.sqs.helpers import counts, fill
from trioruntime import App, Component, State
from trioruntime.bridge import AsyncioBridge
from trioruntime.sqs import Consumer, Publisher

# A test that waits this long has failed.
PATIENCE = 30

LIBRARY = """
import asyncio

async def keep_alive():
    await asyncio.Event().wait()

def connect():
    return asyncio.create_task(keep_alive())

def spawn(coroutine):
    return asyncio.create_task(coroutine)
"""


@pytest.fixture
def bridge(any_loop):
    return AsyncioBridge()


@pytest.fixture
def library():
    names = {"__name__": "library"}
    exec(compile(LIBRARY, "/venv/site-packages/library.py", "exec"), names)
    return names


async def endless():
    await asyncio.Event().wait()


class LateCaller(Component):
    """Calls *fn* during its drain, once the bridge has found nothing to wait for."""

    def __init__(self, fn):
        super().__init__()
        self.fn = fn
        self.is_draining = trio.Event()
        self.is_settling = trio.Event()

    async def work(self, stopping):
        await stopping.wait()
        self.is_draining.set()
        await wait_all_tasks_blocked()
        await self.fn()

    async def settle(self):
        self.is_settling.set()


async def test_the_stop_waits_for_a_handlers_tasks_while_their_publisher_is_open(
    bridge, local_aws, caplog
):
    async def wait_for_the_stop():
        await caller.is_draining.wait()
        await wait_all_tasks_blocked(0.01)

    async def notify(body):
        await bridge.call_trio(wait_for_the_stop)
        tasks.append(asyncio.create_task(mail.send(body)))

    async def handle(body: str):
        tasks.append(asyncio.create_task(notify(body)))

    orders, sent, tasks = local_aws.create_queue("orders"), local_aws.create_queue("mail"), []
    fill(orders, *map(str, range(30)))
    mail, consumer = Publisher("mail"), Consumer("orders", bridge.wrap(handle), finish_polls=False)
    caller = LateCaller(trio.lowlevel.checkpoint)
    async with App(bridge, mail, consumer, caller).running():
        await orders.wait_for(acked=30)
    assert counts(sent) == (30, 0, 0)
    assert "left running" not in caplog.text


@pytest.mark.parametrize("started_by", ["the service", "a library", "an executor"])
async def test_the_stop_waits_for_what_a_call_starts_late_in_the_drain(bridge, library, started_by):
    async def finish():
        await bridge.call_trio(finish_in_trio)

    async def start():
        loop = asyncio.get_running_loop()
        if started_by == "an executor":
            wait = functools.partial(trio.from_thread.run, finish_in_trio, trio_token=token)
            started.append(loop.run_in_executor(None, wait))
        else:
            spawn = library["spawn"] if started_by == "a library" else asyncio.create_task
            started.append(spawn(finish()))

    async def finish_in_trio():
        await caller.is_settling.wait()
        await wait_all_tasks_blocked(0.01)
        done.append(caller.state)

    done, started, token = [], [], trio.lowlevel.current_trio_token()
    caller = LateCaller(lambda: bridge.run(start))
    async with App(bridge, caller).running():
        pass
    assert done == [State.STOPPING]


async def test_the_stop_waits_neither_for_a_librarys_task_nor_for_one_that_only_waits(
    bridge, any_loop, library, caplog, mock_clock
):
    async def connect():
        return library["connect"](), asyncio.create_task(asyncio.Event().wait())

    # The clock stands still, so a stop that waited would never end.
    async with bridge.running():
        tasks = await bridge.run(connect)
    is_cancelled = any_loop != "host"
    assert [task.cancelled() for task in tasks] == [is_cancelled] * 2
    assert ("keep_alive() from /venv/site-packages/library.py:8" in caplog.text) == is_cancelled


async def test_a_service_that_is_installed_like_a_library_is_still_waited_for(
    any_loop, library, caplog
):
    async def connect():
        return library["connect"]()

    library["AsyncioBridge"] = AsyncioBridge
    async with eval("AsyncioBridge(shutdown_timeout=0)", library).running() as bridge:
        task = await bridge.run(connect)
    assert "no more time for what bridged calls left running: keep_alive()" in caplog.text
    del task


async def test_the_services_own_tasks_get_the_drains_time_and_are_then_named_once(
    bridge, caplog, mock_clock
):
    async def start():
        return [asyncio.create_task(endless()) for _ in range(3)]

    async with bridge.running():
        tasks = await bridge.run(start)
        bridge.request_stop()
        mock_clock.jump(bridge.shutdown_timeout - 1)
        await wait_all_tasks_blocked()
        assert (caplog.text, tasks[0].done()) == ("", False)
        mock_clock.jump(1)
    assert caplog.text.count(f"endless() from {__file__}:") == 1
    assert "(3 times)" in caplog.text


async def test_a_cancelled_run_does_not_wait_for_what_was_left_behind(bridge, caplog, mock_clock):
    async def start():
        return asyncio.create_task(endless())

    with trio.CancelScope() as scope:
        async with bridge.running():
            task = await bridge.run(start)
            scope.cancel()
            await trio.sleep_forever()
    assert "endless()" in caplog.text
    del task


class Charge:
    """A blocking function that runs until the test lets it end."""

    def __init__(self):
        self.token = trio.lowlevel.current_trio_token()
        self.began = trio.Event()
        self.may_end = threading.Event()

    def __call__(self):
        self.token.run_sync_soon(self.began.set)
        self.may_end.wait(PATIENCE)


async def let_the_loop_run(bridge):
    for _ in range(5):
        await bridge.run(asyncio.sleep, 0)
    await wait_all_tasks_blocked(0.02)


WAYS_INTO_A_THREAD = {
    "to_thread": asyncio.to_thread,
    "run_in_executor": lambda fn: asyncio.get_running_loop().run_in_executor(None, fn),
    "gather": lambda fn: asyncio.gather(asyncio.to_thread(fn)),
    "shield": lambda fn: asyncio.shield(asyncio.to_thread(fn)),
}


@pytest.mark.parametrize("way", WAYS_INTO_A_THREAD)
async def test_a_cancelled_handlers_message_stays_hidden_while_its_thread_runs(
    bridge, local_aws, way
):
    async def handle(body: str):
        await WAYS_INTO_A_THREAD[way](charge)

    queue, charge = local_aws.create_queue("orders"), Charge()
    queue.send("a")
    consumer = Consumer("orders", bridge.wrap(handle), concurrency=1, finish_polls=False)
    async with App(bridge, consumer).running():
        await charge.began.wait()
        consumer.request_stop(timeout=0)
        await let_the_loop_run(bridge)
        while_running = counts(queue)
        charge.may_end.set()
    assert while_running == (0, 1, 0)
    assert counts(queue)[1] == 0


async def test_a_cancelled_call_waits_for_its_executors_running_job_and_withdraws_the_next(
    bridge, any_loop
):
    async def call():
        loop = asyncio.get_running_loop()
        await asyncio.gather(*(loop.run_in_executor(pool, fn) for fn in (charge, ran.clear)))

    if any_loop == "trio":
        pool = pytest.importorskip("trio_asyncio").TrioExecutor(max_workers=1)
    else:
        pool = concurrent.futures.ThreadPoolExecutor(1)
    charge, ran = Charge(), ["not cleared"]
    with pool:
        async with bridge.running(), trio.open_nursery() as nursery:
            nursery.start_soon(bridge.run, call)
            await charge.began.wait()
            nursery.cancel_scope.cancel()
            with trio.fail_after(PATIENCE, shield=True):
                await let_the_loop_run(bridge)
            active = bridge.statistics().active_jobs
            charge.may_end.set()
    assert (active, ran) == (1, ["not cleared"])


async def test_a_handler_that_gives_up_on_its_thread_fails_only_when_that_has_ended(
    bridge, local_aws
):
    async def handle(body: str):
        task = asyncio.create_task(asyncio.to_thread(charge))
        await bridge.call_trio(charge.began.wait)
        await asyncio.wait_for(task, 0)

    queue, charge = local_aws.create_queue("orders"), Charge()
    queue.send("a")
    async with App(bridge, Consumer("orders", bridge.wrap(handle), finish_polls=False)).running():
        await charge.began.wait()
        await let_the_loop_run(bridge)
        active = bridge.statistics().active_jobs
        charge.may_end.set()
    assert active == 1


async def leave():
    await asyncio.sleep(0)
    sys.exit(3)


async def leave_in_a_task_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(leave())


async def leave_in_a_task_that_is_not_awaited():
    task = asyncio.create_task(leave())
    task.add_done_callback(asyncio.Task.exception)
    await endless()


async def leave_in_trio():
    sys.exit(3)


WAYS_TO_EXIT = {
    "the call": lambda bridge: leave(),
    "gather": lambda bridge: asyncio.gather(leave(), return_exceptions=True),
    "a task group": lambda bridge: leave_in_a_task_group(),
    "a task": lambda bridge: leave_in_a_task_that_is_not_awaited(),
    "a thread": lambda bridge: asyncio.to_thread(sys.exit, 3),
    "call_trio": lambda bridge: bridge.call_trio(leave_in_trio),
}


@pytest.mark.parametrize("way", WAYS_TO_EXIT)
async def test_sys_exit_fails_its_call_and_the_loop_goes_on(bridge, way):
    async def call():
        await WAYS_TO_EXIT[way](bridge)

    async with bridge.running():
        with pytest.raises(SystemExit, match="3"):
            await bridge.run(call)
        assert await bridge.run(asyncio.sleep, 0, "alive") == "alive"


async def test_sys_exit_in_a_task_that_has_outlived_its_call_is_that_tasks_error(bridge):
    async def leave_later():
        await bridge.call_trio(call_ended.wait)
        sys.exit(3)

    async def start():
        return asyncio.create_task(leave_later())

    call_ended = trio.Event()
    async with bridge.running():
        task = await bridge.run(start)
        call_ended.set()
        with pytest.raises(RuntimeError, match=r"leave_later\(\) raised SystemExit"):
            await bridge.run(asyncio.wait_for, task, PATIENCE)


async def test_sys_exit_in_a_callback_is_logged(loop_kind, caplog):
    async def schedule():
        asyncio.get_running_loop().call_soon(sys.exit, 3)
        asyncio.get_running_loop().call_later(0, sys.exit, 4)
        await asyncio.sleep(0.001)

    async with AsyncioBridge().running() as bridge:
        await bridge.run(schedule)
    assert "SystemExit: 3" in caplog.text
    assert "SystemExit: 4" in caplog.text


async def test_a_tracked_task_behaves_like_any_other(bridge):
    async def await_it(coroutine):
        return await coroutine

    async def use_tasks():
        unstarted = asyncio.create_task(endless(), name="unstarted")
        assert "name='unstarted' coro=<endless() running" in repr(unstarted)
        unstarted.cancel()
        await asyncio.wait([unstarted])
        loop = asyncio.get_running_loop()
        loop.set_task_factory(
            lambda loop, coro, **kw: asyncio.Task(await_it(coro), loop=loop, **kw)
        )
        try:
            return await asyncio.create_task(asyncio.sleep(0.001, "result"))
        finally:
            loop.set_task_factory(None)

    with warnings.catch_warnings(record=True, action="always") as caught:
        async with bridge.running():
            assert await bridge.run(use_tasks) == "result"
        gc.collect()
    assert [each for each in caught if "never awaited" in str(each.message)] == []


async def test_a_call_that_has_ended_frees_its_argument_without_the_garbage_collector(bridge):
    class Argument:
        pass

    async def use(argument):
        await asyncio.gather(asyncio.sleep(0))

    argument = Argument()
    reference = weakref.ref(argument)
    async with bridge.running():
        gc.disable()
        try:
            await bridge.run(use, argument)
            del argument
            await let_the_loop_run(bridge)
            assert reference() is None
        finally:
            gc.enable()


@pytest.mark.parametrize("method", ["run", "call_trio"])
async def test_a_handler_that_forgets_to_await_the_bridge_fails(bridge, local_aws, caplog, method):
    async def forget(body: str):
        getattr(bridge, method)(endless)

    queue = local_aws.create_queue("orders")
    queue.send("a")
    handler = forget if method == "run" else bridge.wrap(forget)
    with pytest.warns(RuntimeWarning, match="never awaited"):
        async with App(bridge, Consumer("orders", handler, finish_polls=False)).running():
            await queue.wait_for(received=1)
            await let_the_loop_run(bridge)
    assert counts(queue)[2] == 0
    assert f"asyncio: {method}() was called but never awaited" in caplog.text


@pytest.mark.skipif(sys.version_info < (3, 14), reason="create_task has no eager_start")
async def test_an_eager_child_that_exits_ends_its_call():
    async def leave():
        raise SystemExit(3)

    async def call():
        await asyncio.create_task(leave(), eager_start=True)

    async with AsyncioBridge(loop="thread").running() as bridge:
        with pytest.raises(SystemExit, match="3"):
            await bridge.run(call)

"""Work crosses the bridge in batches, and each task still behaves as if it crossed alone."""

import asyncio
import contextvars
import threading

import pytest
import trio

from tests.sqs.helpers import counts, fill
from trioruntime import App
from trioruntime.bridge import AsyncioBridge
from trioruntime.bridge._task import AsyncioTask, LoopHandle
from trioruntime.sqs import Consumer, DeadLetter, Message

variable = contextvars.ContextVar("variable", default=None)


@pytest.fixture
def bridge(loop_kind):
    return AsyncioBridge()


async def test_tasks_that_start_together_wake_the_loop_once(bridge):
    def schedule(callback, context):
        scheduled.append(callback)

    scheduled = []
    async with bridge.running():
        real = bridge._require_loop()
        loop = LoopHandle(real.asyncio_loop, schedule)
        tasks = [AsyncioTask(loop, lambda n=n: asyncio.sleep(0, n)) for n in range(50)]
        [batch] = scheduled
        real.call_soon(batch)
        for task in tasks:
            await task.wait_until_ended()
    assert [task.result() for task in tasks] == list(range(50))


async def test_a_task_that_is_cancelled_while_it_waits_for_the_loop_never_begins():
    async def block():
        token.run_sync_soon(is_blocked.set)
        may_go_on.wait()

    async def begin():
        began.append(True)

    token = trio.lowlevel.current_trio_token()
    is_blocked, may_go_on, began = trio.Event(), threading.Event(), []
    async with AsyncioBridge(loop="thread").running() as bridge:
        AsyncioTask(bridge._require_loop(), block)
        await is_blocked.wait()
        task = AsyncioTask(bridge._require_loop(), begin)
        task.cancel()
        may_go_on.set()
        await task.wait_until_ended()
    assert task.was_cancelled
    assert not began


async def test_a_task_factory_makes_the_tasks_of_calls():
    def make_task(loop, coroutine, **options):
        made.append(asyncio.Task(coroutine, loop=loop, **options))
        return made[-1]

    async def install():
        asyncio.get_running_loop().set_task_factory(make_task)

    async def own_task():
        return asyncio.current_task()

    made = []
    async with AsyncioBridge(loop="thread").running() as bridge:
        await bridge.run(install)
        assert [await bridge.run(own_task)] == made


async def test_each_call_of_a_batch_has_its_own_context_result_and_cancellation(bridge):
    async def work(number):
        inherited = variable.get()
        variable.set("changed")
        if number % 3 == 1:
            raise ValueError(inherited)
        if number % 3 == 2:
            await asyncio.Event().wait()
        return inherited

    async def call(number):
        variable.set(number)
        try:
            with trio.CancelScope() as scope:
                if number % 3 == 2:
                    trio.lowlevel.current_trio_token().run_sync_soon(scope.cancel)
                results[number] = await bridge.run(work, number)
        except ValueError as error:
            results[number] = error.args
        assert variable.get() == number

    results = {}
    async with bridge.running(), trio.open_nursery() as nursery:
        for number in range(90):
            nursery.start_soon(call, number)
    assert results == {n: (n,) if n % 3 else n for n in range(90) if n % 3 != 2}


async def test_each_handler_of_a_batch_gets_the_verdict_that_it_gave(bridge, local_aws):
    async def handle(message: Message[int]):
        for _ in range(message.body % 7):
            await asyncio.sleep(0)
        if message.body % 4 == 0:
            message.retry()
        elif message.body % 4 == 1:
            message.reject("unwanted")
        else:
            message.ack(now=message.body % 4 == 2)
            raise RuntimeError("this voids only an ack that waits for the handler's end")

    queue, dead = local_aws.create_queue("orders"), local_aws.create_queue("dead")
    fill(queue, *range(300))
    consumer = Consumer(
        "orders",
        bridge.wrap(handle),
        concurrency=100,
        retry=600,
        dead_letter=DeadLetter("dead"),
        finish_polls=False,
    )
    async with App(bridge, consumer).running():
        await queue.wait_for(acked=150, visible=0)
    assert sorted(int(each.body) for each in queue.messages()) == [
        n for n in range(300) if n % 4 in (0, 3)
    ]
    assert sorted(int(each.body) for each in dead.messages()) == list(range(1, 300, 4))
    assert counts(queue)[2] == 150


async def test_callbacks_keep_their_order_past_one_that_fails_or_is_cancelled(bridge, caplog):
    async def schedule():
        loop = asyncio.get_running_loop()
        loop.call_soon(order.append, 1)
        loop.call_soon(lambda: loop.call_soon(order.append, 3))
        loop.call_soon(order.append, "cancelled").cancel()
        loop.call_soon(lambda: 1 / 0)
        loop.call_soon(order.append, 2)
        for _ in range(2):
            await asyncio.sleep(0)

    order = []
    async with bridge.running():
        await bridge.run(schedule)
    assert order == [1, 2, 3]
    assert "ZeroDivisionError" in caplog.text


async def test_a_task_that_is_always_ready_starves_neither_trio_nor_a_timer(bridge):
    async def spin():
        timer = asyncio.create_task(asyncio.sleep(0.001))
        trio_call = asyncio.create_task(bridge.call_trio(trio.lowlevel.checkpoint))
        while not (timer.done() and trio_call.done()):
            await asyncio.sleep(0)
        return "both ran"

    async with bridge.running():
        assert await bridge.run(spin) == "both ran"

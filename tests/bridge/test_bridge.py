import asyncio
import contextlib
import contextvars
import dataclasses
import gc
import threading

import pytest
import trio

from trioruntime import App, ComponentFailed, ConfigError, LifecycleError, StartError
from trioruntime.bridge import AsyncioBridge
from trioruntime.sqs import Consumer

variable = contextvars.ContextVar("variable")


@dataclasses.dataclass
class Order:
    id: int


@pytest.fixture
def bridge(loop_kind):
    return AsyncioBridge()


async def test_results_errors_and_context_cross(bridge, loop_kind):
    async def look(divisor):
        await asyncio.sleep(0)
        return variable.get() / divisor, threading.current_thread() is threading.main_thread()

    with pytest.raises(LifecycleError, match="not open"):
        await bridge.run(look, 1)
    async with bridge.running():
        variable.set(6)
        assert await bridge.run(look, 2) == (3, loop_kind == "trio")
        with pytest.raises(ZeroDivisionError):
            await bridge.run(look, 0)
        with pytest.raises(ConfigError, match="without calling it"):
            await bridge.run(look(1))
    with pytest.raises(LifecycleError, match="not open"):
        await bridge.run(look, 1)


async def test_cancellation_crosses_and_waits_for_the_cleanup(bridge):
    async def wait():
        try:
            token.run_sync_soon(scope.cancel)
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            log.append("cleaned up")

    token, log = trio.lowlevel.current_trio_token(), []
    async with bridge.running():
        with trio.CancelScope() as scope:
            await bridge.run(wait)
        assert (scope.cancelled_caught, log) == (True, ["cleaned up"])
        assert bridge.statistics().active_jobs == 0


async def test_the_close_ends_stray_tasks_and_a_stray_error_is_only_logged(bridge, caplog):
    async def litter():
        tasks.append(asyncio.create_task(asyncio.Event().wait()))
        asyncio.get_running_loop().create_future().set_exception(OSError("stray"))
        gc.collect()

    tasks = []
    async with bridge.running():
        await bridge.run(litter)
        await bridge.run(asyncio.sleep, 0)
    assert tasks[0].cancelled()
    assert "OSError: stray" in caplog.text


async def test_a_wrapped_handler_keeps_its_annotation_and_gives_verdicts(bridge, local_aws):
    async def ship(order: "Order"):
        await asyncio.sleep(0)
        seen.append(order)

    queue, seen = local_aws.create_queue("orders"), []
    queue.send({"id": 1})
    async with App(bridge, Consumer("orders", bridge.wrap(ship), finish_polls=False)).running():
        await queue.wait_for(acked=1)
    assert seen == [Order(1)]


async def test_a_resource_is_entered_and_left_in_one_task(bridge):
    @contextlib.asynccontextmanager
    async def pool():
        async with asyncio.TaskGroup():
            yield asyncio.current_task()
        left.append(asyncio.current_task())

    resource, left = bridge.resource(pool), []
    async with App(bridge, resource).running():
        entered = resource.value
    assert (resource.name, left) == ("pool", [entered])


@pytest.mark.parametrize(("opens", "error"), [(False, StartError), (True, ComponentFailed)])
async def test_a_resource_that_fails_is_reported(bridge, opens, error):
    async def crash():
        await (go.wait() if opens else asyncio.sleep(0))
        raise OSError("no route")

    async def set_go():
        go.set()

    @contextlib.asynccontextmanager
    async def pool():
        async with asyncio.TaskGroup() as group:
            task = group.create_task(crash())
            await (asyncio.sleep(0) if opens else task)
            yield

    go = asyncio.Event()
    with pytest.raises(error, match="no route"):
        async with App(bridge, bridge.resource(pool)).running():
            await bridge.run(set_go)
            await trio.sleep_forever()

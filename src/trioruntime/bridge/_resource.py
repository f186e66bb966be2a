"""An asyncio context manager that Trio code enters and exits."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import trio

from ..lowlevel import call_in_trio
from ._task import AsyncioTask, LoopHandle


@asynccontextmanager
async def open_asyncio_resource(loop: LoopHandle, factory: Callable[[], Any]) -> AsyncIterator[Any]:
    """Enter the context manager that *factory* makes, and yield its value.

    One asyncio task both enters and exits it, because a task group inside it requires that.
    """
    token = trio.lowlevel.current_trio_token()
    entered = trio.Event()
    should_exit = asyncio.Event()
    value: Any = None

    async def enter_and_exit() -> None:
        nonlocal value
        manager = factory()
        # Some objects, such as asyncpg's pool, can be awaited and entered. Those are only entered.
        if inspect.isawaitable(manager) and not hasattr(manager, "__aenter__"):
            manager = await manager
        async with manager as value:
            call_in_trio(token, entered.set)
            await should_exit.wait()

    async def run_on_loop() -> None:
        await AsyncioTask(loop, enter_and_exit).join()

    # The nursery ties the two sides together. If the asyncio task fails, the code here is
    # cancelled. If the block fails or is cancelled, the asyncio task is cancelled and waited for.
    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_on_loop)
        await entered.wait()
        yield value
        loop.call_soon(should_exit.set)

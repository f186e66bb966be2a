"""An asyncio context manager, held open for Trio."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import trio

from .._core.threads import call_in_trio
from ._call import Call, Loop


@asynccontextmanager
async def held_on(loop: Loop, factory: Callable[[], Any]) -> AsyncIterator[Any]:
    """Enter and exit what *factory* makes in one asyncio task, as a task group in it requires."""
    token, release = trio.lowlevel.current_trio_token(), asyncio.Event()
    entered, values = trio.Event(), []

    async def hold() -> None:
        made = factory()
        if inspect.isawaitable(made) and not hasattr(made, "__aenter__"):
            made = await made
        async with made as value:
            values.append(value)
            call_in_trio(token, entered.set)
            await release.wait()

    async def join() -> None:
        await Call(loop, hold).join()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(join)
        await entered.wait()
        yield values[0]
        loop.soon(release.set)

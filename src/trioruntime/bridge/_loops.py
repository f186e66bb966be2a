"""Where asyncio code runs: on the host's loop, on trio-asyncio, or on a plain loop in a thread."""

import asyncio
import sys
import threading
import warnings
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import trio

from .._core.logs import logger
from .._core.threads import call_in_trio
from ._call import Loop

host_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("host_loop", default=None)


@asynccontextmanager
async def open_loop() -> AsyncIterator[Loop]:
    """Yield a loop. On exit, cancel and wait for whatever still runs on it."""
    async with _choose_loop() as loop:
        try:
            yield loop
        finally:
            left = list(loop.calls)
            for call in left:
                call.cancel()
        for call in left:
            await call.ended.wait()


def _choose_loop() -> AbstractAsyncContextManager[Loop]:
    if host := host_loop.get():
        return nullcontext(Loop(host, host.call_soon_threadsafe))
    # Importing it patches asyncio for the whole process, so that waits until now.
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            import trio_asyncio
    except (ImportError, AttributeError):  # The second is how it fails on Python 3.14.
        return _loop_in_thread()
    _mend_patches(trio_asyncio)
    return _loop_in_trio(trio_asyncio.open_loop())


def _mend_patches(trio_asyncio: Any) -> None:
    """Keep what trio-asyncio does to asyncio from breaking other code."""
    if waiting := sys.modules.get("psycopg.waiting"):  # It kept the function from before the patch.
        vars(waiting)["get_running_loop"] = asyncio.get_running_loop
    # Without a policy, it makes every later `asyncio.run` in this thread run on Trio too.
    patches = trio_asyncio._loop
    patches._faked_policy.policy = patches._faked_policy.policy or patches._original_policy


@asynccontextmanager
async def _loop_in_trio(opening: Any) -> AsyncIterator[Loop]:
    async with opening as aio:
        aio.set_exception_handler(_log_stray_error)  # Its own handler ends the program.
        yield Loop(aio, aio.call_soon)


def _log_stray_error(loop: object, context: dict[str, Any]) -> None:
    error = context.get("exception")
    if not _is_from_a_cancelled_connect(error):
        logger.warning("asyncio: %s", context["message"], exc_info=error)


def _is_from_a_cancelled_connect(error: BaseException | None) -> bool:
    """asyncpg leaves this error, never raised, in a future that it has stopped waiting for."""
    return (
        isinstance(error, ConnectionError)
        and error.args == ("unexpected connection_lost() call",)
        and error.__traceback__ is None
    )


@asynccontextmanager
async def _loop_in_thread() -> AsyncIterator[Loop]:
    token, ended, stop = trio.lowlevel.current_trio_token(), trio.Event(), Future[None]()
    aio = asyncio.SelectorEventLoop()
    aio.set_exception_handler(_log_stray_error)

    def run() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: aio):
                aio.run_until_complete(asyncio.wrap_future(stop, loop=aio))
        finally:
            call_in_trio(token, ended.set)

    threading.Thread(target=run, name="trioruntime.bridge", daemon=True).start()
    try:
        yield Loop(aio, aio.call_soon_threadsafe)
    finally:
        stop.set_result(None)
    await ended.wait()

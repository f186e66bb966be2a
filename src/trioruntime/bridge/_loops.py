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

from ..lowlevel import call_in_trio, get_logger
from ._batching import ReadyQueue
from ._task import LoopHandle

logger = get_logger("trioruntime")

# The loop of the asyncio program that called `running_in_asyncio`, if there is one.
host_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("host_loop", default=None)


@asynccontextmanager
async def open_loop() -> AsyncIterator[LoopHandle]:
    """Yield a loop. On exit, cancel the tasks that Trio code still has on it.

    They are also waited for, unless the block raised or was cancelled.
    """
    async with _choose_loop() as loop:
        try:
            yield loop
        finally:
            unfinished = loop.unfinished_tasks()
            for task in unfinished:
                task.cancel()
        for task in unfinished:
            await task.ended.wait()


def _choose_loop() -> AbstractAsyncContextManager[LoopHandle]:
    if host := host_loop.get():
        return nullcontext(LoopHandle(host, host.call_soon_threadsafe))
    # Importing trio-asyncio patches asyncio for the whole process, so it is imported only when a
    # loop is needed.
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            import trio_asyncio
    except (ImportError, AttributeError):  # On Python 3.14 the import raises AttributeError.
        return _loop_in_thread()
    _patch_psycopg()
    _patch_anyio()
    _restore_default_policy(trio_asyncio)
    return _loop_in_trio(trio_asyncio.open_loop())


def _patch_psycopg() -> None:
    """Let psycopg find trio-asyncio's loop. This uses a private name of psycopg.

    trio-asyncio replaces `asyncio.get_running_loop`. If psycopg was imported before that, it still
    holds the original function, which does not know of trio-asyncio's loop.
    """
    if sys.modules.get("psycopg") is None:
        return
    waiting = sys.modules.get("psycopg.waiting")
    if hasattr(waiting, "get_running_loop"):
        vars(waiting)["get_running_loop"] = asyncio.get_running_loop
    else:
        logger.warning(
            "This version of psycopg has no psycopg.waiting.get_running_loop, so its async "
            "connections may not find the asyncio loop. If they fail, install an earlier psycopg."
        )


def _patch_anyio() -> None:
    """Do the same for anyio, on which Starlette is built. This uses a private module of anyio."""
    if backend := sys.modules.get("anyio._backends._asyncio"):
        for name in ("get_running_loop", "current_task"):
            vars(backend)[name] = getattr(asyncio, name)


def _restore_default_policy(trio_asyncio: Any) -> None:
    """Keep `asyncio.run` working as usual. This uses private names of trio-asyncio.

    While no event loop policy is set, trio-asyncio makes every later `asyncio.run` in this thread
    run on Trio too.
    """
    patches = trio_asyncio._loop
    if patches._faked_policy.policy is None:
        patches._faked_policy.policy = patches._original_policy


@asynccontextmanager
async def _loop_in_trio(loop_manager: Any) -> AsyncIterator[LoopHandle]:
    """Yield the loop of trio-asyncio, which runs on Trio's own thread."""
    async with loop_manager as asyncio_loop:
        # trio-asyncio's own handler would end the program for an error in any callback.
        asyncio_loop.set_exception_handler(_log_unhandled_error)
        asyncio_loop.call_soon = ReadyQueue(asyncio_loop).call_soon
        yield LoopHandle(asyncio_loop, asyncio_loop.call_soon)


def _log_unhandled_error(loop: object, context: dict[str, Any]) -> None:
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
async def _loop_in_thread() -> AsyncIterator[LoopHandle]:
    """Yield a plain asyncio loop, which runs in a new thread."""
    token = trio.lowlevel.current_trio_token()
    should_stop = Future[None]()
    ended = trio.Event()
    asyncio_loop = asyncio.SelectorEventLoop()
    asyncio_loop.set_exception_handler(_log_unhandled_error)

    def run() -> None:
        try:
            # Leaving the `Runner` cancels the tasks that remain, and closes the loop.
            with asyncio.Runner(loop_factory=lambda: asyncio_loop):
                stopped = asyncio.wrap_future(should_stop, loop=asyncio_loop)
                while not stopped.done():
                    try:
                        asyncio_loop.run_until_complete(stopped)
                    except SystemExit as error:
                        # Every caller would wait without end for a loop that had ended.
                        logger.warning("asyncio: a callback raised SystemExit", exc_info=error)
        finally:
            call_in_trio(token, ended.set)

    threading.Thread(target=run, name="trioruntime.bridge", daemon=True).start()
    try:
        yield LoopHandle(asyncio_loop, asyncio_loop.call_soon_threadsafe)
    finally:
        should_stop.set_result(None)
    # This is skipped if the block raised or was cancelled. The thread then ends by itself.
    await ended.wait()

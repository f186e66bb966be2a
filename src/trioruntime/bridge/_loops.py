"""Where asyncio code runs: on a plain loop in a thread, on the host's loop, or on trio-asyncio."""

import asyncio
import enum
import importlib.util
import sys
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import trio

from .. import ConfigError
from .._core.extras import needing_extra
from ..lowlevel import call_in_trio, get_logger
from ._task import LoopHandle

logger = get_logger("trioruntime")

TRIO_ASYNCIO_RUNS = sys.version_info < (3, 14)

# The loop of the asyncio program that called `running_in_asyncio`, if there is one.
host_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("host_loop", default=None)


class LoopKind(enum.StrEnum):
    """Which asyncio loop a bridge makes."""

    THREAD = "thread"
    """A plain asyncio loop in a thread of its own, on which all asyncio code works."""
    TRIO = "trio"
    """trio-asyncio's loop, which runs on Trio's thread and uses Trio's clock."""


@asynccontextmanager
async def open_loop(
    kind: LoopKind | None = None, *, prefer_inline: bool = False
) -> AsyncIterator[LoopHandle]:
    """Yield a loop. On exit, cancel the tasks that Trio code still has on it.

    They are also waited for, unless the block raised or was cancelled. Without *kind*, the loop is
    the host's if there is one, and otherwise the one that suits Trio's clock.

    Args:
        prefer_inline: Where possible, use an `InlineLoop` in place of a thread. Its tasks may end
            before they have been made, so they cannot be joined. This needs greenlet.
    """
    async with _choose_loop(kind, prefer_inline) as loop:
        try:
            yield loop
        finally:
            unfinished = loop.unfinished_tasks()
            for task in unfinished:
                task.cancel()
        for task in unfinished:
            await task.wait_until_ended()


def check_trio_loop(subject: str) -> None:
    """Raise a `ConfigError` if trio-asyncio cannot be used. This does not import it."""
    if not TRIO_ASYNCIO_RUNS:
        raise ConfigError(f"{subject} needs trio-asyncio, which runs only on Python 3.11 to 3.13")
    with needing_extra("asyncio", subject):
        if importlib.util.find_spec("trio_asyncio") is None:
            raise ModuleNotFoundError(name="trio_asyncio")


def _choose_loop(
    kind: LoopKind | None, prefer_inline: bool
) -> AbstractAsyncContextManager[LoopHandle]:
    if kind is None:
        if host := host_loop.get():
            return nullcontext(LoopHandle(host, host.call_soon_threadsafe))
        kind = _kind_for_clock()
    if kind is LoopKind.TRIO:
        return _loop_in_trio()
    return _loop_inline() if prefer_inline and _can_run_inline() else _loop_in_thread()


def _kind_for_clock() -> LoopKind:
    """A virtual clock would jump while another thread works, so it needs the loop on Trio's."""
    # This recognises a `MockClock` without importing `trio.testing`.
    if TRIO_ASYNCIO_RUNS and hasattr(trio.lowlevel.current_clock(), "autojump_threshold"):
        check_trio_loop("asyncio code under a virtual clock")
        return LoopKind.TRIO
    return LoopKind.THREAD


@asynccontextmanager
async def _loop_in_trio() -> AsyncIterator[LoopHandle]:
    """Yield the loop of trio-asyncio, which runs on Trio's own thread."""
    from ._trio_loop import open_trio_loop

    async with open_trio_loop() as asyncio_loop:
        # trio-asyncio's own handler would end the program for an error in any callback.
        asyncio_loop.set_exception_handler(_log_unhandled_error)
        yield LoopHandle(asyncio_loop, asyncio_loop.call_soon)


def _can_run_inline() -> bool:
    from ._inline_loop import can_run_inline

    return can_run_inline()


@asynccontextmanager
async def _loop_inline() -> AsyncIterator[LoopHandle]:
    """Yield a plain asyncio loop, which runs on Trio's own thread."""
    from ._inline_loop import InlineLoop

    inline = InlineLoop()
    inline.asyncio_loop.set_exception_handler(_log_unhandled_error)
    try:
        yield LoopHandle(inline.asyncio_loop, inline.schedule)
    finally:
        inline.close_soon()
    # This is skipped if the block raised or was cancelled. The loop then closes by itself.
    await inline.closed.wait()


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
        yield LoopHandle(asyncio_loop, asyncio_loop.call_soon_threadsafe, is_eager=True)
    finally:
        should_stop.set_result(None)
    # This is skipped if the block raised or was cancelled. The thread then ends by itself.
    await ended.wait()

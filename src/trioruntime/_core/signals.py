"""SIGTERM and SIGINT as requests to stop."""

import signal
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from .logs import logger


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def in_main_task() -> bool:
    # Trio has no public test for this. Its root task opens the main task's nursery last.
    root = trio.lowlevel.current_root_task()
    nursery = trio.lowlevel.current_task().parent_nursery
    return root is not None and nursery is root.child_nurseries[-1]


@asynccontextmanager
async def stopping_on_signals(stop: Callable[[float | None], None]) -> AsyncIterator[None]:
    """Call `stop(None)` at the first signal and `stop(0)` at any later one."""

    async def listen(signals: AsyncIterator[int]) -> None:
        timeout = None
        async for number in signals:
            plan = "stopping gracefully" if timeout is None else "cutting the drain short"
            logger.info("Received %s: %s", signal.Signals(number).name, plan)
            stop(timeout)
            timeout = 0

    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen, signals)
            yield
            nursery.cancel_scope.cancel()

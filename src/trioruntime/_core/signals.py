"""SIGTERM and SIGINT as requests to stop, and SIGUSR1 as a request for a report."""

import signal
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from .logs import logger

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class StopRequest:
    """When the stop of a whole run was asked for, on a clock that every thread can read.

    The grace period counts from the request, though Trio's thread may see that much later.

    The methods take no lock. Two threads that note a request at once write nearly the same time.

    Attributes:
        made_at: The time of the first request by `time.monotonic`, or `None` if there was none.
    """

    def __init__(self) -> None:
        self.made_at: float | None = None
        self._has_begun = False

    def note(self) -> None:
        """Record a request that is on its way to Trio's thread. Any thread may call this."""
        if self.made_at is None:
            self.made_at = time.monotonic()

    def begin(self) -> float:
        """Record that the stop begins, and return the seconds for which the request waited."""
        self._has_begun = True
        made_at = self.made_at
        self.note()
        return 0 if made_at is None else time.monotonic() - made_at

    def forget(self) -> None:
        """Drop a noted request that turned out to be none. Call this on Trio's thread."""
        if not self._has_begun:
            self.made_at = None


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def in_main_task() -> bool:
    # Trio has no public test for this. Its root task opens the main task's nursery last.
    root = trio.lowlevel.current_root_task()
    nursery = trio.lowlevel.current_task().parent_nursery
    return root is not None and nursery is root.child_nurseries[-1]


@asynccontextmanager
async def handling_signals(
    stop: Callable[[float | None], None], describe: Callable[[], str]
) -> AsyncIterator[None]:
    """Call `stop(None)` at the first stop signal and `stop(0)` at any later one.

    At SIGUSR1, log what *describe* returns, unless the program has its own use for that signal.
    """

    async def listen(signals: AsyncIterator[int]) -> None:
        timeout = None
        async for number in signals:
            if number == signal.SIGUSR1:
                # The operator has asked for this, so it must show at the default level too.
                logger.warning("Received SIGUSR1; this is what is running:\n%s", describe())
                continue
            plan = "stopping gracefully" if timeout is None else "cutting the drain short"
            logger.info("Received %s: %s", signal.Signals(number).name, plan)
            stop(timeout)
            timeout = 0

    numbers = list(STOP_SIGNALS)
    if signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL:
        numbers.append(signal.SIGUSR1)
    with trio.open_signal_receiver(*numbers) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen, signals)
            yield
            nursery.cancel_scope.cancel()

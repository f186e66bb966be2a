"""A plain asyncio loop that runs on Trio's thread, for a database driver.

A transaction goes back and forth between Trio and its driver for every statement, and waking
another thread each time would double its cost. This loop runs only until it would have to wait.
Trio then does the waiting, because the loop's selector has a file descriptor that is readable
whenever one of the loop's sockets is ready.
"""

import asyncio
import contextvars
import math
import selectors
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import greenlet
import sniffio
import trio

from ..lowlevel import get_logger

logger = get_logger("trioruntime")

# The most iterations of the loop in one run. Trio's other tasks then get their turn.
MAX_ITERATIONS = 16


def can_run_inline() -> bool:
    """Say whether this thread can run an `InlineLoop`, on a clock that is not virtual."""
    is_virtual = hasattr(trio.lowlevel.current_clock(), "autojump_threshold")
    return hasattr(selectors.DefaultSelector, "fileno") and not (is_virtual or _is_loop_running())


def _is_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class InlineLoop:
    """Runs `asyncio_loop` from a system task, until it has closed or Trio ends.

    Attributes:
        closed: Set once the loop has closed.
    """

    def __init__(self) -> None:
        # The loop's `select` is replaced by one that never blocks.
        self._selector: Any = selectors.DefaultSelector()
        self._poll = self._selector.select
        vars(self._selector)["select"] = self._select
        self.asyncio_loop = asyncio.SelectorEventLoop(self._selector)
        self.closed = trio.Event()
        self._closing: asyncio.Task[None] | None = None
        self._greenlet = greenlet.getcurrent()
        # The system task waits in this scope. Its deadline is that of the loop's next timer.
        self._wait = trio.CancelScope()
        # The next four fields describe the current run.
        self._callback: Callable[[], object] | None = None
        self._iterations = 0
        self._timeout: float | None = None
        self._current_loop: contextvars.ContextVar[object] | None = None
        trio.lowlevel.spawn_system_task(self._run_when_ready, name="trioruntime.inline_loop")

    def schedule(self, callback: Callable[[], object], *, context: contextvars.Context) -> None:
        """Schedule *callback* from a Trio task. The loop may run before this returns."""
        # The loop also runs other callers' code. An exception that is being handled here would
        # become the `__context__` of their errors, and their greenlets must keep one parent.
        is_clean = sys.exception() is None and greenlet.getcurrent() is self._greenlet
        if is_clean and not _is_loop_running():
            self._run(partial(context.run, callback))
        else:
            self.asyncio_loop.call_soon(callback, context=context)
            self._wait.cancel()

    def close_soon(self) -> None:
        """Cancel the tasks that remain, and close the loop once they have ended."""
        if not self.closed.is_set():
            self._closing = self.asyncio_loop.create_task(_cancel_other_tasks())
            self._closing.add_done_callback(lambda _: self._wait.cancel())
            self._wait.cancel()

    async def _run_when_ready(self) -> None:
        try:
            while not (self._closing and self._closing.done()):
                # Entering a scope costs more than a run does, so one serves until it is cancelled.
                with trio.CancelScope() as self._wait:
                    while True:
                        self._run()
                        await trio.lowlevel.wait_readable(self._selector.fileno())
        finally:
            # If Trio is ending, the tasks that were just cancelled still get to close sockets.
            self._run()
            self.asyncio_loop.close()
            self.closed.set()

    @trio.lowlevel.enable_ki_protection
    def _run(self, callback: Callable[[], object] | None = None) -> None:
        """Run the loop until it would wait, and have the system task wake for its next timer.

        The run begins with *callback*. Without one, it begins by looking at the sockets.
        """
        self._callback, self._iterations, self._timeout = callback, 0, 0
        # Once trio-asyncio is imported, `get_running_loop` in a Trio task reads this variable.
        self._current_loop = getattr(sys.modules.get("trio_asyncio"), "current_loop", None)
        library, sniffio.thread_local.name = sniffio.thread_local.name, None
        try:
            self.asyncio_loop.run_forever()
        except SystemExit as error:
            logger.warning("asyncio: a callback raised SystemExit", exc_info=error)
        finally:
            sniffio.thread_local.name = library
            if self._current_loop is not None:
                self._current_loop.set(None)
        if self._timeout is not None:
            self._wait.deadline = trio.current_time() + self._timeout
        elif self._wait.deadline != math.inf:
            self._wait.deadline = math.inf

    def _select(self, timeout: float | None = None) -> Any:
        """The loop calls this as each iteration begins, with the time for which it could wait."""
        self._iterations += 1
        if self._iterations == 1:
            # `run_forever` would refuse to start if this were set any earlier.
            if self._current_loop is not None:
                self._current_loop.set(self.asyncio_loop)
            if self._callback is None:
                return self._poll(0)
            self._callback()
        elif timeout != 0 or self._iterations == MAX_ITERATIONS:
            self._timeout = timeout
            self.asyncio_loop.stop()
        return []


async def _cancel_other_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_asyncgens()

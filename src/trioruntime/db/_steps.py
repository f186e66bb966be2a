"""Runs the steps of one transaction in order, in one asyncio task and one greenlet.

A step is one use of the connection, such as connecting or running a statement. A task and a
greenlet for each step would cost a third as much as a short statement does.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import sniffio
import trio

from .. import LifecycleError
from ..bridge._task import AsyncioTask, LoopHandle
from ._drivers import run_in_greenlet, wait_in_greenlet

T = TypeVar("T")


class Step(Generic[T]):
    """A call of *fn*, in a copy of the context in which this is made.

    Attributes:
        ended: Set when the call has ended, or will never be made.
        has_outcome: Whether *fn* has returned or raised, other than by being cancelled.
    """

    _value: T

    def __init__(self, fn: Callable[[], T]) -> None:
        self.ended = trio.Event()
        self.has_outcome = False
        self._fn = fn
        self._context = contextvars.copy_context()
        self._error: BaseException | None = None

    def run(self) -> None:
        """Call the function and keep its outcome. This runs in the greenlet."""
        if self._context.get(sniffio.current_async_library_cvar) == "trio":
            # `anyio.run` has set this. Libraries would otherwise take this code to be Trio's.
            self._context.run(sniffio.current_async_library_cvar.set, None)
        try:
            self._value = self._context.run(self._fn)
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:  # noqa: ASYNC103 - `result` raises it
            self._error = error
        self.has_outcome = True

    def result(self) -> T:
        """Return what the function returned, or raise what it raised. Call this once."""
        if not self.has_outcome:
            raise LifecycleError("an asyncio call was cancelled on its loop, which may have closed")
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            self._error = None  # Its traceback refers to this object.


class StepQueue:
    """The steps of one transaction. A step goes on until it ends, even if nobody waits for it.

    Args:
        clean_up: Called in the greenlet after the last step, or if the loop cancels the task.
        on_end: Called on Trio's thread after that.
    """

    def __init__(
        self, loop: LoopHandle, clean_up: Callable[[], None], on_end: Callable[[], None]
    ) -> None:
        self._loop = loop
        # These refer to the transaction, which refers to this. They are dropped at the end.
        self._callbacks = [clean_up, on_end]
        self._has_started = False
        # Trio's thread appends, and the loop takes them.
        self._steps: deque[Step[Any]] = deque()
        self._last: Step[Any] | None = None

        # Only the loop uses the next four fields.
        self._task: asyncio.Task[Any] | None = None
        self._wake_up: asyncio.Future[None] | None = None
        self._running: Step[Any] | None = None
        self._cancelled: set[Step[Any]] = set()

    def add(self, fn: Callable[[], T], *, is_last: bool = False) -> Step[T]:
        """Queue *fn*, which may use SQLAlchemy's blocking API. It may run before this returns.

        The last step's `ended` is set only after `on_end` has been called.
        """
        step = Step(fn)
        if is_last:
            self._last = step
        self._steps.append(step)
        if self._has_started:
            self._loop.call_soon(self._wake)
        else:
            self._has_started = True
            AsyncioTask(self._loop, partial(run_in_greenlet, self._run_all), on_end=self._end)
        return step

    def cancel(self, step: Step[Any]) -> None:
        """Ask the loop to raise `CancelledError` in *step*, or to skip it. This does not wait."""
        self._loop.call_soon(partial(self._cancel, step))

    def _end(self) -> None:
        _, on_end = self._callbacks
        self._callbacks.clear()
        on_end()
        # Other steps are left only if the loop has cancelled the task.
        for step in (*self._steps, self._last):
            if step is not None:
                step.ended.set()
        self._steps.clear()
        self._last = None

    # The methods below run on the asyncio loop.

    def _wake(self) -> None:
        if self._wake_up is not None and not self._wake_up.done():
            self._wake_up.set_result(None)

    def _cancel(self, step: Step[Any]) -> None:
        if step in self._cancelled:
            return
        self._cancelled.add(step)
        if step is self._running:
            assert self._task is not None
            self._task.cancel()
        else:
            self._loop.call_in_trio(step.ended.set)

    def _run_all(self) -> None:
        self._task = asyncio.current_task()
        clean_up, _ = self._callbacks
        try:
            while (step := self._next_step()) is not self._last:
                try:
                    self._run_unless_cancelled(step)
                finally:
                    self._loop.call_in_trio(step.ended.set)
            step.run()
        except asyncio.CancelledError:
            clean_up()
            raise
        clean_up()

    def _next_step(self) -> Step[Any]:
        while not self._steps:
            self._wake_up = self._loop.asyncio_loop.create_future()
            wait_in_greenlet(self._wake_up)
        return self._steps.popleft()

    def _run_unless_cancelled(self, step: Step[Any]) -> None:
        if step in self._cancelled:
            return
        self._running = step
        try:
            step.run()
        except asyncio.CancelledError:  # noqa: ASYNC103 - it was meant for the step alone
            if step not in self._cancelled:
                raise
        finally:
            self._running = None
        if step in self._cancelled:
            assert self._task is not None
            self._task.uncancel()

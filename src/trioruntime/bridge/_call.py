"""One asyncio task, started, awaited and cancelled from Trio. The loop may be on any thread."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import trio

from .._core.errors import LifecycleError
from .._core.threads import call_in_trio

T = TypeVar("T")


@dataclass
class Loop:
    """An asyncio loop. *soon* is the way to schedule a callback on it from Trio's thread."""

    aio: asyncio.AbstractEventLoop
    soon: Callable[[Callable[[], object]], object]
    calls: "set[Call[Any]]" = field(default_factory=set)


class Call(Generic[T]):
    """Runs `fn()` on *loop* in a copy of the caller's context, starting now."""

    _task: "asyncio.Task[T]"

    def __init__(self, loop: Loop, fn: Callable[[], Awaitable[T]]) -> None:
        self.ended = trio.Event()
        self.on_end: Callable[[], object] | None = None
        self._loop = loop
        self._fn = fn
        self._token = trio.lowlevel.current_trio_token()
        self._context = contextvars.copy_context()
        loop.calls.add(self)
        loop.soon(self._begin)

    def cancel(self) -> None:
        if not self.ended.is_set():
            self._loop.soon(lambda: self._task.cancel())

    @property
    def was_cancelled(self) -> bool:
        return self._task.cancelled()

    def result(self) -> T:
        if self.was_cancelled:  # asyncio's own error would pass through `except Exception`.
            raise LifecycleError("an asyncio call was cancelled on its loop, which may have closed")
        return self._task.result()

    async def join(self) -> T:
        """Wait for the result. A cancellation is passed on, and raised once the task has ended.

        As with Trio's own tasks, code that ignores it is waited for, and its result stands.
        """
        waiter, cancellations = trio.lowlevel.current_task(), []

        def abort(raise_cancel: trio.lowlevel.RaiseCancelT) -> trio.lowlevel.Abort:
            cancellations.append(raise_cancel)
            self.cancel()
            return trio.lowlevel.Abort.FAILED

        self.on_end = lambda: trio.lowlevel.reschedule(waiter)
        await trio.lowlevel.wait_task_rescheduled(abort)
        if cancellations and self.was_cancelled:
            cancellations[-1]()
        return self.result()

    def _begin(self) -> None:
        self._task = self._loop.aio.create_task(self._perform(), context=self._context)
        self._task.add_done_callback(lambda _: call_in_trio(self._token, self._end))

    async def _perform(self) -> T:
        return await self._fn()

    def _end(self) -> None:
        self._loop.calls.discard(self)
        if not self._task.cancelled():
            self._task.exception()  # If nobody asks for it, that is no news for asyncio's log.
        self.ended.set()
        if self.on_end:
            self.on_end()

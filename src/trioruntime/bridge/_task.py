"""One asyncio task that Trio code starts, awaits and cancels. The loop may be on any thread."""

import asyncio
import contextvars
import itertools
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, Generic, TypeVar

import sniffio
import trio
from trio.lowlevel import Abort, RaiseCancelT, Task, current_task, reschedule, wait_task_rescheduled

from .. import LifecycleError
from .._core.threads import ForeignTask, Stack, thread_stack
from .._core.trio_threads import is_cancelled
from ..lowlevel import call_in_trio, record_completion
from ._children import Children

T = TypeVar("T")

# Before Python 3.12.5, `get_coro()` crashes on a task that has ended in an eager first step.
HAS_EAGER_START = sys.version_info >= (3, 12, 5)
EAGER_START: dict[str, Any] = {"eager_start": True}

# A task, and what to call on Trio's thread once it has ended.
WatchedTask = tuple["asyncio.Task[Any]", Callable[[], object]]


class LoopHandle:
    """An asyncio loop, and the tasks that Trio code has started on it. Use it on Trio's thread.

    Waking the other side costs more than a short task does. So callbacks go to the loop in
    batches, and the tasks that have ended come back in batches.

    Args:
        schedule: Schedules a callback on the loop, from Trio's thread.
        is_eager: Whether a task may take its first step as it is made, which saves the loop a turn.

    Attributes:
        asyncio_loop: The loop. Only callbacks that run on it may call its methods.
        children: What the calls of a bridge have started on it.
        loop_calls: The calls that the loop has started by itself, and alone adds and removes.
    """

    def __init__(
        self,
        asyncio_loop: asyncio.AbstractEventLoop,
        schedule: Callable[..., object],
        *,
        is_eager: bool = False,
    ) -> None:
        self.asyncio_loop = asyncio_loop
        self.children = Children()
        self.loop_calls: set[ForeignTask] = set()
        self._schedule = schedule
        self._is_eager = is_eager and HAS_EAGER_START
        self._token = trio.lowlevel.current_trio_token()
        self._tasks: set[AsyncioTask[Any]] = set()
        # Trio's thread appends callbacks and sets the flag. The loop clears the flag before it
        # takes them, so a callback is either taken by that batch or schedules the next.
        self._callbacks: deque[Callable[[], object]] = deque()
        self._is_scheduled = False
        # A batch serves many callers, so it runs in the context of none of them.
        self._context = contextvars.Context()
        # Only the loop uses these two.
        self._new_tasks: list[WatchedTask] = []
        self._endings: deque[Callable[[], object]] = deque()

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Schedule *callback* on the loop. Callbacks run in the order given."""
        self._callbacks.append(callback)
        if not self._is_scheduled:
            self._is_scheduled = True
            try:
                self._schedule(self._run_callbacks, context=self._context)
            except RuntimeError:  # The loop has closed. Later callers must get this error too.
                self._is_scheduled = False
                self._callbacks.clear()
                raise

    def call_in_trio(self, callback: Callable[[], object]) -> None:
        """Call *callback* on Trio's thread. Any thread may use this."""
        call_in_trio(self._token, callback)

    def start_task(
        self,
        coroutine: Coroutine[Any, Any, T],
        context: contextvars.Context,
        *,
        eagerly: bool = False,
    ) -> "asyncio.Task[T]":
        """On the loop, make a task. With *eagerly*, it takes its first step now where it can."""
        loop = self.asyncio_loop
        if eagerly and self._is_eager and loop.get_task_factory() is None:
            return asyncio.Task(coroutine, loop=loop, context=context, **EAGER_START)
        # The instance's method is a bridge's, which would take this for a child of its caller.
        return type(loop).create_task(loop, coroutine, context=context)

    def report_end(self, task: "asyncio.Task[Any]", on_end: Callable[[], object]) -> None:
        """In a `call_soon` callback, have *on_end* called on Trio's thread after *task* ends."""
        if task.done():
            self._endings.append(on_end)
        else:
            self._new_tasks.append((task, on_end))

    def _run_callbacks(self) -> None:
        self._is_scheduled = False
        for _ in range(len(self._callbacks)):
            try:
                self._callbacks.popleft()()
            except Exception as error:
                # As with the loop's own callbacks, one that fails does not hold back the others.
                report = {"message": "a callback from Trio failed", "exception": error}
                self.asyncio_loop.call_exception_handler(report)
        if self._new_tasks:
            tasks, self._new_tasks = self._new_tasks, []
            self.asyncio_loop.call_soon(self._check_new_tasks, tasks, context=self._context)
        self._send_endings()

    def _check_new_tasks(self, tasks: list[WatchedTask]) -> None:
        """Look at *tasks* after their first step. One that has ended needs no done callback."""
        for task, on_end in tasks:
            if task.done():
                self._endings.append(on_end)
            else:
                task.add_done_callback(partial(self._add_ending, on_end), context=self._context)
        # A send that a handler returned is found to be forgotten only once nothing refers to it.
        # Trio's thread may look before this call returns, so the tasks are let go of first.
        tasks.clear()
        del task, on_end
        self._send_endings()

    def _add_ending(self, on_end: Callable[[], object], _: object) -> None:
        if not self._endings:
            self.asyncio_loop.call_soon(self._send_endings, context=self._context)
        self._endings.append(on_end)

    def _send_endings(self) -> None:
        # The batch is closed before it joins Trio's queue. If a task could be added later, its
        # end could overtake a call that it had queued for Trio, as `ack(now=True)` does.
        if self._endings:
            endings, self._endings = self._endings, deque()
            call_in_trio(self._token, _call_each, endings)

    def unfinished_tasks(self) -> "list[AsyncioTask[Any]]":
        return list(self._tasks)

    def task_started(self, task: "AsyncioTask[Any]") -> None:
        # asyncio holds its tasks only weakly, so this also keeps one alive that nobody awaits.
        self._tasks.add(task)

    def task_ended(self, task: "AsyncioTask[Any]") -> None:
        self._tasks.discard(task)


def _call_each(callbacks: deque[Callable[[], object]]) -> None:
    while callbacks:
        callbacks.popleft()()


class AsyncioTask(ForeignTask, Generic[T]):
    """Runs `fn()` on *loop*, in a copy of the caller's context. Making one starts it.

    Args:
        on_end: Called on Trio's thread when the task has ended, even if nobody waits for it.

    Attributes:
        has_ended: Whether it has ended. Only then may `result` and `was_cancelled` be used.
    """

    # This exists only once the loop has made the task.
    _task: "asyncio.Task[T]"

    def __init__(
        self,
        loop: LoopHandle,
        fn: Callable[[], Awaitable[T]],
        *,
        on_end: Callable[[], object] | None = None,
    ) -> None:
        self.has_ended = False
        self._loop = loop
        self._fn = fn
        self._on_end = on_end
        self._context = contextvars.copy_context()
        # asyncio lets a task's `SystemExit` end the loop, so the task keeps it here and returns.
        self._exit: SystemExit | None = None
        # The task's coroutine and the loop's thread are set just before the task is made.
        self._coroutine: Any = None
        self._thread_id: int | None = None
        self._joiner: Task | None = None
        # This is made by the first `wait_until_ended`, which few tasks see.
        self._ended: trio.Event | None = None
        self._raise_cancel: RaiseCancelT | None = None
        self._is_cancel_requested = False
        # The task's own `cancelling()` would not do, because `uncancel()` resets it.
        self._met_cancellation = False
        loop.task_started(self)
        loop.call_soon(self._create_task)

    def cancel(self) -> None:
        """Ask the loop to cancel the task. This does not wait."""
        if not self.has_ended:
            self._is_cancel_requested = True
            self._loop.call_soon(self._cancel_task)

    async def wait_until_ended(self) -> None:
        """Unlike `join`, this leaves the task running if it is cancelled."""
        if self._ended is None:
            self._ended = trio.Event()
        if self.has_ended:
            self._ended.set()
        await self._ended.wait()

    @property
    def was_cancelled(self) -> bool:
        return self._task.cancelled()

    def running_thread(self) -> int | None:
        return self._thread_id if getattr(self._coroutine, "cr_running", False) else None

    def stack(self) -> Stack:
        coroutine = self._coroutine
        if thread_id := self.running_thread():
            # A coroutine that is executing awaits nothing, so its frames are on the thread's stack.
            outermost = coroutine.cr_frame
            frames = thread_stack(thread_id)
            return list(itertools.dropwhile(lambda each: each[0] is not outermost, frames))
        # `asyncio.Task.get_stack` would give only the outermost frame.
        stack = []
        while frame := getattr(coroutine, "cr_frame", None):
            stack.append((frame, frame.f_lineno))
            coroutine = coroutine.cr_await
        return stack

    def result(self) -> T:
        """Return what the task returned, or raise what it raised."""
        if self._exit is not None:
            raise self._exit
        if self._task.cancelled():
            # asyncio's `CancelledError` would pass through the caller's `except Exception`, and
            # no Trio cancel scope would catch it.
            raise LifecycleError("an asyncio call was cancelled on its loop, which may have closed")
        return self._task.result()

    async def join(self) -> T:
        """Wait for the result. A cancellation is passed on, and raised once the task has ended.

        As with Trio's own tasks, code that ignores it is waited for, and its result stands. Its
        completion is recorded only if it ended before the cancellation reached it.

        Call this at most once, with no checkpoint since the task was made. Otherwise the task
        might have ended already, and nothing would wake the caller.
        """
        self._joiner = current_task()
        # Trio clears this when the caller wakes.
        self._joiner.custom_sleep_data = self
        await wait_task_rescheduled(self._abort_join)
        if self._raise_cancel and self.was_cancelled:
            self._raise_cancel()
        result = self.result()
        if is_cancelled(self._joiner) and not self._met_cancellation:
            record_completion()
        return result

    def _abort_join(self, raise_cancel: RaiseCancelT) -> Abort:
        self._raise_cancel = raise_cancel
        self.cancel()
        return Abort.FAILED  # The caller sleeps on until `_mark_ended`.

    def _create_task(self) -> None:
        """Start the task. This runs on the asyncio loop."""
        self._thread_id = threading.get_ident()
        self._coroutine = self._run()
        # A task that was cancelled while it waited for the loop never begins.
        eagerly = not self._is_cancel_requested
        self._task = self._loop.start_task(self._coroutine, self._context, eagerly=eagerly)
        self._loop.report_end(self._task, self._mark_ended)

    def _cancel_task(self) -> None:
        """Cancel the task. This runs on the asyncio loop, and always after `_create_task`."""
        if self._task.cancel():
            self._met_cancellation = True

    async def _run(self) -> Any:
        if sniffio.current_async_library_cvar.get() == "trio":
            # `anyio.run` has set this. Libraries would otherwise take this task to be Trio's.
            sniffio.current_async_library_cvar.set(None)
        try:
            # `fn` is called inside the task, so that an error from the call is the task's too.
            return await self._fn()
        except SystemExit as error:
            self._exit = error
            return None

    def _mark_ended(self) -> None:
        """Tell whoever waits that the task has ended. This runs on Trio's thread."""
        self._loop.task_ended(self)
        if not self._task.cancelled():
            # Reading the exception stops asyncio from logging that it was never retrieved. A
            # caller that was cancelled has no use for it.
            self._task.exception()
        self.has_ended = True
        if self._ended is not None:
            self._ended.set()
        if self._on_end is not None:
            self._on_end()
        if self._joiner is not None:
            reschedule(self._joiner)

"""A bridged call that the asyncio loop makes by itself, at no cost to Trio's thread."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from .. import LifecycleError
from .._core.threads import ForeignTask, Stack, thread_stack
from ._call import current_call
from ._children import Child
from ._task import LoopHandle


class LoopCall(ForeignTask):
    """Does for the current asyncio task what a `BridgedCall` does for a task of its own.

    Use it on the loop. Its owner must cancel it and wait for it before the bridge closes.
    """

    def __init__(self, loop: LoopHandle, thread_id: int) -> None:
        self.loop = loop
        self.has_ended = False
        self.was_cancelled = False
        self._thread_id = thread_id
        self._exit: SystemExit | None = None
        self._jobs: dict[Future[Any], tuple[asyncio.Future[Any], Child]] | None = None
        # This is `None` except while the function runs.
        self._task: asyncio.Task[Any] | None = None

    async def run(self, fn: Callable[..., Awaitable[object]], *args: object) -> None:
        """Await `fn(*args)`. Like a cancel scope, this absorbs the error that `cancel` causes."""
        if self.was_cancelled:
            return
        loop = self.loop
        self._task = asyncio.current_task(loop.asyncio_loop)
        current_call.set(self)
        loop.loop_calls.add(self)
        try:
            await fn(*args)
        except asyncio.CancelledError:  # noqa: ASYNC103 - the docstring says why
            if not (self.was_cancelled or self._exit):
                raise LifecycleError("an asyncio call was cancelled on its loop")  # noqa: ASYNC104, B904
        finally:
            self._task = None
            loop.loop_calls.discard(self)
            if self._jobs and self.was_cancelled:
                await self._wait_for_jobs(self._jobs.copy())  # noqa: ASYNC102 - it is cancelled once
            self.has_ended = True
        if self._exit is not None:
            raise self._exit

    def cancel(self) -> None:
        """Give the function one `CancelledError`, or keep it from being called."""
        if not (self.was_cancelled or self.has_ended):
            self.was_cancelled = True
            if self._task is not None:
                self._task.cancel()

    def exit(self, error: SystemExit) -> None:
        """End the call with the *error* of a task that it started."""
        if self._exit is None and self._task is not None and self._task.cancel():
            self._exit = error

    def add_job(self, job: Future[Any], future: "asyncio.Future[Any]", child: Child) -> None:
        """Note *job* until it is done."""
        if self._jobs is None:
            self._jobs = {}
        self._jobs[job] = (future, child)
        job.add_done_callback(self._jobs.pop)

    def running_thread(self) -> int | None:
        task = self._task
        return self._thread_id if task and getattr(task.get_coro(), "cr_running", False) else None

    def stack(self) -> Stack:
        """Return the frames of the loop's thread, if that is executing the call."""
        return thread_stack(self.running_thread())

    async def _wait_for_jobs(
        self, jobs: "dict[Future[Any], tuple[asyncio.Future[Any], Child]]"
    ) -> None:
        """Wait for the threads, which a cancellation does not stop. A library's may be endless."""
        loop = self.loop.asyncio_loop
        waits = [
            asyncio.wrap_future(job, loop=loop)
            for job, (future, child) in jobs.items()
            if child.is_own or future.cancelled()
        ]
        await asyncio.gather(*waits, return_exceptions=True)

"""A call of the service's asyncio code, which knows of the tasks and threads that it starts."""

import asyncio
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import sniffio

from .._core.unawaited import unstarted_calls
from ._children import Child, Parent
from ._task import AsyncioTask, LoopHandle

T = TypeVar("T")


class Call(Parent, Protocol):
    """A `BridgedCall` or a `LoopCall`, as the tasks and threads that it starts know it."""

    @property
    def loop(self) -> LoopHandle: ...

    def add_job(self, job: Future[Any], future: "asyncio.Future[Any]", child: Child) -> None: ...

    def exit(self, error: SystemExit) -> None: ...


# The tasks that a call starts have copies of its context, and so do the tasks that those start.
current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)


class BridgedCall(AsyncioTask[T]):
    """An `AsyncioTask` that is the `current_call` of its code.

    Cancelling a task does not stop a thread for which it waits. So a call that was cancelled has
    not ended until its threads have, and neither has a handler's call that failed.
    """

    # The jobs that it has in executors, each with the future that stands for it on the loop.
    # Most calls have none, so the dict is made for the first.
    _jobs: "dict[Future[Any], tuple[asyncio.Future[Any], Child]] | None" = None

    @property
    def loop(self) -> LoopHandle:
        return self._loop

    def add_job(self, job: Future[Any], future: "asyncio.Future[Any]", child: Child) -> None:
        """Note *job* until it is done. This runs on the asyncio loop."""
        if self._jobs is None:
            self._jobs = {}
        self._jobs[job] = (future, child)
        job.add_done_callback(self._jobs.pop)

    def exit(self, error: SystemExit) -> None:
        """End the call with the *error* of a task that it started. This runs on the loop."""
        if self._exit is None and self._task.cancel():
            self._exit = error

    async def _run(self) -> Any:
        # This repeats the base class's method, because one more coroutine would slow every call.
        if sniffio.current_async_library_cvar.get() == "trio":
            sniffio.current_async_library_cvar.set(None)
        # A child may need the task during an eager first step, before `_create_task` has it.
        self._task = asyncio.current_task()  # type: ignore[assignment]
        token = current_call.set(self)
        try:
            return await self._fn()
        except SystemExit as error:
            self._exit = error
            return None
        finally:
            # The context would keep this object in a cycle, and with it the handler's message.
            try:  # noqa: SIM105 - `suppress` would slow every call
                current_call.reset(token)
            except ValueError:  # The garbage collector is closing a task of a loop that has ended.
                pass

    def _mark_ended(self) -> None:
        if self._jobs and (job := self._job_to_wait_for()):
            job.add_done_callback(lambda _: self._loop.call_in_trio(self._mark_ended))
        else:
            AsyncioTask._mark_ended(self)

    def _job_to_wait_for(self) -> Future[Any] | None:
        """Return a job that the call's end has to wait for. A library's endless one is not."""
        assert self._jobs is not None
        failed = self._exit or self._task.cancelled() or self._task.exception()
        is_handler = self._context.get(unstarted_calls) is not None
        # The executor's threads remove their jobs, so the loop runs over a copy.
        for job, (future, child) in self._jobs.copy().items():
            if self._met_cancellation:
                matters = child.is_own or future.cancelled()
            else:
                matters = bool(failed) and is_handler and future.cancelled()
            if matters and not job.done():
                return job
        return None

"""Reusable tasks and cancel scopes, so that one handler can be cancelled without the others.

A new task and a new cancel scope for each call would do the same, but they cost more than anything
else that the consumer does for a message. So a worker enters its scope once, and runs one handler
after another until it is cancelled. It takes a fresh copy of the context variables for each.

Polls and deletes run in workers too, because a new task costs a tenth as much as their call.
"""

import contextvars
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, TypeVar

import trio
from trio.lowlevel import Abort

from ..._core.trio_threads import is_cancelled

T = TypeVar("T")


class Worker(Generic[T]):
    """The current task, which runs one item at a time."""

    __slots__ = ("_is_parked", "_next_item", "cancel_scope", "task")

    def __init__(self, cancel_scope: trio.CancelScope) -> None:
        self.task = trio.lowlevel.current_task()
        self.cancel_scope = cancel_scope
        self._next_item: T | None = None
        self._is_parked = False

    def give(self, item: T | None) -> None:
        """Give the worker its next item, or None to end it."""
        self._next_item = item
        if self._is_parked:
            self._is_parked = False
            trio.lowlevel.reschedule(self.task)

    async def take(self, variables: contextvars.Context, *, is_idle: bool) -> T | None:
        """Switch to *variables*, and return the next item. If *is_idle*, wait for `give` first."""
        # Trio enters the new context when it next runs this task, so both branches yield.
        self.task.context = variables
        if is_idle:
            self._is_parked = True
            await trio.lowlevel.wait_task_rescheduled(_keep_waiting)
        else:
            await trio.lowlevel.cancel_shielded_checkpoint()
        item, self._next_item = self._next_item, None
        return item


class WorkerPool(Generic[T]):
    """Runs `fn(item, worker)` in workers, which are tasks of *nursery* and are called *name*.

    Each call sees the context variables as they were when the pool was created. Call `close` before
    leaving *nursery*, also when that is cancelled.
    """

    def __init__(
        self, nursery: trio.Nursery, fn: Callable[[T, Worker[T]], Awaitable[None]], name: str
    ) -> None:
        self._nursery = nursery
        self._fn = fn
        self._name = name
        self._clean_variables = contextvars.copy_context()
        self._idle: list[Worker[T]] = []
        self._closed = False

    def start(self, item: T) -> None:
        if self._idle:
            self._idle.pop().give(item)
            return
        start_worker = partial(self._nursery.start_soon, self._work, item, name=self._name)
        self._clean_variables.run(start_worker)

    def give_back(self, worker: Worker[T]) -> None:
        """Offer *worker* for reuse. Its *fn* calls this, and then returns without a checkpoint."""
        # A cancellation cannot be undone, so a cancelled worker ends.
        if not (self._closed or is_cancelled(worker.task)):
            self._idle.append(worker)

    def close(self) -> None:
        """Let each worker end when its present item does."""
        self._closed = True
        while self._idle:
            self._idle.pop().give(None)

    async def _work(self, item: T | None) -> None:
        with trio.CancelScope() as scope:
            worker: Worker[T] = Worker(scope)
            while item is not None:
                await self._fn(item, worker)
                # An idle worker must not keep its last item in memory.
                del item
                # If *fn* has given the worker back, it is last in the list or taken already.
                is_idle = bool(self._idle) and self._idle[-1] is worker
                item = await worker.take(self._clean_variables.copy(), is_idle=is_idle)


def _keep_waiting(_: object) -> Abort:
    # This needs no deadline, because a cancellation of the pool's nursery leads to `close`.
    return Abort.FAILED

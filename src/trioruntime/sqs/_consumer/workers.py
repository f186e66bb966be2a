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
from trio.lowlevel import Abort, reschedule, wait_task_rescheduled

from ..._core.trio_threads import is_cancelled

T = TypeVar("T")


class Worker(Generic[T]):
    """A task that runs one item at a time, beginning with *first_item*. `run` sets `task`."""

    __slots__ = ("_is_parked", "_next_item", "cancel_scope", "task")

    def __init__(self, first_item: T) -> None:
        self.cancel_scope = trio.CancelScope()
        self._next_item: T | None = first_item
        self._is_parked = False

    def give(self, item: T | None) -> None:
        """Give the worker its next item, or None to end it."""
        self._next_item = item
        if self._is_parked:
            self._is_parked = False
            reschedule(self.task)

    async def run(
        self, fn: "Work[T]", idle: "list[Worker[T]]", clean_variables: contextvars.Context
    ) -> None:
        """Await *fn* for each item. While this worker is in *idle*, it waits for `give`."""
        task = self.task = trio.lowlevel.current_task()
        with self.cancel_scope:
            while (item := self._next_item) is not None:
                self._next_item = None
                await fn(item, self)
                # An idle worker must not keep its last item in memory.
                del item
                # Trio enters the new context when it next runs this task, so both branches yield.
                task.context = clean_variables.copy()
                # If *fn* has given the worker back, it is last in the list or taken already.
                if idle and idle[-1] is self:
                    self._is_parked = True
                    await wait_task_rescheduled(_keep_waiting)
                else:
                    await trio.lowlevel.cancel_shielded_checkpoint()


Work = Callable[[T, Worker[T]], Awaitable[None]]


class WorkerPool(Generic[T]):
    """Runs `fn(item, worker)` in workers, which are tasks of *nursery* and are called *name*.

    Each call sees the context variables as they were when the pool was created. Call `close` before
    leaving *nursery*, also when that is cancelled.
    """

    def __init__(self, nursery: trio.Nursery, fn: Work[T], name: str) -> None:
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
        run = partial(Worker(item).run, self._fn, self._idle, self._clean_variables)
        self._clean_variables.run(self._nursery.start_soon, run, name=self._name)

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


def _keep_waiting(_: object) -> Abort:
    # This needs no deadline, because a cancellation of the pool's nursery leads to `close`.
    return Abort.FAILED

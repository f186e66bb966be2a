"""The invoke stage: runs the handler, in a task and a context of its own for each message."""

import contextvars
import math
from collections.abc import Callable

import trio

from .._core.observations import Outcome, Stage
from ._leases import Lease, Phase
from ._line import Line
from ._message import DELETE, RELEASE, Message
from ._pipeline import Pipeline
from ._threads import Threads


class Invoker:
    """Runs up to `concurrency` handlers, and tells *free* of each slot that is no longer needed."""

    _nursery: trio.Nursery

    def __init__(self, pipeline: Pipeline, threads: Threads, free: Callable[[int], None]) -> None:
        self._pipeline = pipeline
        self._threads = threads
        self._free = free
        self._line = Line(pipeline.fifo)
        self._timeout = pipeline.options.handler_timeout or math.inf
        self._task_name = f"{pipeline.name} handler"
        # A handler that ends starts the next, which must not inherit its context variables.
        self._context = contextvars.copy_context()

    async def run(self, converted: trio.MemoryReceiveChannel[list[Lease]]) -> None:
        async with trio.open_nursery() as self._nursery:
            with converted:
                async for leases in converted:
                    self._free(self._line.add(leases))
                    self._context.run(self._start_handlers)
            # The last poll has ended, so none of ours can swallow what is released now.
            self._pipeline.leases.release_waiting()

    def _start_handlers(self) -> None:
        pipeline, ready = self._pipeline, self._line.ready
        while ready and pipeline.active < pipeline.options.concurrency:
            pipeline.active += 1
            self._nursery.start_soon(self._take_turn, ready.popleft(), name=self._task_name)

    async def _take_turn(self, lease: Lease) -> None:
        pipeline = self._pipeline
        try:
            if pipeline.stopping.is_set():
                return
            began = trio.current_time()
            if lease.expires_at <= began:  # It may be with another consumer by now.
                pipeline.leases.decide(lease, RELEASE)
            elif lease.error is not None:
                pipeline.failures.fail(lease, lease.error)
            else:
                await self._invoke(lease, began)
        finally:
            pipeline.active -= 1
        if not pipeline.stopping.is_set():
            self._pass_on_slot(lease)
            if self._line.ready:
                self._context.run(self._start_handlers)

    def _pass_on_slot(self, lease: Lease) -> None:
        if lease.verdict is not DELETE:
            for follower in self._line.break_up(lease):
                self._pipeline.leases.decide(follower, RELEASE)
        elif self._line.advance(lease):
            return
        self._free(1)

    async def _invoke(self, lease: Lease, began: float) -> None:
        pipeline, route = self._pipeline, lease.route
        argument = Message(lease) if route.wants_message else lease.body
        outcome = Outcome.CANCELLED
        failure: Exception | None = None
        lease.phase, lease.scope = Phase.RUNNING, trio.CancelScope(deadline=began + self._timeout)
        try:
            with lease.scope:
                if route.is_async:
                    await route.handler(argument)
                else:
                    await self._threads.run(route.handler, argument, [lease])
                outcome = Outcome.SUCCESS
            if outcome is Outcome.CANCELLED and trio.current_time() >= began + self._timeout:
                outcome = Outcome.TIMEOUT
                failure = TimeoutError(f"the handler_timeout of {self._timeout:g} s ran out")
        except Exception as error:
            outcome, failure = Outcome.FAILURE, error
        finally:
            if lease.phase is Phase.RUNNING:
                lease.phase = Phase.INTERRUPTED
            pipeline.observe(Stage.INVOKE, outcome, seconds=trio.current_time() - began)
        lease.phase = Phase.FINISHED
        if failure is not None:
            pipeline.failures.fail(lease, failure, outcome)
        else:  # A handler that was cancelled here had lost its lease.
            pipeline.leases.decide(lease, DELETE if outcome is Outcome.SUCCESS else RELEASE)

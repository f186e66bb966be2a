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

PASSING = (trio.Cancelled, KeyboardInterrupt, SystemExit, GeneratorExit)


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
        try:
            if lease.route.is_async:
                await self._invoke(lease)
            else:
                async with self._threads.limiter:
                    await self._invoke(lease)
        finally:
            self._pipeline.active -= 1
        if not self._pipeline.stopping.is_set():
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

    def _may_begin(self, lease: Lease, now: float) -> bool:
        pipeline = self._pipeline
        if pipeline.stopping.is_set():
            return False
        if lease.expires_at <= now:  # It may be with another consumer by now.
            pipeline.leases.decide(lease, RELEASE)
        elif lease.error is not None:
            pipeline.failures.fail(lease, lease.error)
        return lease.verdict is None

    async def _invoke(self, lease: Lease) -> None:
        route, began = lease.route, trio.current_time()
        if not self._may_begin(lease, began):
            return
        argument = Message(lease) if route.wants_message else lease.body
        outcome, failure = Outcome.CANCELLED, None
        lease.phase, lease.scope = Phase.RUNNING, trio.CancelScope(deadline=began + self._timeout)
        try:
            with lease.scope:
                if route.is_async:
                    await route.handler(argument)
                else:
                    await self._threads.run(route.handler, argument)
                outcome = Outcome.SUCCESS
        except BaseException as raised:  # noqa: ASYNC103 - a cancellation is in what passes
            passing, failure = _split(raised)
            if passing is not None:
                lease.phase = Phase.INTERRUPTED
                raise passing from passing.__cause__  # noqa: ASYNC104
        finally:
            self._conclude(lease, outcome, failure, trio.current_time() - began)

    def _conclude(
        self, lease: Lease, outcome: Outcome, failure: BaseException | None, seconds: float
    ) -> None:
        pipeline, interrupted = self._pipeline, lease.phase is Phase.INTERRUPTED
        if failure is not None:
            outcome = Outcome.FAILURE
        elif outcome is Outcome.CANCELLED and not interrupted and lease.timed_out:
            outcome = Outcome.TIMEOUT
            failure = TimeoutError(f"the handler_timeout of {self._timeout:g} s ran out")
        pipeline.observe(Stage.INVOKE, outcome, seconds=seconds)
        if failure is not None:
            pipeline.failures.fail(lease, failure, outcome)
        elif not interrupted:  # A handler that was cancelled here had lost its lease.
            pipeline.leases.decide(lease, DELETE if outcome is Outcome.SUCCESS else RELEASE)


def _split(raised: BaseException) -> tuple[BaseException | None, BaseException | None]:
    """Return the part of *raised* that must pass, and the part that is the handler's failure."""
    if isinstance(raised, BaseExceptionGroup):
        return raised.split(PASSING)
    return (raised, None) if isinstance(raised, PASSING) else (None, raised)

"""The invoke stage: runs the handler, in a task and a context of its own for each message."""

import contextvars
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import trio

from .._core.errors import split_failure
from .._core.logs import current_message_id
from .._core.observations import Outcome, Stage
from ._handlers import Route
from ._leases import Lease, Phase
from ._line import Line
from ._message import DELETE, RELEASE, Message
from ._middleware import call_through
from ._pipeline import Pipeline
from ._slots import Slots
from ._threads import Threads


class Invoker:
    """Runs up to `concurrency` handlers, and tells *free* of each slot that is no longer needed."""

    _slots: Slots[Lease]

    def __init__(self, pipeline: Pipeline, threads: Threads, free: Callable[[int], None]) -> None:
        self._pipeline = pipeline
        self._threads = threads
        self._free = free
        self._line = Line(pipeline.fifo)
        self._timeout = pipeline.options.handler_timeout
        self._middleware = pipeline.options.middleware
        # A handler that ends starts the next, which must not inherit its context variables.
        self._context = contextvars.copy_context()

    async def run(self, converted: trio.MemoryReceiveChannel[list[Lease]]) -> None:
        async with trio.open_nursery() as nursery:
            self._slots = Slots(nursery, self._take_turn, f"{self._pipeline.name} handler")
            self._pipeline.gate.on_open = self._carry_on
            with converted:
                async for leases in converted:
                    self._free(self._line.add(leases))
                    self._context.run(self._start_handlers)
            # The last poll has ended, so none of ours can swallow what is released now.
            self._pipeline.leases.release_waiting()
            self._slots.close()

    def _carry_on(self) -> None:
        self._context.run(self._start_handlers)
        self._free(0)

    def _start_handlers(self) -> None:
        pipeline, ready = self._pipeline, self._line.ready
        while ready and pipeline.active < pipeline.options.concurrency:
            if pipeline.stopping.is_set() or not pipeline.gate.is_open:
                return
            pipeline.active += 1
            self._slots.start(ready.popleft())

    async def _take_turn(self, lease: Lease, slot: trio.Nursery) -> None:
        try:
            if lease.route.is_async:
                await self._invoke(lease, slot.cancel_scope)
            else:
                async with self._threads.limiter:
                    await self._invoke(lease, slot.cancel_scope)
        finally:
            self._pipeline.active -= 1
            if lease.verdict is not None:  # Or else the work is ending.
                self._slots.give_back(slot)
                self._pass_on_slot(lease)

    def _pass_on_slot(self, lease: Lease) -> None:
        if lease.verdict is DELETE:
            self._free(0 if self._line.advance(lease) else 1)
        elif not self._pipeline.stopping.is_set():
            for follower in self._line.break_up(lease):
                self._pipeline.leases.decide(follower, RELEASE)
            self._free(1)
        if self._line.ready:
            self._context.run(self._start_handlers)

    def _may_begin(self, lease: Lease, now: float) -> bool:
        pipeline = self._pipeline
        if pipeline.stopping.is_set():
            return False
        if lease.expires_at <= now:  # It may be with another consumer by now.
            pipeline.leases.decide(lease, RELEASE)
        elif lease.error is not None:
            pipeline.failures.fail(lease, lease.error)
        return lease.verdict is None

    async def _invoke(self, lease: Lease, scope: trio.CancelScope) -> None:
        route, began = lease.route, self._pipeline.now()
        if not self._may_begin(lease, began):
            return
        current_message_id.set(lease.received.message_id)
        outcome, failure = Outcome.CANCELLED, None
        lease.phase, lease.scope = Phase.RUNNING, scope
        if self._timeout:
            scope.deadline = began + self._timeout
        try:
            if self._middleware:
                await call_through(self._middleware, partial(self._handle, route), Message(lease))
            elif route.is_async:
                await route.handler(Message(lease) if route.wants_message else lease.body)
            else:
                await self._handle(route, Message(lease))
            outcome = Outcome.SUCCESS
        except BaseException as raised:  # noqa: ASYNC103 - a cancellation is in what passes
            passing, failure = split_failure(raised)
            if passing is not None:
                raise passing from passing.__cause__  # noqa: ASYNC104
        finally:
            self._conclude(lease, outcome, failure, began)
            if self._timeout:
                scope.deadline = math.inf

    async def _handle(self, route: Route, message: Message[Any]) -> None:
        argument = message if route.wants_message else message.body
        await (
            route.handler(argument)
            if route.is_async
            else self._threads.run(route.handler, argument)
        )

    def _conclude(
        self, lease: Lease, outcome: Outcome, failure: BaseException | None, began: float
    ) -> None:
        pipeline, now = self._pipeline, self._pipeline.now()
        if outcome is Outcome.SUCCESS:
            pipeline.leases.decide(lease, DELETE)
        elif failure is not None:
            outcome = Outcome.FAILURE
            pipeline.failures.fail(lease, failure)
        elif self._timeout and now >= began + self._timeout:
            outcome, text = Outcome.TIMEOUT, f"the handler_timeout of {self._timeout:g} s ran out"
            pipeline.failures.fail(lease, TimeoutError(text), outcome)
        elif lease.phase is Phase.OUSTED:
            pipeline.leases.decide(lease, RELEASE)
        else:
            lease.phase = Phase.INTERRUPTED
        pipeline.observe(Stage.INVOKE, outcome, seconds=now - began)

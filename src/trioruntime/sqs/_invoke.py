"""The invoke stage: runs the handler, in a task and a context of its own for each turn."""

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

Turn = list[Lease]


class Invoker:
    """Runs up to `concurrency` handlers, and tells *free* of each slot that is no longer needed.

    A turn is the messages of one call: here, a single one.
    """

    _slots: Slots[Turn]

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
            self._pipeline.gate.on_open = lambda: self._carry_on(self._line.purge())
            await self._line_up(converted)
            # The last poll has ended, so none of ours can swallow what is released now.
            self._pipeline.leases.release_waiting()
            self._slots.close()

    async def _line_up(self, converted: trio.MemoryReceiveChannel[list[Lease]]) -> None:
        async for leases in converted:
            self._carry_on(self._line.add(leases))

    def _carry_on(self, slots: int) -> None:
        self._free(slots)
        if self._line.ready:
            self._context.run(self._start_handlers)

    def _start_handlers(self) -> None:
        pipeline, ready = self._pipeline, self._line.ready
        if pipeline.gate.is_open and not pipeline.stopping.is_set():
            while ready and pipeline.active < pipeline.options.concurrency:
                pipeline.active += 1
                self._slots.start([ready.popleft()])

    async def _take_turn(self, turn: Turn, slot: trio.Nursery) -> None:
        try:
            if turn[0].needs_thread:
                async with self._threads.limiter:
                    await self._invoke(turn, slot.cancel_scope)
            else:
                await self._invoke(turn, slot.cancel_scope)
        finally:
            self._pipeline.active -= 1
            self._slots.give_back(slot)
            self._pass_on(turn)

    def _pass_on(self, turn: Turn) -> None:
        [lease] = turn
        if lease.verdict is None:  # The work is ending.
            return
        if self._pipeline.fifo:
            self._carry_on(self._let_group_go_on(lease, succeeded=lease.verdict is DELETE))
        else:
            self._carry_on(1)

    def _let_group_go_on(self, last: Lease, *, succeeded: bool) -> int:
        """Give *last*'s slot to the message behind it, and return how many slots that frees."""
        if succeeded:
            return 0 if self._line.advance(last) else 1
        if not self._pipeline.stopping.is_set():
            for follower in self._line.break_up(last):
                self._pipeline.leases.decide(follower, RELEASE)
        return 1

    def _admit(self, turn: Turn, now: float) -> Turn:
        """Return the messages of *turn* that the handler is to get."""
        stopping = self._pipeline.stopping.is_set()
        return turn if not stopping and self._may_begin(turn[0], now) else []

    def _may_begin(self, lease: Lease, now: float) -> bool:
        if lease.expires_at <= now:  # It may be with another consumer by now.
            self._pipeline.leases.decide(lease, RELEASE)
        elif lease.error is not None and lease.verdict is None:
            self._pipeline.failures.fail_to_decode(lease, lease.error)
        return lease.verdict is None

    async def _invoke(self, turn: Turn, scope: trio.CancelScope) -> None:
        began = self._pipeline.now()
        if not (turn := self._admit(turn, began)):
            return
        for lease in turn:
            lease.phase, lease.scope = Phase.RUNNING, scope
        if self._timeout:
            scope.deadline = began + self._timeout
        outcome, failure = Outcome.CANCELLED, None
        try:
            await self._call(turn)
            outcome = Outcome.SUCCESS
        except BaseException as raised:  # noqa: ASYNC103 - a cancellation is in what passes
            passing, failure = split_failure(raised)
            if passing is not None:
                raise passing from passing.__cause__  # noqa: ASYNC104
        finally:
            self._conclude(turn, outcome, failure, began)
            if self._timeout:
                scope.deadline = math.inf

    def _call(self, turn: Turn) -> Any:
        [lease] = turn
        route = lease.route
        current_message_id.set(lease.received.message_id)
        if route.is_async and not self._middleware:
            return route.handler(Message(lease) if route.wants_message else lease.body)
        return call_through(self._middleware, partial(self._handle, route), Message(lease))

    async def _handle(self, route: Route, given: Any) -> None:
        if route.is_async:
            await route.handler(route.argument(given))
        else:
            await self._threads.run(route.handler, route.argument(given))

    def _conclude(
        self, turn: Turn, outcome: Outcome, failure: BaseException | None, began: float
    ) -> None:
        pipeline, now = self._pipeline, self._pipeline.now()
        if outcome is Outcome.SUCCESS:
            self._acknowledge(turn)
        elif failure is not None:
            outcome = Outcome.FAILURE
            pipeline.failures.fail(turn, failure)
        elif self._timeout and now >= began + self._timeout:
            outcome, text = Outcome.TIMEOUT, f"the handler_timeout of {self._timeout:g} s ran out"
            pipeline.failures.fail(turn, TimeoutError(text), outcome)
        else:
            pipeline.failures.interrupt(turn)
        pipeline.observe(Stage.INVOKE, outcome, seconds=now - began, count=len(turn))

    def _acknowledge(self, turn: Turn) -> None:
        self._pipeline.leases.decide(turn[0], DELETE)

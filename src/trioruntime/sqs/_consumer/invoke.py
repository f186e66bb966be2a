"""The invoke stage, which calls the handler, each time with a context of its own."""

import math
from functools import partial
from typing import Any

import trio

from ... import Outcome, Stage
from ..._core.context import current_message_id
from ..._core.handler_threads import HandlerThreads
from ..._core.unawaited import WatchedCall, raise_if_await_forgotten, unstarted_calls
from ...lowlevel import get_logger, split_failure
from .._handlers.routes import Route, call_through
from .._message import DELETE, RELEASE, Message
from .backlog import Backlog
from .capacity import ConsumerCapacity
from .collector import raised_gc_threshold
from .context import ConsumerContext
from .describe import describe_handler
from .failures import FailurePolicy
from .intake import Intake
from .leases import Lease, LeaseTable
from .load import PayloadLoader
from .workers import Worker, WorkerPool

logger = get_logger("trioruntime")

# The messages of one call of the handler. Only a `BatchInvoker` puts more than one in it.
HandlerBatch = list[Lease]
HandlerWorker = Worker[HandlerBatch]


class Invoker:
    """Runs up to `concurrency` handlers, and releases each slot that is no longer needed.

    No task waits to dispatch messages. Handlers are started by whichever task makes that possible:
    the one that adds to the backlog, ends a handler, or opens the intake.
    """

    _workers: WorkerPool[HandlerBatch]

    def __init__(
        self,
        context: ConsumerContext,
        *,
        leases: LeaseTable,
        capacity: ConsumerCapacity,
        intake: Intake,
        failures: FailurePolicy,
        threads: HandlerThreads,
        loader: PayloadLoader | None,
        stopping: trio.Event,
    ) -> None:
        self._context = context
        self._leases = leases
        self._capacity = capacity
        self._intake = intake
        self._failures = failures
        self._threads = threads
        self._loader = loader
        self._stopping = stopping
        self._fifo = context.queue.address.fifo
        self._backlog = Backlog(self._fifo)
        self._timeout = context.options.handler_timeout
        self._middleware = context.options.middleware or ()
        # The messages of each running handler, and when it began. The oldest comes first.
        self._running: dict[HandlerWorker, tuple[HandlerBatch, float]] = {}

    async def run(self, converted: trio.MemoryReceiveChannel[list[Lease]]) -> None:
        """Handle messages until *converted* ends, and then wait for the running handlers."""
        concurrency = self._context.options.concurrency
        with raised_gc_threshold(concurrency), self._intake.on_open(self._on_intake_open):
            async with trio.open_nursery() as nursery:
                self._workers = WorkerPool(
                    nursery, self._run_batch, f"{self._context.name} handler"
                )
                try:
                    with self._capacity.taking_offers(self._start_handlers):
                        await self._fill_backlog(converted)
                    # The channel closes only after the last poll has ended. So none of this
                    # consumer's polls can receive the messages that are released now.
                    self._leases.release_waiting()
                finally:
                    self._workers.close()

    def describe_handlers(self) -> list[str]:
        """Return a line for each running handler, oldest first."""
        now = self._context.now()
        return [
            describe_handler(batch, now - began, worker.task, self._threads)
            for worker, (batch, began) in self._running.items()
        ]

    async def _fill_backlog(self, converted: trio.MemoryReceiveChannel[list[Lease]]) -> None:
        async for leases in converted:
            unneeded_slots = self._backlog.add(leases)
            self._release_and_dispatch(unneeded_slots)
            # An idle consumer must not keep its last receive in memory.
            del leases

    def _on_intake_open(self) -> None:
        freed_slots = self._backlog.drop_released()
        self._release_and_dispatch(freed_slots)

    def _release_and_dispatch(self, slots: int) -> None:
        self._capacity.release(slots)
        if self._backlog.ready:
            self._start_handlers()

    def _start_handlers(self) -> None:
        if self._intake.is_open and not self._stopping.is_set():
            backlog = self._backlog
            while backlog.ready and self._capacity.try_begin():
                self._workers.start([backlog.take_one()])

    async def _run_batch(self, batch: HandlerBatch, worker: HandlerWorker) -> None:
        """Make one call of the handler, in the task of *worker*."""
        try:
            if self._loader is not None and any(lease.payload for lease in batch):
                # Like the wait for a thread, the fetch does not count towards the timeout.
                with self._capacity.waiting_to_begin():
                    await self._loader.load(batch)
            if (limiter := self._threads.limiter) is not None and batch[0].needs_thread:
                # The wait for a thread comes first. It then does not count towards the handler's
                # timeout, and a message that is still waiting at the stop can be released.
                with self._capacity.waiting_to_begin():
                    await limiter.acquire()
                try:
                    await self._invoke(batch, worker)
                finally:
                    limiter.release()
            else:
                await self._invoke(batch, worker)
            self._workers.give_back(worker)
        finally:
            if self._loader is not None:
                for lease in batch:
                    lease.drop_payload()
            # This comes before the slots are freed, which starts the next handler.
            self._capacity.end()
            self._free_slots(batch)
            # This comes last, so that the next message of a FIFO group can compete for the slot.
            self._capacity.pass_on()

    def _free_slots(self, batch: HandlerBatch) -> None:
        [lease] = batch
        if lease.verdict is None:
            # This happens only when `work` is ending. `decide_remaining` gives the verdict, and
            # `ConsumerCapacity.reset` frees the slot if `work` restarts.
            return
        if self._fifo:
            freed_slots = self._continue_group(lease, succeeded=lease.verdict is DELETE)
        else:
            freed_slots = 1
        self._release_and_dispatch(freed_slots)

    def _continue_group(self, last: Lease, *, succeeded: bool) -> int:
        """Move a FIFO group on past *last*, and return the number of slots that this frees."""
        if succeeded:
            # A follower takes over the slot of *last*.
            has_follower = self._backlog.advance_group(last)
            return 0 if has_follower else 1
        # *last* will be delivered again, and its followers must not run before it. During a stop
        # they are left for `run` to release, because a poll that is still open could receive them.
        if not self._stopping.is_set():
            for follower in self._backlog.drop_group(last):
                self._leases.decide(follower, RELEASE)
        return 1

    def _select_runnable(self, batch: HandlerBatch, now: float) -> HandlerBatch:
        """Return the messages of *batch* that the handler is to get."""
        # The stop may have begun since this worker was woken, or during a fetch or a wait.
        if not self._stopping.is_set() and self._check_runnable(batch[0], now):
            return batch
        return []

    def _check_runnable(self, lease: Lease, now: float) -> bool:
        """Say whether the handler may get *lease*. If it may not, the lease has a verdict now."""
        if lease.expires_at <= now:
            # The lease ran out while it waited, so another consumer may have the message by now.
            self._leases.decide(lease, RELEASE)
        elif lease.error is not None and lease.verdict is None:
            self._failures.fail_to_decode(lease, lease.error)
        return lease.verdict is None

    async def _invoke(self, batch: HandlerBatch, worker: HandlerWorker) -> None:
        began = self._context.now()
        batch = self._select_runnable(batch, began)
        if not batch:
            return
        scope = worker.cancel_scope
        for lease in batch:
            lease.begin(scope)
        if self._timeout:
            scope.deadline = began + self._timeout
        outcome = Outcome.CANCELLED  # It stays so unless the handler succeeds or fails.
        failure = None
        self._running[worker] = (batch, began)
        sends: set[WatchedCall] = set()
        unstarted_calls.set(sends)
        try:
            await self._call_handler(batch)
            if sends:
                raise_if_await_forgotten()
            if not (worker.cancellations.raised and self._was_cut_short(batch, worker)):
                outcome = Outcome.SUCCESS
        except BaseException as raised:  # noqa: ASYNC103 - a cancellation is raised again below
            # An exception group may hold both the handler's own failure and a cancellation.
            to_propagate, failure = split_failure(raised)
            if to_propagate is not None:
                raise to_propagate from to_propagate.__cause__  # noqa: ASYNC104
        finally:
            del self._running[worker]
            self._record_result(batch, outcome, failure, began)
            # An error's traceback refers to this frame. The cycle would keep the message in memory.
            failure = to_propagate = None
            if self._timeout:
                # The scope is reused, and this deadline must not cancel the next handler.
                scope.deadline = math.inf

    def _was_cut_short(self, batch: HandlerBatch, worker: HandlerWorker) -> bool:
        """Say whether a handler returned by swallowing its cancellation, and gave no verdict."""
        undecided = [lease.received.message_id for lease in batch if lease.verdict is None]
        if not (undecided and worker.cancellations.was_swallowed()):
            return False
        text = "%s: the handler caught its cancellation and returned, so message %s is not deleted"
        logger.warning(text, self._context.name, ", ".join(undecided))
        return True

    def _call_handler(self, batch: HandlerBatch) -> Any:
        """Return the awaitable that runs the middleware and the handler."""
        [lease] = batch
        route = lease.route
        current_message_id.set(lease.received.message_id)
        if self._middleware:
            return call_through(self._middleware, partial(self._call_route, route), Message(lease))
        # This is the common case, so the handler is called with no coroutine in between.
        argument = Message(lease) if route.wants_message else lease.body
        if route.is_async:
            return route.handler(argument)
        return self._threads.run(route.handler, argument)

    async def _call_route(self, route: Route, given: Any) -> None:
        """Call the handler with the message or list that the innermost middleware has *given*."""
        if route.is_async:
            await route.handler(route.argument(given))
        else:
            await self._threads.run(route.handler, route.argument(given))
        # Middleware must see this failure too, because it may record the message as handled.
        raise_if_await_forgotten()

    def _record_result(
        self, batch: HandlerBatch, outcome: Outcome, failure: BaseException | None, began: float
    ) -> None:
        now = self._context.now()
        if outcome is Outcome.SUCCESS:
            self._acknowledge(batch)
        elif failure is not None:
            outcome = Outcome.FAILURE
            self._failures.fail(batch, failure)
        elif self._timeout and now >= began + self._timeout:
            outcome = Outcome.TIMEOUT
            error = TimeoutError(f"the handler_timeout of {self._timeout:g} s ran out")
            self._failures.fail(batch, error, outcome)
        else:
            self._failures.interrupt(batch)
        self._context.observe(Stage.INVOKE, outcome, seconds=now - began, count=len(batch))

    def _acknowledge(self, batch: HandlerBatch) -> None:
        self._leases.decide(batch[0], DELETE)
        batch[0].drop_large_body()

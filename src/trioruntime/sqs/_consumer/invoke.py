"""The invoke stage, which decides when a call of the handler begins, and applies its verdicts."""

import math
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

import trio

from ..._core.collector import raised_gc_threshold
from ..._core.outages import unavailable_component
from ..._core.reporting import Reporter, reporting
from ..._messaging.message import Verdict
from ...lowlevel import Notifier
from .admission import Admission
from .backlog import Backlog
from .call import Call, Caller, Run
from .capacity import Slots
from .content import Decoded, Deferred
from .describe import describe_handler
from .lease import Lease
from .parts import ConsumerParts
from .quarantine import QuarantineGate
from .redaction import related_errors
from .reports import work_on
from .sharing import STAND_BACK_TIME, Sharing
from .threads import HandlerThreads
from .verdicts import SUCCESS, Cause, Ending
from .workers import Worker, WorkerPool

# A message fails once it has met this many outages, since it may be what causes them.
MAX_OUTAGES = 5


class Invoker:
    """Starts a call when a batch is due and every gate lets it begin.

    A batch is due when it is full, when it has waited for `batch_wait`, or at the stop. No task
    waits to dispatch messages. Calls are started by whichever task makes that possible: the one
    that adds to the backlog, ends a handler, or opens a gate.
    """

    _nursery: trio.Nursery
    _workers: WorkerPool[Call]

    def __init__(
        self,
        parts: ConsumerParts,
        slots: Slots,
        threads: HandlerThreads,
        convert: Callable[[list[Lease]], None],
        stopping: trio.Event,
    ) -> None:
        context = self._context = parts.context
        self._parts = parts
        self._gates = parts.gates
        self._failures = parts.failures
        self._threads = threads
        self._stopping = stopping
        self._fifo = context.queue.address.fifo
        self._batching = context.options.batching
        self._quarantine = QuarantineGate(parts)
        self._backlog = Backlog(
            parts,
            slots,
            may_give_back=lambda: self._polls_have_ended or not stopping.is_set(),
            on_suspect=self._quarantine.notice_suspect,
        )
        self._caller = Caller(context, self._backlog, parts.failures, threads, stopping)
        self._run: Run = self._caller.run
        self._admission = None
        if parts.limiter is not None:
            self._admission = Admission(
                parts, parts.limiter, self._backlog, self._caller, stopping, convert, self.dispatch
            )
            self._run = self._admission.run
        self._sharing = None
        if capacity := context.options.capacity:
            self._sharing = Sharing(capacity, context.options, slots, context.now)
        self._is_open = False
        self._polls_have_ended = False
        # Its deadline is the next time at which a message may become due.
        self._timer = trio.CancelScope()
        self._due_at = math.inf
        self._on_progress = Notifier()

    @property
    def waiting(self) -> int:
        """How many calls wait for their payloads or for a thread."""
        return len(self._caller.waiting)

    def screen(self, leases: list[Lease]) -> list[Lease]:
        """Count the earlier tries of a receive's messages, and return those that are to be kept."""
        tries = self._parts.tries
        for lease in tries.count(leases):
            # A lease that has run out may be another consumer's by now.
            if lease.expires_at > self._context.now() and (copy := tries.replacement_for(lease)):
                self._parts.leases.decide(lease, copy)
                self._quarantine.notice_copy(lease)
                leases.remove(lease)
            elif lease.strikes is not None:
                self._quarantine.notice_suspect()
                self._quarantine.spare_followers(lease, leases)
        return leases

    async def run(self, converted: trio.MemoryReceiveChannel[list[Lease]]) -> None:
        """Handle messages until *converted* ends, and then wait for the running handlers."""
        with ExitStack() as stack:
            stack.enter_context(raised_gc_threshold(self._context.options.concurrency))
            stack.enter_context(self._gates.adding(self._quarantine))
            if self._sharing is not None:
                stack.enter_context(self._gates.adding(self._sharing, last=True))
                stack.enter_context(self._sharing.taking_offers())
            stack.enter_context(self._gates.watching(self.dispatch))
            self._parts.leases.follow_forwards(self._on_forwarded)
            async with trio.open_nursery() as self._nursery:
                name = f"{self._context.name} handler"
                self._workers = WorkerPool(self._nursery, self._begin_call, name)
                self._is_open = True
                try:
                    await self._serve(converted)
                finally:
                    self._is_open = False
                    self._workers.close()

    def stop(self) -> None:
        """Cancel the waits, and start the batches that the stop is to start."""
        self._caller.cancel_waits(every=False)
        if self._is_open and self._batching.starts_at_stop:
            self._start_calls(is_final=True)

    def dispatch(self) -> None:
        """Start the calls that are due, or give back the messages that are not to run here."""
        if not self._is_open:
            return
        if self._polls_have_ended:
            # What remains would be dead-lettered if it went back, so it runs during the drain.
            self._backlog.give_back(keep=self._parts.tries.cannot_go_back)
            self._start_calls(is_final=True)
            self._on_progress.notify()
        elif not self._gates.allow_polls and self._is_making_way():
            self._make_way()
        elif not self._stopping.is_set():
            self._start_calls(is_final=False)

    def stalled_for(self) -> float:
        """Return for how long every handler's slot has been held, with no handler beginning."""
        concurrency = self._parts.concurrency
        since = math.inf
        if concurrency.active >= concurrency.limit:
            since = self._caller.progress_at
        elif concurrency.active and self._sharing is not None:
            since = self._sharing.stalled_since
        return max(0, self._context.now() - since)

    def describe_handlers(self) -> list[str]:
        """Return a line for each running handler, oldest first."""
        now = self._context.now()
        return [
            describe_handler(call.running, now - call.began, task, self._threads)
            for task, call in self._caller.running.items()
            if call not in self._caller.waiting
        ]

    async def _serve(self, converted: trio.MemoryReceiveChannel[list[Lease]]) -> None:
        async with trio.open_nursery() as helpers:
            helpers.start_soon(self._run_timer)
            helpers.start_soon(self._quarantine.run, self._backlog, self._last_began)
            if self._admission is not None:
                helpers.start_soon(self._admission.serve)
            async for leases in converted:
                if self._admission is not None:
                    self._admission.give_tickets(leases)
                self._backlog.add(leases)
                # An idle consumer must not keep its last receive in memory.
                del leases
                self.dispatch()
            # The channel closes only after the last poll has ended. So none of this consumer's
            # polls can receive the messages that are given back from now on.
            self._polls_have_ended = True
            # What cannot go back must run now, even during a pause.
            self._parts.pause.set(paused=False)
            self.dispatch()
            await self._on_progress.wait_until(self._is_drained)
            helpers.cancel_scope.cancel()

    def _is_drained(self) -> bool:
        has_work = self._parts.concurrency.active or self._backlog.lines.count
        if has_work or self._quarantine.has_runnable_suspect:
            return False
        return not any(map(self._parts.tries.cannot_go_back, self._backlog.behind_rejected()))

    async def _run_timer(self) -> None:
        while True:
            with self._timer:
                await trio.sleep_forever()
            # This is a checkpoint only if the whole stage has been cancelled.
            await trio.lowlevel.checkpoint_if_cancelled()
            self._timer, self._due_at = trio.CancelScope(), math.inf
            self._backlog.wake_due()
            self._wake_at(self._backlog.next_due_at)
            self.dispatch()

    def _wake_at(self, due_at: float) -> None:
        if due_at < self._due_at:
            self._due_at = self._timer.deadline = due_at

    def _last_began(self) -> float:
        return self._caller.progress_at if self._parts.concurrency.active else -math.inf

    def _start_calls(self, *, is_final: bool) -> None:
        backlog, size = self._backlog, self._batching.size
        while backlog.ready:
            first = backlog.ready[0]
            if size > 1 and not (is_final or first.max_batch or backlog.can_fill(size)):
                due_at = first.received_at + self._batching.wait
                if due_at > self._context.now():
                    self._wake_at(due_at)
                    return
            permit = self._gates.try_enter(first)
            if permit is None:
                # No timer is needed for the batch, because the gate wakes this stage.
                if self._sharing is not None and not is_final:
                    self._limit_shared_wait(self._sharing, first)
                return
            runs_in_drain = is_final or self._batching.starts_at_stop
            call = Call(backlog.take(size), permit, runs_in_drain, self._polls_have_ended)
            self._workers.start(call)

    def _limit_shared_wait(self, sharing: Sharing, oldest: Lease) -> None:
        gives_up_at = sharing.gives_up_at(oldest)
        if gives_up_at > self._context.now():
            self._wake_at(gives_up_at)
        else:
            sharing.stand_back()

    def _is_making_way(self) -> bool:
        """Say whether the messages that wait are to go to other replicas."""
        is_standing_back = self._sharing is not None and not self._sharing.allows_polls
        return is_standing_back or not self._parts.pause.allows_polls

    def _make_way(self) -> None:
        # An open poll would receive the messages again. The end of each poll calls `dispatch`.
        if self._parts.polls.open:
            if not self._stopping.is_set():
                self._start_calls(is_final=False)
            return
        tries, sharing = self._parts.tries, self._sharing
        if not self._parts.pause.allows_polls:
            self._caller.cancel_waits(every=True)
            self._backlog.give_back(keep=tries.cannot_go_back)
        if sharing is None or sharing.allows_polls:
            return
        if sharing.comes_back_at == math.inf:
            self._backlog.give_back(keep=lambda lease: not tries.can_spare_a_receive(lease))
            sharing.come_back_at(self._context.now() + STAND_BACK_TIME)
        if sharing.comes_back_at <= self._context.now():
            sharing.come_back()
        else:
            self._wake_at(sharing.comes_back_at)

    def _begin_call(self, call: Call, worker: Worker[Call]) -> Awaitable[None]:
        if reporting.reporter is None:
            return self._run_call(call, worker)
        return self._run_isolated(reporting.reporter, call, worker)

    async def _run_isolated(self, reporter: Reporter, call: Call, worker: Worker[Call]) -> None:
        with reporter.isolating(work_on(self._context, call.batch)):
            await self._run_call(call, worker)

    async def _run_call(self, call: Call, worker: Worker[Call]) -> None:
        """Make one call of the handler, in the task of *worker*."""
        try:
            for lease in call.batch:
                if type(lease.content) is not Decoded and isinstance(lease.content, Deferred):
                    await self._caller.prepare(call)
                    break
            if self._threads.limiter is None:
                await self._run(call, worker.task, worker.cancel_scope)
            else:
                await self._caller.run_with_limiter(
                    self._run, call, worker.task, worker.cancel_scope
                )
            self._workers.give_back(worker)
        finally:
            for ending in call.endings.values():
                if ending is not SUCCESS and ending.cause is Cause.FAILURE:
                    # The error's traceback may refer to this frame, which would make a cycle.
                    del ending
                    self._conclude_failed(call)
                    break
            else:
                self._conclude(call)

    def _conclude_failed(self, call: Call) -> None:
        """Find out whether an outage has caused the failures of *call*, and then conclude it."""
        requirements = self._parts.requirements
        is_unknown = False
        for lease, ending in call.endings.items():
            if ending.cause is not Cause.FAILURE:
                continue
            component = unavailable_component(related_errors(ending.error))
            requirements.recheck(component)
            if component is not None:
                call.endings[lease] = self._as_outage(lease, ending)
            else:
                is_unknown = bool(self._context.options.requires)
        # The answer matters only if a failure brings the message closer to a dead-letter queue.
        if is_unknown and self._parts.tries.limit < math.inf and not self._stopping.is_set():
            self._nursery.start_soon(self._conclude_after_check, call)
        else:
            self._conclude(call)

    async def _conclude_after_check(self, call: Call) -> None:
        is_outage = True  # It stays so if this task is cancelled.
        try:
            is_outage = await self._parts.requirements.finds_outage()
        finally:
            for lease, ending in call.endings.items():
                if is_outage and ending.cause is Cause.FAILURE:
                    call.endings[lease] = self._as_outage(lease, ending)
            self._conclude(call)

    def _as_outage(self, lease: Lease, ending: Ending) -> Ending:
        if lease.outages >= MAX_OUTAGES or lease.saw_stopping:
            return ending
        return Ending(Cause.OUTAGE, ending.error, ending.returned)

    def _conclude(self, call: Call) -> None:
        """Apply the verdicts of *call*, and pass on its slots and its permit."""
        verdicts: dict[Lease, Verdict] = {}
        for lease, ending in call.endings.items():
            verdicts[lease] = self._failures.verdict(lease, ending)
        # An error's traceback refers to the call. The cycle would keep its messages in memory.
        call.endings.clear()
        for gate in call.permit:
            gate.leave()
        self._backlog.finish(call.batch, verdicts)
        if self._fifo:
            if call.began < math.inf:
                self._parts.tries.handler_took(self._context.now() - call.began)
            self._wake_at(self._backlog.next_due_at)
        if self._backlog.ready or not self._gates.allow_polls or self._polls_have_ended:
            self.dispatch()
        if self._sharing is not None:
            # This comes last, so that the next message of a FIFO group can compete for the slot.
            self._sharing.pass_on()

    def _on_forwarded(self, lease: Lease) -> None:
        self._backlog.forwarded(lease)
        self.dispatch()

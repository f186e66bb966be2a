"""The invoke stage of a `BatchConsumer`, which gives the handler many messages in each call."""

import math
from functools import partial
from typing import Any

import trio

from .._handlers.routes import call_through
from .._message import DELETE, RELEASE, Message
from .invoke import HandlerBatch, Invoker
from .leases import Lease


class BatchInvoker(Invoker):
    """Starts a batch when it is full, when it has waited for `batch_wait`, or at the stop.

    On a FIFO queue a batch may hold several consecutive messages of a group, and a group is in
    only one batch at a time.
    """

    # Its deadline is the time at which the oldest ready message has waited for `batch_wait`.
    _timer: trio.CancelScope

    async def _fill_backlog(self, converted: trio.MemoryReceiveChannel[list[Lease]]) -> None:
        self._timer = trio.CancelScope()
        # This nursery waits for the timer's task. So the last batches have been started before
        # `run` releases the waiting messages and closes the worker pool.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._run_timer)
            await super()._fill_backlog(converted)

    async def _run_timer(self) -> None:
        """Start a part-filled batch when it has waited long enough, and at the stop."""
        while not self._stopping.is_set():
            with self._timer:
                await self._stopping.wait()
            self._timer = trio.CancelScope()
            self._start_handlers(final=self._stopping.is_set())

    def _start_handlers(self, *, final: bool = False) -> None:
        """Start the batches that are due. Once stopping, only the *final* call starts any."""
        if not self._intake.is_open or (self._stopping.is_set() and not final):
            return
        backlog = self._backlog
        options = self._context.options
        next_due_at = math.inf
        while backlog.ready:
            due_at = backlog.ready[0].received_at + options.batching.wait
            is_due = (
                final or due_at <= self._context.now() or backlog.can_fill(options.batching.size)
            )
            if not is_due:
                next_due_at = due_at
                break
            if not self._capacity.try_begin():
                # No timer is needed, because the next handler that ends calls this method again.
                break
            batch = backlog.take(options.batching.size)
            for lease in batch:
                lease.claim()
            self._workers.start(batch)
        self._timer.deadline = next_due_at

    def _select_runnable(self, batch: HandlerBatch, now: float) -> HandlerBatch:
        # Unlike a single message, a batch runs even if the stop has begun. The final batches are
        # started by the stop itself.
        runnable: HandlerBatch = []
        # These FIFO groups have a message that will be delivered again. Their later messages must
        # not run before it.
        failed_groups: set[str | None] = set()
        for lease in batch:
            if lease.group in failed_groups:
                self._leases.decide(lease, RELEASE)
            elif self._loader is not None and self._lacks_payload(lease, runnable):
                if self._fifo:
                    failed_groups.add(lease.group)
            elif self._check_runnable(lease, now):
                runnable.append(lease)
            elif self._fifo and lease.verdict is not DELETE:
                failed_groups.add(lease.group)
        return runnable

    def _lacks_payload(self, lease: Lease, earlier: HandlerBatch) -> bool:
        """Say whether *lease* has no payload to handle, and is to be released without failing."""
        if lease.awaits_payload:
            # Unless it has a verdict, the stop cancelled its fetch. It is released once the last
            # poll has ended, because an open poll could receive it again.
            return True
        failed = self._fifo and lease.error is not None
        if failed and any(each.group == lease.group for each in earlier):
            # It must not fail until the *earlier* messages of its group have been handled. The
            # backlog holds back such a message, but this one was taken before its error was known.
            self._leases.decide(lease, RELEASE)
            return True
        return False

    def _call_handler(self, batch: HandlerBatch) -> Any:
        messages: list[Message[Any]] = [Message(lease) for lease in batch]
        return call_through(self._middleware, partial(self._call_route, batch[0].route), messages)

    def _acknowledge(self, batch: HandlerBatch) -> None:
        # If the handler retried or rejected a message of a FIFO group, the later messages of that
        # group are released and not deleted. They are then delivered again after it, in order.
        failed_groups: set[str | None] = set()
        for lease in batch:
            self._leases.decide(lease, RELEASE if lease.group in failed_groups else DELETE)
            lease.drop_large_body()
            if self._fifo and lease.verdict is not DELETE:
                failed_groups.add(lease.group)

    def _free_slots(self, batch: HandlerBatch) -> None:
        if any(lease.verdict is None for lease in batch):
            # This happens only when `work` is ending, as in `Invoker._free_slots`.
            return
        if not self._fifo:
            self._release_and_dispatch(len(batch))
            return
        # All the messages of one group share one slot.
        failed_groups = {lease.group for lease in batch if lease.verdict is not DELETE}
        last_of_group = {lease.group: lease for lease in batch}
        freed_slots = 0
        for group, last in last_of_group.items():
            freed_slots += self._continue_group(last, succeeded=group not in failed_groups)
        self._release_and_dispatch(freed_slots)

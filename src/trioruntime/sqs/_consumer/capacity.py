"""The counts that limit a consumer's polls and handlers. No I/O happens here."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ... import Outcome
from ..._core.capacity import Share
from ...aws import AwsError
from ...lowlevel import Notifier
from .options import Options


class ConsumerCapacity:
    """Counts the free slots, which limit receiving, and the running handlers.

    A slot is room for one message that is running or ready to run. A poll reserves slots before it
    asks, and releases those that stay empty. The invoke stage releases the others.

    A consumer that shares a `Capacity` needs messages at hand when one of its slots comes free, or
    that would go to another. So its running messages do not count against its own slots.

    Args:
        gates: A handler begins only if each returns true. The list may change later.

    Attributes:
        free: The number of slots that neither a poll nor a message holds.
        active: The number of handlers that are running, or waiting for a payload or a thread.
        waiting: How many of those are waiting.
    """

    def __init__(
        self, options: Options, *, gates: Sequence[Callable[[], bool]], on_released: Notifier
    ) -> None:
        self.free = options.slots
        self.active = 0
        self.waiting = 0
        self._slots = options.slots
        self._concurrency = options.concurrency
        self._batch_size = options.batching.size
        self._gates = gates
        self._share = None
        if options.capacity is not None:
            self._share = Share(options.capacity, options.priority, options.weight)
        self._on_released = on_released

    def reset(self) -> None:
        """Free every slot. A `work` that was cancelled or failed has not released all of its own.

        `active` needs no reset, because `end` is called however a handler ends.
        """
        self.free = self._slots

    def reserve(self, max_slots: int) -> int:
        """Take up to *max_slots* free slots, and return how many were taken."""
        slots = min(self.free, max_slots)
        self.free -= slots
        return slots

    def release(self, slots: int) -> None:
        """Give back *slots*. Even for 0 this wakes the poller, which a poll's end relies on."""
        self.free += slots
        self._on_released.notify()

    def try_begin(self) -> bool:
        """Count one more running handler if that is allowed, and say whether it was."""
        if self.active >= self._concurrency:
            return False
        if self._gates and not all(gate() for gate in self._gates):
            return False
        if self._share is not None:
            if not self._share.try_acquire():
                return False
            self.release(self._batch_size)
        self.active += 1
        return True

    def end(self) -> None:
        """Count one running handler less. Call this once for each `try_begin` that succeeded."""
        self.active -= 1
        if self._share is not None:
            self.free -= self._batch_size

    def pass_on(self) -> None:
        """Give up the ended handler's slot of the shared capacity. This follows each `end`."""
        if self._share is not None:
            self._share.release()

    def taking_offers(self, on_offer: Callable[[], None]) -> AbstractContextManager[None]:
        """Within the block, call *on_offer* when a slot of the shared capacity is on offer."""
        return nullcontext() if self._share is None else self._share.taking_offers(on_offer)

    @contextmanager
    def waiting_to_begin(self) -> Iterator[None]:
        self.waiting += 1
        try:
            yield
        finally:
            self.waiting -= 1


class PollStatus:
    """What the rest of the consumer needs to know about polls. Only the poll stage changes it.

    Attributes:
        open: The number of receive calls that have not ended.
        error: Why the latest poll failed, if it did.
        aborted_until: Until this time, SQS may still give messages to a poll that was aborted.
    """

    def __init__(self) -> None:
        self.open = 0
        self.error: str | None = None
        self.aborted_until = -math.inf

    def poll_began(self) -> None:
        self.open += 1

    def poll_ended(self, outcome: Outcome, error: AwsError | None, wait_ends_at: float) -> None:
        """Record the end of a poll, which SQS was asked to keep open until *wait_ends_at*."""
        self.open -= 1
        if outcome is Outcome.CANCELLED:
            self.aborted_until = max(self.aborted_until, wait_ends_at)
        else:
            self.error = None if error is None else str(error)

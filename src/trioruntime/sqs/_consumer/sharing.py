"""The gate of a `Capacity` that several consumers share. No I/O happens here."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

from ... import Capacity
from ..._core.capacity import Share
from ..._messaging.gate import Gate
from ..._messaging.message import Delivery
from .capacity import Slots
from .lease import Lease
from .options import Options

# A message that waits for a shared slot is given back, so that a replica with room can have it. It
# waits for the first time if no slot has changed hands meanwhile, and otherwise for the second.
MAX_WAIT_WHEN_STALLED = 60
MAX_WAIT = 600

# The seconds for which the consumer then leaves those messages to the other replicas.
STAND_BACK_TIME = 2


class Sharing(Gate):
    """Takes a slot of *capacity* for each handler. It must be asked last, since it counts starts.

    A consumer that shares a capacity needs messages at hand when a slot comes free, or that would
    go to another. So its running messages do not count against its own *slots*.

    Attributes:
        comes_back_at: When it allows polls again, once the waiting messages have been given back.
    """

    def __init__(
        self, capacity: Capacity, options: Options, slots: Slots, now: Callable[[], float]
    ) -> None:
        self._share = Share(capacity, options.priority, options.weight)
        self._batch_size = options.batching.size
        self._slots = slots
        self._now = now
        self._is_refusing = False
        self.comes_back_at = math.inf
        # No message is given back for a wait before this time.
        self._counts_from = -math.inf

    @property
    def stalled_since(self) -> float:
        """When a handler last began, if the capacity is full. Otherwise it is infinite."""
        return self._share.full_since

    def taking_offers(self) -> AbstractContextManager[None]:
        """Within the block, wake the consumer when a slot is on offer."""
        return self._share.taking_offers(self._on_offer)

    def _on_offer(self) -> None:
        self._is_refusing = False
        self.wake()

    def try_enter(self, delivery: Delivery) -> bool:
        self._is_refusing = not self._share.try_acquire(self._now())
        if self._is_refusing:
            return False
        self._slots.release(self._batch_size)
        return True

    def leave(self) -> None:
        self._slots.take(self._batch_size)

    def pass_on(self) -> None:
        """Offer an ended handler's slot to the consumers that wait. This follows each `leave`."""
        self._share.release()

    def gives_up_at(self, oldest: Lease) -> float:
        """Return when the messages that wait, of which *oldest* is the first, are given back."""
        if not (self._is_refusing and self.allows_polls):
            return math.inf
        since = max(oldest.received_at, self._counts_from)
        return min(max(since, self.stalled_since) + MAX_WAIT_WHEN_STALLED, since + MAX_WAIT)

    def stand_back(self) -> None:
        """Allow no polls, which would receive the messages that are given back."""
        self.allows_polls = False
        self.wake()

    def come_back_at(self, time: float) -> None:
        self.comes_back_at = self._counts_from = time

    def come_back(self) -> None:
        self.allows_polls = True
        self.comes_back_at = math.inf
        self.wake()

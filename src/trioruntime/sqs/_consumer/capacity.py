"""The counts that limit a consumer's polls. No I/O happens here."""

import math

from ... import Outcome
from ...aws import AwsError
from ...lowlevel import Notifier

# A poll reaches SQS some time after it was sent, so SQS may keep an aborted poll open for this
# many seconds longer than the consumer has calculated.
ABORTED_POLL_MARGIN = 1


class Slots:
    """Counts the room for messages that are running or ready to run, which limits receiving.

    A poll reserves slots before it asks, and releases those that stay empty. The backlog releases
    the others.

    Attributes:
        free: The number of slots that neither a poll nor a message holds. It can be negative.
    """

    def __init__(self, total: int, on_released: Notifier) -> None:
        self.free = total
        self._on_released = on_released

    def reserve(self, max_slots: int) -> int:
        """Take up to *max_slots* free slots, and return how many were taken."""
        slots = min(self.free, max_slots)
        self.free -= slots
        return slots

    def take(self, slots: int) -> None:
        """Take *slots* for messages that are held already, even if there are none free."""
        self.free -= slots

    def release(self, slots: int) -> None:
        """Give back *slots*. Even for 0 this wakes the poller, which a poll's end relies on."""
        self.free += slots
        self._on_released.notify()


class PollStatus:
    """What the rest of the consumer needs to know about polls. Only the poll stage changes it.

    Attributes:
        open: The number of receive calls that have not ended.
        error: Why the latest poll failed, if it did.
    """

    def __init__(self) -> None:
        self.open = 0
        self.error: str | None = None
        self._aborted_until = -math.inf

    def min_delay(self, now: float) -> float:
        """Return for how long a message that goes back must stay hidden.

        SQS can give a message to a poll that was aborted, which would hide it for a whole
        visibility timeout. So the message stays hidden until every aborted poll has run out.
        """
        return self._aborted_until + ABORTED_POLL_MARGIN - now

    def poll_began(self) -> None:
        self.open += 1

    def poll_ended(self, outcome: Outcome, error: AwsError | None, wait_ends_at: float) -> None:
        """Record the end of a poll, which SQS was asked to keep open until *wait_ends_at*."""
        self.open -= 1
        if outcome is Outcome.CANCELLED:
            self._aborted_until = max(self._aborted_until, wait_ends_at)
        else:
            self.error = None if error is None else str(error)

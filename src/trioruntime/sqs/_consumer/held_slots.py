"""Which of the messages in the backlog hold a slot. No I/O happens here."""

from collections.abc import Iterable, Sequence

from .capacity import Slots
from .lease import Lease

# A group that waits for its retry or for a limit's key frees its slot, so that others go on, until
# all such groups have this many characters. Each message counts for at least the second number.
MAX_RESTING_SIZE = 32 * 2**20
MIN_MESSAGE_SIZE = 4096


class HeldSlots:
    """Frees and retakes *slots*. On a standard queue, a group is a single message.

    Attributes:
        unparked: The messages that come from the limits' table. They have no slot, so that they
            and the messages of the queue cannot starve each other.
    """

    def __init__(self, slots: Slots) -> None:
        self.unparked: set[Lease] = set()
        self._slots = slots
        self._resting_size = 0

    def can_rest(self, group: Sequence[Lease]) -> bool:
        return self._resting_size + _size_of(group) <= MAX_RESTING_SIZE

    def rest(self, group: Sequence[Lease]) -> int:
        """Free the slot of a *group* that waits and return its size, or else return 0."""
        if group[0] in self.unparked or not self.can_rest(group):
            return 0
        size = _size_of(group)
        self._resting_size += size
        self._slots.release(1)
        return size

    def stop_resting(self, size: int) -> None:
        if size:
            self._resting_size -= size
            self._slots.take(1)

    def release(self, firsts: Iterable[Lease]) -> None:
        """Free the slots of groups that have left the backlog."""
        gone = set(firsts)
        self._slots.release(len(gone - self.unparked))
        self.unparked -= gone


def _size_of(group: Sequence[Lease]) -> int:
    return sum(max(len(lease.received.body), MIN_MESSAGE_SIZE) for lease in group)

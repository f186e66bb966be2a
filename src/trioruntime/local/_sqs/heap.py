"""A priority queue whose members can be removed or given a new rank."""

import heapq
import itertools
import math
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Heap(Generic[T]):
    """Each operation takes amortised O(log n). Equal ranks come out in the order they went in."""

    def __init__(self) -> None:
        # An entry is a rank, a sequence number that breaks ties, and a member. `heapq` cannot
        # remove from the middle, so the old entry of a member that was removed or ranked again
        # stays here, and is stale. Invariant: the first entry is never stale.
        self._entries: list[tuple[float, int, T]] = []
        # The current entry of each member.
        self._live: dict[T, tuple[float, int, T]] = {}
        self._sequence = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._live)

    def put(self, member: T, rank: float) -> None:
        """Add *member*, or change its rank if it is already here."""
        entry = (rank, next(self._sequence), member)
        self._live[member] = entry
        heapq.heappush(self._entries, entry)
        self._drop_stale_entries()

    def discard(self, member: T) -> None:
        if self._live.pop(member, None):
            self._drop_stale_entries()

    def first(self) -> T:
        """Return the member with the lowest rank. The heap must not be empty."""
        _, _, member = self._entries[0]
        return member

    def lowest_rank(self) -> float:
        if not self._entries:
            return math.inf
        rank, _, _ = self._entries[0]
        return rank

    def _drop_stale_entries(self) -> None:
        # Rebuilding when more than half of the entries are stale bounds the memory.
        if len(self._entries) > 2 * len(self._live):
            self._entries = list(self._live.values())
            heapq.heapify(self._entries)
            # A dict keeps the slots of removed keys, which slow down iteration. So make a new one.
            self._live = {entry[2]: entry for entry in self._entries}
        while self._entries and self._live.get(self.first()) is not self._entries[0]:
            heapq.heappop(self._entries)

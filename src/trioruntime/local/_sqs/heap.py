"""A priority queue whose members can move or leave."""

import heapq
import itertools
import math
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Heap(Generic[T]):
    """Each operation takes amortised O(log n). Equal ranks come out in the order they went in."""

    def __init__(self) -> None:
        self._entries: list[tuple[float, int, T]] = []
        self._live: dict[T, tuple[float, int, T]] = {}
        self._turns = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._live)

    def put(self, member: T, rank: float) -> None:
        entry = self._live[member] = (rank, next(self._turns), member)
        heapq.heappush(self._entries, entry)
        self._tidy()

    def discard(self, member: T) -> None:
        if self._live.pop(member, None):
            self._tidy()

    def first(self) -> T:
        return self._entries[0][2]

    def lowest_rank(self) -> float:
        return self._entries[0][0] if self._entries else math.inf

    def _tidy(self) -> None:
        if len(self._entries) > 2 * len(self._live):
            self._entries = list(self._live.values())
            heapq.heapify(self._entries)
            # A dict keeps the room of removed keys, and each pass over it would pay for them.
            self._live = {entry[2]: entry for entry in self._entries}
        while self._entries and self._live.get(self._entries[0][2]) is not self._entries[0]:
            heapq.heappop(self._entries)

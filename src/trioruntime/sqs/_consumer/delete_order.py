"""Keeps the deletes of each FIFO group in order. No I/O happens here.

If a later message were deleted while an earlier one's delete was failing, a kill would bring back
only the earlier one. Its handler would then run last, and could undo the later one's work.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from ..._messaging.wire import MAX_BATCH
from .lease import Lease


class DeleteOrder:
    """Lets each group have one call open at a time, and holds its other deletes meanwhile."""

    def __init__(self) -> None:
        # For each group that has any, how many of its deletes have been sent and have not ended.
        self._open: Counter[str | None] = Counter()
        self._held: list[Lease] = []

    def in_batches(self, leases: list[Lease]) -> Iterator[list[Lease]]:
        """Yield the deletes that may be sent. If a batch is, call `began` before taking another."""
        batch: list[Lease] = []
        for lease in leases:
            (self._held if lease.group in self._open else batch).append(lease)
            if len(batch) == MAX_BATCH:
                yield batch
                batch = []
        if batch:
            yield batch

    def began(self, leases: Iterable[Lease]) -> None:
        self._open.update(lease.group for lease in leases)

    def ended(self, leases: Iterable[Lease]) -> list[Lease]:
        """Note that *leases* are deleted or given up. Return the held ones, to be offered again."""
        self._open -= Counter(lease.group for lease in leases)
        held, self._held = self._held, []
        return held

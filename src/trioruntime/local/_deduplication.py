"""The deduplication window of a FIFO queue or topic."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

# For how many seconds a deduplication id is remembered.
DEDUP_WINDOW = 300

# The group id, if deduplication is by group, and the deduplication id.
Key = tuple[str | None, str]


class SendResult(NamedTuple):
    id: str
    serial: int
    at: float


class RecentSends:
    """The sends within the deduplication window."""

    def __init__(self) -> None:
        # The oldest is first.
        self._results: OrderedDict[Key, SendResult] = OrderedDict()

    def send_once(self, key: Key, now: float, send: Callable[[], SendResult]) -> SendResult:
        """Call *send*, unless this is a repeat. A repeat gets the same result as the first send."""
        while self._results and next(iter(self._results.values())).at + DEDUP_WINDOW <= now:
            self._results.popitem(last=False)
        if key not in self._results:
            self._results[key] = send()
        return self._results[key]

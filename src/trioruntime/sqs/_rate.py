"""The pace at which a consumer may ask for messages. No I/O happens here."""

import math

from ._wire import MAX_BATCH

SLACK = 0.25  # The seconds by which a slow receive may be made up for.


class Pace:
    """Spaces polls so that *rate* messages a second come. A poll pays first, and gets change.

    Attributes:
        next_at: When the next poll may begin.
        most_at_once: How many messages a poll may ask for: a tenth of a second's worth.
        most_polls: How many may be open, which bounds the burst after a lull.
    """

    def __init__(self, rate: float) -> None:
        self.next_at = -math.inf
        self.most_at_once = min(MAX_BATCH, math.ceil(rate / 10))
        self.most_polls = math.ceil(rate / 2 / self.most_at_once)
        self._rate = rate

    def ask(self, count: int, now: float) -> None:
        self.next_at = max(self.next_at, now) + count / self._rate

    def settle(self, asked: int, got: int, began: float, now: float) -> None:
        self.next_at -= (asked - got) / self._rate
        if now - began > SLACK:  # The poll waited, so its messages count from when they came.
            self.next_at = max(self.next_at, now - SLACK) + got / self._rate

"""Decides when a consumer with `stop_when_idle` has nothing left to do. No I/O happens here."""

import math
from collections.abc import Callable

from .parts import ConsumerParts


class IdleWatch:
    """Adds up the time for which long polls have found the queue empty while nothing was held.

    It calls *on_idle* at the end of each such poll, once they add up to *seconds*.
    """

    def __init__(self, seconds: float, parts: ConsumerParts, on_idle: Callable[[], None]) -> None:
        self._seconds = seconds
        self._leases = parts.leases
        self._concurrency = parts.concurrency
        self._gates = parts.gates
        self._limiter = parts.limiter
        self._on_idle = on_idle
        self._empty_for = 0.0
        # Time before this does not count, because it has been counted or the consumer was busy.
        self._counted_until = -math.inf

    @property
    def is_quiet(self) -> bool:
        """Whether the consumer may poll, and holds nothing. A handler can outlast its lease."""
        if self._limiter is not None and self._limiter.parked:
            return False
        return self._gates.allow_polls and self._leases.is_empty and not self._concurrency.active

    @property
    def is_idle(self) -> bool:
        return self._empty_for >= self._seconds and self.is_quiet

    def reset(self, now: float) -> None:
        self._empty_for, self._counted_until = 0, now

    def poll_ended(self, began: float, now: float, *, found_nothing: bool) -> None:
        """*found_nothing* means that the poll began in quiet, succeeded and had no messages."""
        if not (found_nothing and self.is_quiet):
            self.reset(now)
            return
        self._empty_for += now - max(began, self._counted_until)
        self._counted_until = now
        if self.is_idle:
            self._on_idle()

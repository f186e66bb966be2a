"""A task's `rate_limit`, which holds in each process, as it holds in each of Celery's workers."""

import math
import threading

from .._messaging.wire import MAX_DELAY

# A task waits in its thread for up to this many seconds. For longer, its message is postponed.
MAX_WAIT_IN_THREAD = 1.0


class RateLimit:
    """Spaces out the starts of one task. Any thread may use it."""

    def __init__(self, per_second: float) -> None:
        self._interval = 1 / per_second
        self._lock = threading.Lock()
        self._next_start = -math.inf
        # Postponed messages are spread out too, so that they don't all return for one turn.
        self._next_return = -math.inf

    def take_turn(self, now: float) -> tuple[bool, float]:
        """Return whether the caller has a turn, and the seconds until it starts or asks again."""
        with self._lock:
            wait = max(0, self._next_start - now)
            if wait <= MAX_WAIT_IN_THREAD:
                self._next_start = now + wait + self._interval
                return True, wait
            returns_at = min(max(self._next_start, self._next_return), now + MAX_DELAY)
            self._next_return = returns_at + self._interval
            return False, returns_at - now

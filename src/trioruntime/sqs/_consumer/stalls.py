"""How much of a lease may have passed before Trio's thread read the reply that gave it.

SQS can answer a poll while Trio's thread is blocked. The visibility timeout then runs while the
reply waits in its socket, and nothing in the reply says for how long.
"""

import math

import trio

from .standby import has_real_clock

# Trio's thread is timed this often in each visibility timeout, and at least once a second.
TICKS_PER_VISIBILITY = 12
MAX_INTERVAL = 1

# A reply that waited during a stall has been read once Trio has run freely for this many seconds.
CATCH_UP_TIME = 1

# With less than this share of a lease left, its first heartbeat could come too late.
MIN_FRACTION_LEFT = 1 / 3


class Stalls:
    """Remembers the latest stall of Trio's thread. Stalls that follow closely count as one."""

    def __init__(self, visibility: int) -> None:
        self._visibility = visibility
        self._interval = min(visibility / TICKS_PER_VISIBILITY, MAX_INTERVAL)
        # This is infinite until the first tick, so that no stall is seen unless `run` is timing.
        self._ticked_at = math.inf
        self._began = -math.inf
        self._ended = -math.inf

    async def run(self) -> None:
        # A virtual clock jumps although nothing has blocked.
        while has_real_clock():
            self.tick(trio.current_time())
            await trio.sleep(self._interval)

    def tick(self, now: float) -> None:
        """Note that Trio's thread is running."""
        if now - self._ticked_at > 2 * self._interval:
            if self._ticked_at - self._ended > CATCH_UP_TIME:
                self._began = self._ticked_at
            self._ended = now
        self._ticked_at = now

    def time_lost(self, asked_at: float, now: float) -> float:
        """Return the seconds to take off the leases of a poll whose reply is read *now*.

        It is the whole visibility timeout if too little is sure to be left for a handler to begin.
        """
        if self._ticked_at < now:
            # After a stall, the reply may be read before `run` has had its turn.
            self.tick(now)
        if now - self._ended > CATCH_UP_TIME or asked_at >= self._ended:
            return 0
        lost = now - max(asked_at, self._began)
        return self._visibility if lost > self._visibility * (1 - MIN_FRACTION_LEFT) else lost

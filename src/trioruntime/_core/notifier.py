"""Waiting for a condition on plain state."""

from collections.abc import Callable

import trio


class Notifier:
    """Like `trio.Condition`, without a lock: `notify` is a plain call that costs very little."""

    def __init__(self) -> None:
        self._waiters = trio.lowlevel.ParkingLot()
        # This is cheaper to read than the parking lot's length.
        self._may_have_waiters = False

    def notify(self) -> None:
        if self._may_have_waiters:
            self._may_have_waiters = False
            self._waiters.unpark_all()

    async def wait_until(self, holds: Callable[[], object]) -> None:
        """Return once `holds()` is true. If it is already, this is no checkpoint."""
        while not holds():
            self._may_have_waiters = True
            await self._waiters.park()

"""Waiting for a condition on plain state."""

from collections.abc import Callable

import trio


class Notifier:
    """Like `trio.Condition`, without a lock: `notify` is a plain call that costs very little."""

    def __init__(self) -> None:
        self._waiters = trio.lowlevel.ParkingLot()

    def notify(self) -> None:
        if self._waiters:
            self._waiters.unpark_all()

    async def wait_until(self, holds: Callable[[], object]) -> None:
        """Return once `holds()` is true. If it is already, this is no checkpoint."""
        while not holds():
            await self._waiters.park()

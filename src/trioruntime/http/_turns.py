"""Work that connections put off until the task that is running has had to wait."""

from collections.abc import Callable

import trio


class NextTurn:
    """Calls functions in the next turn of Trio's scheduler, from one task for the whole server.

    That costs far less than waking a task of each connection. `run` needs a task that outlasts all
    the connections.
    """

    def __init__(self) -> None:
        self._due: dict[Callable[[], None], None] = {}
        self._sleeping = trio.lowlevel.ParkingLot()

    def call(self, fn: Callable[[], None]) -> None:
        """Have *fn* called once, however often this is asked before then. It must not raise."""
        if not self._due:
            self._sleeping.unpark_all()
        self._due[fn] = None

    async def run(self) -> None:
        while True:
            while not self._due:
                await self._sleeping.park()
            due, self._due = self._due, {}
            for fn in due:
                fn()

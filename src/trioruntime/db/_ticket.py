"""The right to one connection, which may outlast the caller that took it."""

import trio

from ._errors import DatabaseUnavailable


class Ticket:
    """Holds a token of *limiter* until the connection is back in the pool.

    A caller can give up on a frozen database, but the next must not then add another connection.
    """

    def __init__(self, limiter: trio.CapacityLimiter) -> None:
        self.returned = trio.Event()
        self._limiter = limiter

    async def take(self, name: str, patience: float) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            self._limiter.acquire_on_behalf_of_nowait(self)
            return
        except trio.WouldBlock:
            pass
        with trio.move_on_after(patience):
            await self._limiter.acquire_on_behalf_of(self)
            return
        raise DatabaseUnavailable(f"{name} had no free connection for {patience:g} s")

    def give_back(self) -> None:
        self._limiter.release_on_behalf_of(self)
        self.returned.set()

"""The right to one connection, which may outlast the caller that took it."""

from collections.abc import Callable

import trio

from ._errors import DatabaseUnavailable


class Ticket:
    """Holds a token of *limiter* until the connection is back in the pool.

    A caller can give up on a frozen database, but the next must not then add another connection.
    While it is held, it is a member of *out*.

    Attributes:
        revoke: Makes the transaction roll back, unless it is committing.
    """

    def __init__(self, limiter: trio.CapacityLimiter, out: "set[Ticket]") -> None:
        self.revoke: Callable[[], None] = lambda: None
        self.returned = trio.Event()
        self._limiter = limiter
        self._out = out

    async def take(self, name: str, patience: float) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            self._limiter.acquire_on_behalf_of_nowait(self)
        except trio.WouldBlock:
            with trio.move_on_after(patience) as wait:
                await self._limiter.acquire_on_behalf_of(self)  # noqa: ASYNC120
            if wait.cancelled_caught:
                text = f"{name} had no free connection for {patience:g} s"
                raise DatabaseUnavailable(text) from None
        self._out.add(self)

    def give_back(self) -> None:
        self._limiter.release_on_behalf_of(self)
        self._out.remove(self)
        self.returned.set()

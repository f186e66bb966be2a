"""The right to use one connection, which may outlast the caller that acquired it."""

from collections.abc import Callable

import trio

from ._errors import DatabaseUnavailable


class ConnectionPermit:
    """Holds a token of *limiter* until the connection is back in the pool.

    A cancelled caller may stop waiting for a database that does not answer, while its connection
    is still in use. The token therefore belongs to the permit and not to the caller's task.
    Otherwise the next caller would be let in, and would open one connection too many.

    Use it only on Trio's thread.

    Args:
        held: The database's permits. This one is in the set exactly while it holds a token.

    Attributes:
        released: Set when the connection is back in the pool.
    """

    def __init__(self, limiter: trio.CapacityLimiter, held: "set[ConnectionPermit]") -> None:
        self.released = trio.Event()
        self._limiter = limiter
        self._held = held
        self._on_revoke: Callable[[], None] | None = None

    async def acquire(self, database_name: str, timeout: float) -> None:
        """Wait up to *timeout* seconds for a token, and then raise `DatabaseUnavailable`."""
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            # A free token is taken at once, even if the timeout is 0.
            self._limiter.acquire_on_behalf_of_nowait(self)
        except trio.WouldBlock:
            with trio.move_on_after(timeout) as wait:
                await self._limiter.acquire_on_behalf_of(self)  # noqa: ASYNC120
            if wait.cancelled_caught:
                text = f"{database_name} had no free connection for {timeout:g} s"
                raise DatabaseUnavailable(text) from None
        self._held.add(self)

    def release(self) -> None:
        """Give the token back. Call this exactly once, when the connection is back in the pool."""
        self._limiter.release_on_behalf_of(self)
        self._held.remove(self)
        self.released.set()

    def on_revoke(self, fn: Callable[[], None]) -> None:
        """Have `revoke` call *fn*, which must not block."""
        self._on_revoke = fn

    def revoke(self) -> None:
        """Make the transaction roll back, unless it is committing. This does not wait."""
        if self._on_revoke is not None:
            self._on_revoke()

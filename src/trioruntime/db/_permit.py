"""The right to use one connection, which may outlast the caller that acquired it."""

from collections.abc import Callable

import trio

from ._errors import DatabaseUnavailable


class Permits:
    """The permits of one database.

    Attributes:
        held: Those that hold a token.
        waiting_with_priority: Those that wait ahead of the limiter's queue, oldest first. Each
            has the scope that ends its wait.
    """

    def __init__(self) -> None:
        self.held: set[ConnectionPermit] = set()
        self.waiting_with_priority: dict[ConnectionPermit, trio.CancelScope] = {}


class ConnectionPermit:
    """Holds a token of *limiter* until the connection is back in the pool.

    A cancelled caller may stop waiting for a database that does not answer, while its connection
    is still in use. The token therefore belongs to the permit and not to the caller's task.
    Otherwise the next caller would be let in, and would open one connection too many.

    Use it only on Trio's thread.

    Args:
        priority: Take the token of the next ordinary permit that is released, ahead of all that
            wait. It goes back to the limiter's queue afterwards, so the others are never starved.

    Attributes:
        is_spare: Whether it is for the spare pool, whose tokens no other permit can use.
        released: Set when the connection is back in the pool.
    """

    def __init__(
        self,
        limiter: trio.CapacityLimiter,
        permits: Permits,
        *,
        priority: bool,
        is_spare: bool = False,
    ) -> None:
        self.is_spare = is_spare
        self.released = trio.Event()
        self._limiter = limiter
        self._permits = permits
        self._priority = priority
        # The name under which the limiter has lent the token. A token that is handed from one
        # permit to another keeps it.
        self._borrower: object | None = None
        self._on_revoke: Callable[[], None] | None = None

    async def acquire(self, database_name: str, timeout: float) -> None:
        """Wait up to *timeout* seconds for a token, and then raise `DatabaseUnavailable`."""
        await trio.lowlevel.checkpoint_if_cancelled()
        borrower = object()
        try:
            # A free token is taken at once, even if the timeout is 0.
            self._limiter.acquire_on_behalf_of_nowait(borrower)
            self._borrower = borrower
        except trio.WouldBlock:
            pass
        if self._borrower is None:
            await self._wait_for_token(borrower, timeout)
        if self._borrower is None:
            raise DatabaseUnavailable(f"{database_name} had no free connection for {timeout:g} s")
        self._permits.held.add(self)

    def release(self) -> None:
        """Give the token back. Call this exactly once, when the connection is back in the pool."""
        waiting = self._permits.waiting_with_priority
        # The limiter's owner may have lowered its size, and a token beyond that must go.
        is_surplus = self._limiter.available_tokens < 0
        if waiting and not self._priority and not (is_surplus or self.is_spare):
            next(iter(waiting))._take_over(self._borrower)
        else:
            self._limiter.release_on_behalf_of(self._borrower)
        self._permits.held.remove(self)
        self._on_revoke = None  # It refers to the transaction, which refers to this.
        self.released.set()

    def on_revoke(self, fn: Callable[[], None]) -> None:
        """Have `revoke` call *fn*, which must not block."""
        self._on_revoke = fn

    def revoke(self) -> None:
        """Make the transaction roll back, unless it is committing. This does not wait."""
        if self._on_revoke is not None:
            self._on_revoke()

    async def _wait_for_token(self, borrower: object, timeout: float) -> None:
        # A permit with priority joins the limiter's queue too, because the tokens may all be
        # held by others with priority, or by whatever else shares the limiter.
        try:
            with trio.move_on_after(timeout) as wait:
                if self._priority:
                    self._permits.waiting_with_priority[self] = wait
                await self._limiter.acquire_on_behalf_of(borrower)
                # A token may have been handed over after the limiter had granted this one.
                self._return_handed_token()
                self._borrower = borrower
        except BaseException:
            self._return_handed_token()
            raise
        finally:
            self._permits.waiting_with_priority.pop(self, None)

    def _take_over(self, borrower: object) -> None:
        self._borrower = borrower
        self._permits.waiting_with_priority.pop(self).cancel()

    def _return_handed_token(self) -> None:
        if self._borrower is not None:
            self._limiter.release_on_behalf_of(self._borrower)

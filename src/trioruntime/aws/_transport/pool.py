"""The client's own transport: a small pool of keep-alive connections."""

from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Protocol

import trio

from .._deadline import Deadline, Timer
from .common import CONNECTION_ERRORS, Reply, Request, connection_error

# A connection that has been idle this long is not used again. A NAT gateway drops an idle
# connection without telling either end, and a request sent on it then hangs.
MAX_IDLE_SECONDS = 30

# A connection that has been idle for fewer seconds than this is reused without a check. No server
# closes an idle connection so soon, and the check costs a system call.
MIN_IDLE_BEFORE_CHECK = 0.02


class Connection(Protocol):
    """Serves one task at a time. After any error or cancellation it must be closed."""

    async def exchange(self, request: Request) -> Reply: ...

    def reply_began(self) -> bool:
        """Say whether any of a reply to the latest request has come."""

    def stays_open(self) -> bool:
        """Say whether the latest reply allows another request."""

    def is_still_usable(self) -> bool:
        """Say whether nothing has arrived since the latest reply.

        A server sends nothing on an idle connection, except when it closes the connection.
        """

    def close(self) -> None:
        """Close at once. A task in `exchange` gets an error."""


class Pool:
    """Connections to *peer*. It calls *connect* only when none is idle.

    Attributes:
        takes_deadlines: Whether `send` may be given a deadline. That needs connections whose
            `close` ends every wait of their `exchange`.
    """

    def __init__(
        self,
        peer: str,
        connect: Callable[[], Awaitable[Connection]],
        *,
        takes_deadlines: bool = False,
    ) -> None:
        self.takes_deadlines = takes_deadlines
        self._timer = Timer()
        self._peer = peer
        self._connect = connect
        # Invariant: each connection in `_open` is either in `_idle` or in use by exactly one task.
        self._open: set[Connection] = set()
        # Each entry is an expiry time and a connection. The one that expires first is on the left.
        self._idle: deque[tuple[float, Connection]] = deque()
        self._closed = False

    async def send(self, request: Request, deadline: Deadline | None = None) -> Reply:
        """Like `Transport.send`, but raise `DeadlinePassed` at *deadline*, if there is one."""
        now = trio.current_time()
        try:
            # A request whose deadline has passed is not sent. The cancel scope below sees to that.
            if (deadline is None or now < deadline.at) and (connection := self._take_idle(now)):
                try:
                    return await self._exchange(connection, request, deadline)
                except CONNECTION_ERRORS:
                    if deadline is not None:
                        deadline.raise_if_passed()
                    # The server may have closed the idle connection just as the request was sent.
                    # If no reply began, that is the likely cause, so send again on a new one.
                    if connection.reply_began() or self._closed:
                        raise
            with nullcontext() if deadline is None else deadline.enforced():
                connection = await self._open_connection()
                return await self._exchange(connection, request, None)
        except CONNECTION_ERRORS as error:
            raise connection_error(self._peer, error) from None

    def close(self) -> None:
        self._closed = True
        self._timer.close()
        self._idle.clear()
        while self._open:
            self._open.pop().close()

    async def _open_connection(self) -> Connection:
        connection = await self._connect()
        # The pool may have been closed while this task was connecting. `close` could not reach
        # this connection, since it was not yet in `_open`.
        if self._closed:
            connection.close()
            raise trio.ClosedResourceError
        self._open.add(connection)
        return connection

    async def _exchange(
        self, connection: Connection, request: Request, deadline: Deadline | None
    ) -> Reply:
        try:
            if deadline is not None:
                self._timer.watch(deadline, connection.close)
            reply = await connection.exchange(request)
        except BaseException:
            # The reply may still arrive, and the connection's next user would take it as its own.
            self._discard(connection)
            raise
        finally:
            if deadline is not None:
                self._timer.forget(deadline)
        if connection.stays_open() and not self._closed:
            self._idle.append((trio.current_time() + MAX_IDLE_SECONDS, connection))
        else:
            self._discard(connection)
        return reply

    def _take_idle(self, now: float) -> Connection | None:
        """Return the most recently used good connection, so that spare ones can expire."""
        while self._idle and self._idle[0][0] <= now:
            _, expired = self._idle.popleft()
            self._discard(expired)
        while self._idle:
            expiry, connection = self._idle.pop()
            just_used = expiry - now > MAX_IDLE_SECONDS - MIN_IDLE_BEFORE_CHECK
            if just_used or connection.is_still_usable():
                return connection
            self._discard(connection)
        return None

    def _discard(self, connection: Connection) -> None:
        self._open.discard(connection)
        connection.close()

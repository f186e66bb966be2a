"""The client's own transport: a small pool of keep-alive connections."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

from ._http import BROKEN, Headers, Reply, connection_error

# A NAT gateway forgets a quiet connection without a word, and a request sent on it then hangs.
MAX_IDLE_SECONDS = 30
JUST_USED = 0.02  # No server times out so soon, and looking costs a system call.


class Connection(Protocol):
    """For one task at a time. After any error or cancellation it is only fit to be closed."""

    async def exchange(self, headers: Headers, body: bytes) -> Reply: ...

    def reply_began(self) -> bool:
        """Say whether any of a reply to the latest request has come."""

    def stays_open(self) -> bool:
        """Say whether the latest reply allows another request."""

    def is_quiet(self) -> bool:
        """Say whether nothing has come since that reply. Unasked, a server only says goodbye."""

    def close(self) -> None:
        """Close at once. A task in `exchange` gets an error."""


class Pool:
    """Connections to *peer*. It calls *connect* only when none is idle."""

    def __init__(self, peer: str, connect: Callable[[], Awaitable[Connection]]) -> None:
        self._peer = peer
        self._connect = connect
        self._open: set[Connection] = set()
        self._idle: deque[tuple[float, Connection]] = deque()  # By expiry, the soonest first.
        self._closed = False

    async def send(self, headers: Headers, body: bytes) -> Reply:
        try:
            if connection := self._take_idle():
                try:
                    return await self._exchange(connection, headers, body)
                except BROKEN:
                    # With nothing back, the server's close most likely crossed our request.
                    if connection.reply_began() or self._closed:
                        raise
            return await self._exchange(await self._add(), headers, body)
        except BROKEN as error:
            raise connection_error(self._peer, error) from None

    def close(self) -> None:
        self._closed = True
        self._idle.clear()
        while self._open:
            self._open.pop().close()

    async def _add(self) -> Connection:
        connection = await self._connect()
        if self._closed:
            connection.close()
            raise trio.ClosedResourceError
        self._open.add(connection)
        return connection

    async def _exchange(self, connection: Connection, headers: Headers, body: bytes) -> Reply:
        try:
            reply = await connection.exchange(headers, body)
        except BaseException:
            self._discard(connection)
            raise
        if connection.stays_open() and not self._closed:
            self._idle.append((trio.current_time() + MAX_IDLE_SECONDS, connection))
        else:
            self._discard(connection)
        return reply

    def _take_idle(self) -> Connection | None:
        now = trio.current_time()
        while self._idle and self._idle[0][0] <= now:
            self._discard(self._idle.popleft()[1])
        while self._idle:
            expiry, connection = self._idle.pop()
            if expiry - now > MAX_IDLE_SECONDS - JUST_USED or connection.is_quiet():
                return connection
            self._discard(connection)
        return None

    def _discard(self, connection: Connection) -> None:
        self._open.discard(connection)
        connection.close()

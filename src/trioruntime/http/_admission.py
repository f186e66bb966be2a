"""The limit on a server's open connections, and the answer to those that are past it."""

import math

from ..lowlevel import get_logger, should_log
from ._asgi import AsgiApp, Receive, Scope, Send, refuse

logger = get_logger("trioruntime")

# A connection past the limit is kept for at most this many seconds, so that it can be told why.
MAX_EXCESS_TIME = 5

# The most such connections at a time. A further one is closed without an answer.
MAX_EXCESS_CONNECTIONS = 1000


class ConnectionLimit:
    """Counts the open connections of the server called *name*.

    Attributes:
        busy_app: The app that answers the requests of a connection that is past the limit.
    """

    def __init__(self, name: str, max_connections: int | None, busy_app: AsgiApp) -> None:
        self.busy_app = busy_app
        self._name = name
        self._max_connections = max_connections or math.inf
        self._served: set[object] = set()
        self._excess: set[object] = set()
        self._refusals = 0

    @property
    def is_overrun(self) -> bool:
        """Whether a new connection must be closed without an answer."""
        is_full = len(self._served) >= self._max_connections
        return is_full and len(self._excess) >= MAX_EXCESS_CONNECTIONS

    def try_admit(self, connection: object) -> bool:
        """Count *connection* as served if there is room, and as past the limit otherwise."""
        has_room = len(self._served) < self._max_connections
        self._excess.discard(connection)
        (self._served if has_room else self._excess).add(connection)
        return has_room

    def release(self, connection: object) -> None:
        self._served.discard(connection)
        self._excess.discard(connection)

    def log_refusal(self) -> None:
        self._refusals += 1
        if should_log(self._refusals):
            text = "%s is refusing a connection, because max_connections is %d (%d so far)"
            logger.warning(text, self._name, self._max_connections, self._refusals)


async def reply_busy(scope: Scope, receive: Receive, send: Send) -> None:
    """Act as the ASGI app of a connection that is past the limit."""
    await refuse(scope, send, 503)

"""The limit on a server's open connections, and the answer to those that are past it."""

import math

import trio

from ..lowlevel import RepeatedFault, get_logger
from ._asgi import AsgiApp

logger = get_logger("trioruntime")

# A connection past the limit is kept for at most this many seconds, so that it can be told why.
MAX_EXCESS_TIME = 5

# The most such connections at a time. A further one is closed without an answer.
MAX_EXCESS_CONNECTIONS = 1000


class ConnectionLimit:
    """Counts the open connections of the server called *name*.

    *app* answers those that are `served`, and *busy_app* those in `excess` of the limit.
    """

    def __init__(self, name: str, max_connections: float, app: AsgiApp, busy_app: AsgiApp) -> None:
        self.app = app
        self.busy_app = busy_app
        self.served: set[Admission] = set()
        self.excess: set[Admission] = set()
        self._name = name
        self._max_connections = max_connections
        self._refusals = RepeatedFault(logger)

    @property
    def has_room(self) -> bool:
        return len(self.served) < self._max_connections

    @property
    def is_overrun(self) -> bool:
        """Whether a new connection must be closed without an answer."""
        return not self.has_room and len(self.excess) >= MAX_EXCESS_CONNECTIONS

    def log_refusal(self) -> None:
        text = "%s is refusing a connection, because max_connections is %d"
        self._refusals.warning(text, self._name, self._max_connections)


class Admission:
    """One connection's place under *limit*. Its `scope` ends one that stays past the limit."""

    def __init__(self, limit: ConnectionLimit) -> None:
        self._limit = limit
        self.is_admitted = limit.has_room
        self.scope = trio.CancelScope(
            relative_deadline=math.inf if self.is_admitted else MAX_EXCESS_TIME
        )
        (limit.served if self.is_admitted else limit.excess).add(self)

    def try_again(self) -> bool:
        """Admit the connection if there is room by now, and say whether it is admitted.

        A client that closes one connection and opens another can be accepted before its close has
        been seen.
        """
        limit = self._limit
        if self in limit.excess and limit.has_room:
            limit.excess.remove(self)
            limit.served.add(self)
            self.is_admitted, self.scope.deadline = True, math.inf
        return self.is_admitted

    def ask_again(self) -> AsgiApp:
        """Try again, and return the app for the connection's next request."""
        limit = self._limit
        if self.try_again():
            return limit.app
        limit.log_refusal()
        return limit.busy_app

    def release(self) -> None:
        self._limit.served.discard(self)
        self._limit.excess.discard(self)

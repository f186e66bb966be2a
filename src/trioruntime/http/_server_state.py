"""The state that all the connections and requests of one server share."""

import selectors
from typing import Any

import trio

from .. import Component, State
from ..lowlevel import RepeatedFault, get_logger
from ._asgi import AsgiApp
from ._routes import RouteTags
from ._settings import Settings
from ._turns import NextTurn

logger = get_logger("trioruntime")

# Every request uses this, and on Python 3.11 a global is much faster to read than a member.
_STOPPING = State.STOPPING

# The statuses of a request whose body, target or headers are over a limit.
OVERSIZED_STATUSES = (413, 414, 431)


class ServerState:
    """Holds one server's settings, and counts its requests. A bridge's loop uses it too.

    Attributes:
        server: The component, which gives its name to logs and receives the observations.
        app: The ASGI app, inside whatever middleware the server adds.
        lifespan_state: What the app stored at its startup. Each request gets a shallow copy.
        selector: It holds the sockets that an `InputWatch` is watching.
        active_requests: The requests and WebSockets that the app is running.
        draining: It is set when the server stops accepting.
    """

    def __init__(
        self,
        server: Component,
        settings: Settings,
        app: AsgiApp,
        lifespan_state: dict[str, Any],
        selector: selectors.BaseSelector,
    ) -> None:
        self.server = server
        self.settings = settings
        self.app = app
        self.lifespan_state = lifespan_state
        self.selector = selector
        self.routes = RouteTags()
        self.next_turn = NextTurn()
        self.now = trio.lowlevel.current_clock().current_time
        self.active_requests: set[object] = set()
        self.draining = trio.Event()
        self._oversized_requests = RepeatedFault(logger, clock=self.now)

    def is_stopping(self) -> bool:
        """Say whether the server has been told to stop. `draining` follows after `drain_delay`."""
        return self.server.state is _STOPPING

    def log_refusal(self, status: int, reason: str) -> None:
        """Log why the app was not given a request. Only a limit, which may be too low, warns."""
        name = self.server.name
        if status in OVERSIZED_STATUSES:
            self._oversized_requests.warning("%s refused a request, because %s", name, reason)
        else:
            logger.debug("%s refused a request with status %d, because %s", name, status, reason)

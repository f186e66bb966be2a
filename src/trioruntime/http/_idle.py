"""The idle timeout of one connection."""

import math

import trio

from ._server_state import ServerState

# How many seconds an idle connection stays open during the drain. The client may have sent a
# request that has not arrived yet, and closing at once would lose it.
DRAIN_IDLE_TIMEOUT = 0.1


class IdleTimer:
    """Runs while no request is open, which includes a TLS handshake and a head that is arriving.

    Moving a cancel scope's deadline for each request would be slow. So a request only notes the
    time, and `wait` reads it when the old deadline has passed.
    """

    def __init__(self, state: ServerState) -> None:
        self._state = state
        # This is infinite while the timer is paused.
        self._idle_since = trio.current_time()
        self._stopped = False
        self._sleep_scope = trio.CancelScope()
        # Whether `wait` would sleep past the deadline that a `resume` sets.
        self._must_wake = False

    def pause(self) -> None:
        self._idle_since = math.inf

    def resume(self) -> None:
        self._idle_since = self._state.now()
        if self._must_wake:
            self._sleep_scope.cancel()

    def restart(self) -> None:
        """Count from now, with the drain's timeout, unless the timer is paused."""
        self._must_wake = True
        if self._idle_since != math.inf:
            self.resume()

    def stop(self) -> None:
        self._stopped = True
        self._sleep_scope.cancel()

    async def wait(self) -> bool:
        """Return true when the connection has been idle for too long, or false after `stop`."""
        while not self._stopped:
            state = self._state
            timeout = DRAIN_IDLE_TIMEOUT if state.draining else state.settings.keep_alive_timeout
            deadline = self._idle_since + timeout
            if deadline <= trio.current_time():
                return True
            self._must_wake = deadline == math.inf
            with trio.move_on_at(deadline) as self._sleep_scope:
                await trio.sleep_forever()
        return False

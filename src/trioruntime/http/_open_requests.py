"""The requests of one connection, and its idle timeout."""

import math
from typing import Generic, TypeVar

import trio

from ..lowlevel import Notifier
from ._server_state import ServerState

R = TypeVar("R")

# How many seconds an idle connection stays open during the drain. The client may have sent a
# request that has not arrived yet, and closing at once would lose it.
DRAIN_IDLE_TIMEOUT = 0.1

# A request may have arrived in time, and be unread because a loop was blocked. So a connection is
# given this many turns of the scheduler to read it, before it is closed for being idle.
TURNS_TO_READ = 3


class OpenRequests(Generic[R]):
    """A connection is idle while none is open, which includes a TLS handshake and a partial head.

    Moving a cancel scope's deadline for each request would be slow. So a request only notes the
    time, and `wait_for_idle_timeout` reads it when the old deadline has passed.

    Attributes:
        open: Those whose response is not over, and whose input has not ended.
        has_unread_body: Whether the last one to end did so before all of its body had arrived.
        may_be_read: Whether a response could reach the client after its input has ended. An
            HTTP/1.1 client may close only its sending half, which looks the same as a full close
            until a write fails.
    """

    def __init__(self, state: ServerState) -> None:
        self.open: set[R] = set()
        self.has_unread_body = False
        self.may_be_read = True
        self._state = state
        self._unanswered = 0
        self._changed = Notifier()
        self._last_ended_at = trio.current_time()
        self._is_finishing = False
        self._is_timer_stopped = False
        self._sleep_scope = trio.CancelScope()
        # Whether the timer would sleep past the deadline that the end of a request sets.
        self._must_wake = False

    def began(self, request: R) -> None:
        self._unanswered += 1
        self.open.add(request)

    def answered(self) -> None:
        """Note that a request will write no more. This may come before or after its end."""
        self._unanswered -= 1
        self._changed.notify()

    def ended(self, request: R, has_unread_body: bool) -> None:
        self.open.remove(request)
        self.has_unread_body = has_unread_body
        self._last_ended_at = self._state.now()
        if self._must_wake:
            self._sleep_scope.cancel()

    def rule_out_half_close(self) -> None:
        self.may_be_read = False
        self._changed.notify()

    async def finish(self) -> None:
        """Stop the timer. Wait until each request is answered, or no client can be reading."""
        self._is_finishing = True
        self._sleep_scope.cancel()
        await self._changed.wait_until(lambda: not (self._unanswered and self.may_be_read))

    def restart_timer(self) -> None:
        """Count from now, with the drain's timeout."""
        self._last_ended_at = self._state.now()
        self._sleep_scope.cancel()

    def stop_timer(self) -> None:
        self._is_timer_stopped = True

    def resume_timer(self, idle_since: float) -> None:
        """Count from *idle_since*. In the drain, count from now."""
        self._is_timer_stopped = False
        self._last_ended_at = self._state.now() if self._state.draining.is_set() else idle_since
        self._sleep_scope.cancel()

    async def wait_for_idle_timeout(self) -> bool:
        """Return true when the connection has been idle too long, or false after `finish`."""
        state, keep_alive = self._state, self._state.settings.keep_alive_timeout
        turns_given = 0
        while not self._is_finishing:
            timeout = DRAIN_IDLE_TIMEOUT if state.draining.is_set() else keep_alive
            is_busy = self.open or self._is_timer_stopped
            deadline = math.inf if is_busy else self._last_ended_at + timeout
            if deadline <= trio.current_time():
                if turns_given == TURNS_TO_READ:
                    return True
                turns_given += 1
                await trio.lowlevel.checkpoint()
                continue
            turns_given = 0
            self._must_wake = deadline == math.inf
            with trio.move_on_at(deadline) as self._sleep_scope:
                await trio.sleep_forever()
        return False

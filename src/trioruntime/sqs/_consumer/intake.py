"""Whether a consumer may take on messages: not while it is paused or lacks what it requires."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import trio

from ... import Component, Status
from ...lowlevel import call_in_trio, get_logger
from .capacity import PollStatus
from .leases import LeaseTable

logger = get_logger("trioruntime")

# The seconds between health checks of the required components.
CHECK_INTERVAL = 1

# A required component whose health check takes longer than this many seconds counts as down.
CHECK_TIMEOUT = 5


class Intake:
    """While the intake is closed, no poll and no handler begins.

    Messages that have been received stay hidden while a required component is down. A pause
    releases them, by way of `release_if_paused`.

    Attributes:
        suspended: Whether another component has closed it. That releases no message, because each
            release uses up a receive. The user's `resume` does not undo it.
        gates: What is asked before each handler begins.
    """

    _on_pause: Callable[[], None]

    def __init__(self, name: str, requires: Sequence[Component]) -> None:
        self.paused = False
        self.suspended = False
        self.gates: list[Callable[[], bool]] = []
        self._name = name
        self._requires = requires
        # With requirements, the intake is closed until their first check has passed.
        self._requirements_up = not requires
        self._down: list[str] = []
        self._listeners: list[Callable[[], None]] = []
        self._token: trio.lowlevel.TrioToken | None = None
        # Cancelling this scope makes `watch` check again at once.
        self._next_check = trio.CancelScope()

    @property
    def is_open(self) -> bool:
        return self._requirements_up and not self.paused and not self.suspended

    def attach(self, token: trio.lowlevel.TrioToken, on_pause: Callable[[], None]) -> None:
        """From now on, call *on_pause* and the `on_open` listeners on the thread of *token*."""
        # Another thread may call `pause` at any moment, and reads `_on_pause` if there is a token.
        # So the token is set last.
        self._on_pause = on_pause
        self._token = token

    @contextmanager
    def on_open(self, listener: Callable[[], None]) -> Iterator[None]:
        """Within the block, call *listener* whenever the intake may have opened."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def pause(self) -> None:
        """Close the intake. Any thread may call this, even before the consumer has opened."""
        self.paused = True
        if self._token is not None:
            call_in_trio(self._token, self._on_pause)

    def resume(self) -> None:
        """Undo `pause`. Any thread may call this."""
        self.paused = False
        if self._token is not None:
            call_in_trio(self._token, self._call_listeners)

    @contextmanager
    def gated_by(self, gate: Callable[[], bool]) -> Iterator[None]:
        """Within the block, begin a handler only if `gate()`. `unsuspend` makes it ask again."""
        self.gates.append(gate)
        try:
            yield
        finally:
            self.gates.remove(gate)
            self._call_listeners()

    def suspend(self) -> None:
        self.suspended = True

    def unsuspend(self) -> None:
        self.suspended = False
        self._call_listeners()

    def recheck(self) -> None:
        """Close until a new check has passed. A failed message may be the start of an outage."""
        if self._requires:
            self._requirements_up = False
            self._next_check.cancel()

    async def watch(self, stopping: trio.Event) -> None:
        """Check the required components regularly, until *stopping* is set."""
        while self._requires and not stopping.is_set():
            next_check = trio.CancelScope()
            self._next_check = next_check
            down = [each.name for each in self._requires if not await _is_up(each)]
            if not stopping.is_set():
                self._log_change(down)
                # If `recheck` was called during this check, the result may date from before the
                # failure. The intake then stays closed until the next check, which begins at once.
                self._requirements_up = not down and not next_check.cancel_called
                self._call_listeners()
            next_check.deadline = trio.current_time() + CHECK_INTERVAL
            with next_check:
                await stopping.wait()

    def _call_listeners(self) -> None:
        for listener in self._listeners:
            listener()

    def _log_change(self, down: list[str]) -> None:
        if down and not self._down:
            text = "%s has stopped polling, because %s is not UP"
            logger.warning(text, self._name, ", ".join(down))
        elif self._down and not down:
            logger.info("%s is polling again, since %s is UP", self._name, ", ".join(self._down))
        self._down = down


def release_if_paused(intake: Intake, polls: PollStatus, leases: LeaseTable) -> None:
    """During a pause, let other consumers have the messages whose handlers have not begun.

    Nothing is released while one of this consumer's polls is open, because that poll would receive
    the messages again. So this is called at the pause, and again at the end of each poll.
    """
    if intake.paused and not polls.open:
        leases.release_waiting()


async def _is_up(component: Component) -> bool:
    health = await component.health(timeout=CHECK_TIMEOUT)
    return health.status is Status.UP

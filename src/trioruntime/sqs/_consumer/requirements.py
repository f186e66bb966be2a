"""The gate that is closed while something that the handler needs is down."""

import trio

from ... import Component, Status
from ..._messaging.gate import Gate
from ...lowlevel import Notifier, get_logger
from .options import Options

logger = get_logger("trioruntime")

# The seconds between health checks of the required components.
CHECK_INTERVAL = 1

# A required component whose health check takes longer than this many seconds counts as down.
CHECK_TIMEOUT = 5


class Requirements(Gate):
    """Watches the components in `requires`, and any other from its outage until it is UP again.

    The messages that the consumer holds stay hidden while the gate is closed.
    """

    def __init__(self, name: str, options: Options) -> None:
        self._name = name
        self._requires = list(options.requires or ())
        self._in_outage: list[Component] = []
        # With requirements, the gate is closed until their first check has passed.
        self.allows_polls, self.must_be_asked = not self._requires, bool(self._requires)
        self._down: list[str] = []
        # Cancelling this scope makes `run` check again at once.
        self._next_check = trio.CancelScope()
        self._is_checked = False
        self._on_checked = Notifier()
        self._has_ended = False

    def recheck(self, unavailable: Component | None) -> None:
        """Close until a new check has passed. A failed message may be the start of an outage.

        *unavailable* is the component that the message's error names, if it names one.
        """
        if unavailable is not None and unavailable not in self._requires + self._in_outage:
            self._in_outage.append(unavailable)
        # During a stop no check follows, so only a known outage closes the gate.
        if (self._requires and not self._has_ended) or unavailable is not None:
            self._is_checked = False
            self._next_check.cancel()
            self._set(is_open=False)

    async def finds_outage(self) -> bool:
        """Say whether anything was down at the latest check, or may be at the one asked for."""
        if self._down:
            # It may be up again by the next check, although the handler has met its outage.
            return True
        await self._on_checked.wait_until(lambda: self._is_checked or self._has_ended)
        return bool(self._down) or not self._is_checked

    async def run(self, stopping: trio.Event) -> None:
        """Check the components regularly, until *stopping* is set."""
        self._has_ended = False
        try:
            while not stopping.is_set():
                next_check = self._next_check = trio.CancelScope()
                if self._requires or self._in_outage:
                    await self._check(stopping, next_check)
                    next_check.deadline = trio.current_time() + CHECK_INTERVAL
                with next_check:
                    await stopping.wait()
        finally:
            self._has_ended = True
            if stopping.is_set() and not (self._down or self._in_outage):
                self._set(is_open=True)
            self._on_checked.notify()

    async def _check(self, stopping: trio.Event, next_check: trio.CancelScope) -> None:
        down = [each for each in self._requires + self._in_outage if not await _is_up(each)]
        if stopping.is_set():
            return
        self._log_change([each.name for each in down])
        # If `recheck` was called during this check, a pass may date from before the failure. The
        # gate then stays closed until the next check, which begins at once.
        if down or not next_check.cancel_called:
            self._is_checked = True
            self._on_checked.notify()
            if not down:
                self._in_outage.clear()
            self._set(is_open=not down)

    def _set(self, *, is_open: bool) -> None:
        if is_open != self.allows_polls:
            self.allows_polls, self.must_be_asked = is_open, not is_open
            self.wake()

    def _log_change(self, down: list[str]) -> None:
        if down and not self._down:
            text = "%s has stopped polling, because %s is not UP"
            logger.warning(text, self._name, ", ".join(down))
        elif self._down and not down:
            logger.info("%s is polling again, since %s is UP", self._name, ", ".join(self._down))
        self._down = down


async def _is_up(component: Component) -> bool:
    health = await component.health(timeout=CHECK_TIMEOUT)
    return health.status is Status.UP

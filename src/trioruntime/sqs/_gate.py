"""Whether a consumer may take on messages: not while paused, or missing what it requires."""

from collections.abc import Callable, Sequence

import trio

from .._core.component import Component
from .._core.health import Status
from .._core.logs import logger

CHECK_EVERY = 1
CHECK_TIMEOUT = 5


class Gate:
    """While it is shut no poll and no handler begins. Messages already received are kept hidden.

    Attributes:
        on_open: Called whenever it opens.
    """

    def __init__(self, name: str, requires: Sequence[Component]) -> None:
        self.paused = False
        self._provided = not requires
        self.on_open: Callable[[], None] = lambda: None
        self._name = name
        self._requires = requires
        self._down: list[str] = []
        self._resting = trio.CancelScope()

    @property
    def is_open(self) -> bool:
        return self._provided and not self.paused

    def doubt(self) -> None:
        """Shut until a fresh check has passed: a failed message may be the start of an outage."""
        if self._requires:
            self._provided = False
            self._resting.cancel()

    async def watch(self, stopping: trio.Event) -> None:
        while self._requires and not stopping.is_set():
            resting = self._resting = trio.CancelScope()
            down = [each.name for each in self._requires if not await _is_up(each)]
            if not stopping.is_set():
                self._log(down)
                self._provided = not down and not resting.cancel_called
                self.on_open()
            resting.deadline = trio.current_time() + CHECK_EVERY
            with resting:
                await stopping.wait()

    def _log(self, down: list[str]) -> None:
        if down and not self._down:
            text = "%s has stopped polling, because %s is not UP"
            logger.warning(text, self._name, ", ".join(down))
        elif self._down and not down:
            logger.info("%s is polling again, since %s is UP", self._name, ", ".join(self._down))
        self._down = down


async def _is_up(component: Component) -> bool:
    return (await component.health(timeout=CHECK_TIMEOUT)).status is Status.UP

"""A stretch of a component's code, and the watch that holds it to a deadline."""

import trio

from .logs import logger
from .stacks import format_stacks, waiting_line


class Step:
    """Code that runs inside `scope` while another task runs `watch`.

    At the deadline the watch notes where the code is waiting, and cancels it. If the code is still
    there after *patience* more seconds it is stuck, and those who `wait` go on without it.
    """

    def __init__(self, doing: str) -> None:
        self.doing = doing
        self.scope = trio.CancelScope()
        self.begun = False
        self.stuck = False
        self.waiting_at = ""
        self.error: BaseException | None = None
        self._allowance = trio.CancelScope()
        self._finished = trio.Event()
        self._over = trio.Event()

    @property
    def running(self) -> bool:
        return self.begun and not self._finished.is_set()

    @property
    def cut_short(self) -> bool:
        return self.scope.cancelled_caught or self.stuck

    def limit(self, deadline: float) -> None:
        """Bring the deadline forward to *deadline*, if that is earlier."""
        self._allowance.deadline = min(self._allowance.deadline, deadline)

    def finish(self, error: BaseException | None = None) -> None:
        if not self._finished.is_set():
            self.error = error
            self._finished.set()

    async def wait(self) -> None:
        """Wait until the code, if it has begun, has finished or is stuck."""
        if self.begun:
            await self._over.wait()

    async def watch(self, name: str, task: trio.lowlevel.Task, patience: float) -> None:
        with self._allowance:
            await self._finished.wait()
        if self.running:
            self.waiting_at = waiting_line(task)
            self.scope.cancel()
            with trio.move_on_after(patience):
                await self._finished.wait()
        if self.running:
            self.stuck = True
            text = "%s is stuck %s, %g s after it was cancelled; going on without it.\n%s"
            logger.error(text, name, self.doing, patience, format_stacks(task))
        self._over.set()

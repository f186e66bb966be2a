"""One run of a component's hook, and the watcher that holds it to a deadline."""

import math
from typing import NamedTuple

import trio

from .logs import logger
from .stacks import format_stacks, waiting_line

# Leaving a nursery takes a turn of the scheduler, so a hook unwinds in about as many turns as it
# has nested nurseries.
UNWIND_TURNS = 20


class Limit(NamedTuple):
    """A hook is cancelled at *deadline*, and is stuck if it still runs at *stuck_at*.

    It is also stuck, and sooner, if it still runs `close_timeout` after it was cancelled.
    """

    deadline: float
    stuck_at: float = math.inf


class HookRun:
    """A hook runs inside `scope` while another task runs `watch`.

    At the deadline the watcher notes the line at which the hook waits, and then cancels it. The
    deadline is not set on `scope` itself, because the line would be gone before anyone read it.
    A hook that is still running some time after its cancellation is stuck, and those who `wait`
    go on without it.

    Attributes:
        doing: What the hook does, as a word for errors, such as "opening".
        waiting_at: The line at which the hook waited when it was cancelled; empty until then.
        error: What the hook raised.
    """

    def __init__(self, doing: str) -> None:
        self.doing = doing
        self.scope = trio.CancelScope()
        self.begun = False
        self.stuck = False
        self.waiting_at = ""
        self.error: BaseException | None = None
        self._task: trio.lowlevel.Task | None = None
        self._until_deadline = trio.CancelScope()
        self._until_stuck = trio.CancelScope()
        self._finished = trio.Event()
        self._finished_or_stuck = trio.Event()

    @property
    def running(self) -> bool:
        return self.begun and not self._finished.is_set()

    @property
    def cut_short(self) -> bool:
        """Whether the hook was stopped by its cancellation, or is stuck."""
        return self.scope.cancelled_caught or self.stuck

    def deadline(self) -> float:
        return self._until_deadline.deadline

    def describe(self) -> str:
        """Say what the hook, which is running, does and where."""
        return self.doing if self._task is None else f"{self.doing}, at {waiting_line(self._task)}"

    def begin(self) -> None:
        self.begun = True

    def shield(self) -> None:
        """Keep the cancellation of an enclosing run from reaching this one."""
        self.scope.shield = True

    def limit(self, deadline: float, stuck_at: float = math.inf) -> None:
        """Bring the two times of this run's `Limit` forward, where the new ones are earlier."""
        self._until_stuck.deadline = min(self._until_stuck.deadline, stuck_at)
        self._until_deadline.deadline = min(self._until_deadline.deadline, deadline)

    def abandon(self) -> None:
        """Cancel the hook, and let those who `wait` go on without a watcher."""
        self.scope.cancel()
        self._finished_or_stuck.set()

    def finish(self, error: BaseException | None = None) -> None:
        """Record how the hook ended. Only the first call counts."""
        if not self._finished.is_set():
            self.error = error
            self._finished.set()

    async def wait(self) -> None:
        """Wait until the hook, if it has begun, has finished or is stuck."""
        if self.begun:
            await self._finished_or_stuck.wait()

    async def watch(self, name: str, task: trio.lowlevel.Task, timeout: float) -> None:
        """Cancel the hook in *task* at the deadline. It is stuck *timeout* seconds after that."""
        self._task = task
        with self._until_deadline:
            await self._finished.wait()
        if self.running:
            self.waiting_at = waiting_line(task)
            self.scope.cancel()
            cancelled_at = trio.current_time()
            with trio.move_on_after(timeout), self._until_stuck:
                await self._finished.wait()
            if self._until_stuck.cancelled_caught:
                await self._let_it_unwind()
        if self.running:
            self.stuck = True
            text = "%s is stuck %s, %.3g s after it was cancelled; going on without it.\n%s"
            logger.error(
                text, name, self.doing, trio.current_time() - cancelled_at, format_stacks(task)
            )
        self._finished_or_stuck.set()

    async def _let_it_unwind(self) -> None:
        """Give a cancelled hook turns of the scheduler, which take no time to speak of.

        After Trio's thread was blocked, both times of the limit may have passed at once. A hook
        that heeds its cancellation must not be called stuck for that.
        """
        for _ in range(UNWIND_TURNS):
            if self.running:
                await trio.lowlevel.checkpoint()

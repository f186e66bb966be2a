"""The time by which a call must end, and the two ways in which a wait is ended at that time.

A cancel scope for each call would do, but it costs a fifth as much as the whole call. Most calls
wait only for a reply on an open connection. One `Timer` ends all such waits, and a call has a
cancel scope only while it waits for anything else.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio


class DeadlinePassed(Exception):
    """A wait was ended by its `Deadline`."""


class Deadline:
    """The deadline of one call, which is *at* that time on Trio's clock."""

    __slots__ = ("_on_abort", "at")

    def __init__(self, at: float) -> None:
        self.at = at
        self._on_abort: Callable[[], None] | None = None

    @property
    def was_aborted(self) -> bool:
        return self.at == -math.inf

    def abort(self) -> None:
        """Make the deadline pass now."""
        self.at = -math.inf
        if self._on_abort is not None:
            self._on_abort()

    def on_abort(self, callback: Callable[[], None] | None) -> None:
        self._on_abort = callback

    def raise_if_passed(self) -> None:
        if self.at <= trio.current_time():
            raise DeadlinePassed

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Cancel the block at the deadline, and then raise `DeadlinePassed`."""
        outer = self._on_abort
        with trio.CancelScope(deadline=self.at) as scope:
            self._on_abort = scope.cancel
            try:
                yield
            finally:
                self._on_abort = outer
        if scope.cancelled_caught:
            raise DeadlinePassed


class Timer:
    """Ends waits at their deadlines.

    A system task sleeps until the earliest deadline that it has been given. A wait that ends in
    time does not wake it, so a busy client wakes it about once in each timeout.
    """

    def __init__(self) -> None:
        self._waits: dict[Deadline, Callable[[], None]] = {}
        # This is infinite exactly when there is no task.
        self._wakes_at = math.inf
        self._sleep = trio.CancelScope()

    def watch(self, deadline: Deadline, end_wait: Callable[[], None]) -> None:
        """Call *end_wait* once *deadline* has passed, unless `forget` is called before."""
        self._waits[deadline] = end_wait
        deadline.on_abort(self._wake)
        if deadline.at < self._wakes_at:
            self._wake_at(deadline.at)

    def forget(self, deadline: Deadline) -> None:
        self._waits.pop(deadline, None)
        deadline.on_abort(None)

    def close(self) -> None:
        self._waits.clear()
        self._sleep.cancel()

    def _wake(self) -> None:
        self._wake_at(-math.inf)

    def _wake_at(self, time: float) -> None:
        if self._wakes_at == math.inf:
            self._sleep = trio.CancelScope()
            trio.lowlevel.spawn_system_task(self._run, name="AwsClient timeouts")
        self._wakes_at = self._sleep.deadline = time

    async def _run(self) -> None:
        try:
            with self._sleep:
                await trio.sleep_forever()
            now = trio.current_time()
            # If Trio's thread was blocked, a reply may have come meanwhile. Its task runs in the
            # next turn, before or after this one, so this task goes on only in the turn after.
            await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()
        finally:
            self._wakes_at = math.inf
        for deadline, end_wait in list(self._waits.items()):
            if deadline.at <= now:
                end_wait()
            elif deadline.at < self._wakes_at:
                self._wake_at(deadline.at)

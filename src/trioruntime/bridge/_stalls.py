"""Notices that a loop in another thread is blocked, which does not hold up Trio or its probes."""

import time

from ._task import LoopHandle

# A loop counts as blocked once it has left a callback waiting for this many seconds.
STALL_SECONDS = 5.0


class StallCheck:
    """Gives *loop* a callback at one check, and looks at the next whether it has run.

    A check never waits, so a loop that is busy for a moment does not make the service unready.
    """

    def __init__(self, loop: LoopHandle) -> None:
        self._loop = loop
        # Trio's thread sets this only while it is `None`, and the loop then clears it.
        self._asked_at: float | None = None

    def check(self) -> None:
        """Raise an error that names the blocking line, if the loop is blocked."""
        asked_at = self._asked_at
        if asked_at is None:
            # The loop keeps real time, even if Trio's clock is virtual.
            self._asked_at = time.monotonic()
            self._loop.call_soon(self._answer)
        elif (seconds := time.monotonic() - asked_at) >= STALL_SECONDS:
            raise RuntimeError(f"its loop has been blocked for {seconds:.1f} s{self._place()}")

    def _answer(self) -> None:
        self._asked_at = None

    def _place(self) -> str:
        for task in (*self._loop.unfinished_tasks(), *self._loop.loop_calls.copy()):
            if task.running_thread() and (stack := task.stack()):
                frame, line = stack[-1]
                return f", at {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        return ""

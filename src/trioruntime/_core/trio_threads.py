"""Makes `trio.from_thread` and `trio.testing` treat our threads as those of `trio.to_thread`.

Trio has no public way to do that, nor to learn whether a thread was given its cancellation. Nor
can a test fix the order of tasks, or end a shielded one. So this module uses private names of Trio,
which `tests/core/test_trio_threads.py` checks.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import NoReturn

import trio
from trio._core import _run
from trio._threads import PARENT_TASK_DATA, _track_active_thread
from trio.lowlevel import RaiseCancelT, Task, TrioToken


class ThreadCancellation:
    """Passes the cancellation of a task to the thread that works for it.

    Attributes:
        raise_cancel: Once the task is cancelled, this is the function that raises that.
        was_met: Whether `trio.from_thread.check_cancelled()` has raised in the thread.
    """

    __slots__ = ("_register", "raise_cancel", "was_met")

    def __init__(self) -> None:
        self._register: list[RaiseCancelT | None] = [None]
        self.raise_cancel: RaiseCancelT | None = None
        self.was_met = False

    def bind_thread(self) -> None:
        """Make `check_cancelled()` answer for this task in the current thread."""
        PARENT_TASK_DATA.cancel_register = self._register

    def cancel(self, raise_cancel: RaiseCancelT) -> None:
        """Make `check_cancelled()` raise, with the function that Trio gave to an abort function."""

        def record_and_raise() -> NoReturn:
            self.was_met = True
            raise_cancel()

        self.raise_cancel = raise_cancel
        self._register[0] = record_and_raise


def attach_thread(token: TrioToken) -> None:
    """Let `trio.from_thread.run` in this thread find Trio, and use a system task there."""
    PARENT_TASK_DATA.token = token
    PARENT_TASK_DATA.abandon_on_cancel = True


def detach_thread() -> None:
    """Undo `attach_thread` and `bind_thread`, before the thread goes back to Trio's cache."""
    vars(PARENT_TASK_DATA).clear()


def is_cancelled(task: Task) -> bool:
    """Say whether *task* is cancelled. Trio's public way visits every scope, which is slower."""
    return task._cancel_status.effectively_cancelled


def counted_as_active() -> contextlib.AbstractContextManager[None]:
    """Make `trio.testing.wait_all_threads_completed` wait for the block. Enter it in Trio."""
    return _track_active_thread()


@contextlib.contextmanager
def scheduling_by(chance: random.Random) -> Iterator[None]:
    """Have `chance.shuffle` alone order the tasks of each turn, which it is given oldest first."""
    settings = vars(_run)
    changed = {"_ALLOW_DETERMINISTIC_SCHEDULING": True, "_r": chance}
    previous = {name: settings[name] for name in changed}
    settings.update(changed)
    try:
        yield
    finally:
        settings.update(previous)


def remove_shields(task: Task, *, within: trio.CancelScope) -> None:
    """Unshield each scope between *task* and the enclosing scope *within*."""
    status = task._cancel_status
    while status.parent is not None and status._scope is not within:
        status._scope.shield = False
        status = status.parent

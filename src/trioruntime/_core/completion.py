"""Tells a task that finished its work despite a cancellation from one that swallowed it.

Both return normally from a cancelled scope. So code that completes despite a cancellation, as a
commit or a thread does, records that just before it returns. The record lasts only until the task
next yields to Trio, because that is where it would meet the cancellation.
"""

from contextvars import ContextVar

import trio

from .trio_threads import is_cancelled


class _Completion(trio.abc.Instrument):
    """Is current until the end of the task step in which it was made."""

    def __init__(self) -> None:
        self.is_current = True
        trio.lowlevel.add_instrument(self)

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self.is_current = False
        trio.lowlevel.remove_instrument(self)


_latest: ContextVar[_Completion | None] = ContextVar("latest_completion", default=None)


def record_completion() -> None:
    """Record that the current task's work ran to its end. Call this after the last `await`.

    Use it after shielded work, such as a commit. A handler that was cancelled meanwhile, and that
    returns with no further `await`, then has its message deleted.
    """
    if is_cancelled(trio.lowlevel.current_task()):
        _latest.set(_Completion())


def was_cut_short() -> bool:
    """For code that has just returned, say whether a cancellation may have left it unfinished."""
    if not is_cancelled(trio.lowlevel.current_task()):
        return False
    completion = _latest.get()
    return completion is None or not completion.is_current

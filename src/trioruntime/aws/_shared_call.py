"""Blocking work that several tasks can wait for, and that goes on if they are cancelled."""

import contextvars
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import outcome
import trio

from ..lowlevel import call_in_trio

T = TypeVar("T")


class SharedThreadCall(Generic[T]):
    """Runs *fn* in a thread, starting now, and hands its result to *on_success* in Trio's thread.

    Unlike `trio.to_thread.run_sync`, it belongs to no task. So its result outlives a cancelled
    caller, and a function that hangs costs one thread however many callers give up on it.
    """

    def __init__(self, fn: Callable[[], T], *, on_success: Callable[[T], None]) -> None:
        self._on_success = on_success
        self._token = trio.lowlevel.current_trio_token()
        self._finished = trio.Event()
        # The function runs in a copy of the caller's context. A log handler that calls AWS can
        # then recognise the botocore log lines that its own calls cause.
        run = partial(contextvars.copy_context().run, fn)
        trio.lowlevel.start_thread_soon(run, self._notify_trio, name="trioruntime.aws")

    @property
    def done(self) -> bool:
        return self._finished.is_set()

    async def wait(self) -> T:
        """Return what the function returned, or raise what it raised."""
        await self._finished.wait()
        # An outcome can be unwrapped only once, and several tasks may be waiting.
        if isinstance(self._outcome, outcome.Error):
            raise self._outcome.error
        return self._outcome.value

    def _notify_trio(self, ended: Any) -> None:
        # This runs in the thread, which may outlive `trio.run`. Nobody is waiting in that case.
        call_in_trio(self._token, self._finish, ended)

    def _finish(self, ended: "outcome.Maybe[T]") -> None:
        # The result is stored before the event is set, so a waiter that wakes up finds it stored.
        self._outcome = ended
        if isinstance(ended, outcome.Value):
            self._on_success(ended.value)
        self._finished.set()

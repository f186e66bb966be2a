"""Blocking work that several tasks can wait for, and that goes on if they are cancelled."""

import contextvars
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

import trio

T = TypeVar("T")


class SharedThreadCall(Generic[T]):
    """Runs *fn* in a thread, starting now, and hands its result to *on_success* in Trio's thread.

    Unlike `trio.to_thread.run_sync`, it belongs to no task. So its result outlives a cancelled
    caller, and a function that hangs costs one thread however many callers give up on it.
    """

    # The thread sets either this or `_error`. Trio's thread reads them only after it has ended.
    _value: T

    def __init__(self, fn: Callable[[], T], *, on_success: Callable[[T], None]) -> None:
        self._fn = fn
        self._on_success = on_success
        self._token = trio.lowlevel.current_trio_token()
        self._finished = trio.Event()
        self._error: Exception | None = None
        # The function runs in a copy of the caller's context. A log handler that calls AWS can
        # then recognise the botocore log lines that its own calls cause.
        run = partial(contextvars.copy_context().run, self._run)
        trio.lowlevel.start_thread_soon(run, self._notify_trio, name="trioruntime.aws")

    @property
    def done(self) -> bool:
        return self._finished.is_set()

    async def wait(self) -> T:
        """Return what the function returned, or raise what it raised."""
        await self._finished.wait()
        if self._error is not None:
            raise self._error
        return self._value

    def _run(self) -> None:
        try:
            self._value = self._fn()
        except Exception as error:
            self._error = error

    def _notify_trio(self, _: object) -> None:
        # This runs in the thread, which may outlive `trio.run`. Nobody is waiting in that case.
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._finish)

    def _finish(self) -> None:
        # The result is stored before the event is set, so a waiter that wakes up finds it stored.
        if self._error is None:
            self._on_success(self._value)
        self._finished.set()

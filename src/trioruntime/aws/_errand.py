"""Blocking work that several tasks can wait for, and that any of them can walk away from."""

import contextvars
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

import trio

T = TypeVar("T")


class Errand(Generic[T]):
    """Runs *fn* in a thread, starting now, and hands its result to *on_success* in Trio's thread.

    Unlike `trio.to_thread.run_sync`, it belongs to no task. So its result outlives a cancelled
    caller, and a function that hangs costs one thread however many callers give up on it.
    """

    _value: T

    def __init__(self, fn: Callable[[], T], *, on_success: Callable[[T], None]) -> None:
        self._fn = fn
        self._on_success = on_success
        self._token = trio.lowlevel.current_trio_token()
        self._finished = trio.Event()
        self._error: Exception | None = None
        # In the caller's context, a log shipper can tell which of botocore's lines it has caused.
        run = partial(contextvars.copy_context().run, self._run)
        trio.lowlevel.start_thread_soon(run, self._report, name="trioruntime.aws")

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

    def _report(self, _: object) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._finish)

    def _finish(self) -> None:
        if self._error is None:
            self._on_success(self._value)
        self._finished.set()

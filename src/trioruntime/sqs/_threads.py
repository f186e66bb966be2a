"""Plain `def` handlers, in threads that cannot be cancelled, only waited for or abandoned."""

import contextlib
import inspect
import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import trio

from .._core.threads import fulfil


class Threads:
    """Runs handlers in threads. The caller of `run` holds a token of `limiter`."""

    def __init__(self, limiter: trio.CapacityLimiter) -> None:
        self.limiter = limiter
        self._unlimited = trio.CapacityLimiter(math.inf)
        self._waits: set[trio.CancelScope] = set()

    async def run(self, handler: Callable[[Any], Any], argument: Any) -> None:
        """Call *handler*. If cancelled, wait for the thread all the same and give its result.

        The thread sees the cancellation at `trio.from_thread.check_cancelled()`.
        """
        call: Future[Any] = Future()
        try:
            await trio.to_thread.run_sync(
                fulfil, call, handler, argument, abandon_on_cancel=True, limiter=self._unlimited
            )
        except trio.Cancelled:  # noqa: ASYNC103 - as in Trio, a result outranks a cancellation
            if call.cancel() or not await self._outlast(call):  # noqa: ASYNC102 - shielded within
                raise
        # A lambda around an async function has done nothing yet, and must not be acknowledged.
        if inspect.isawaitable(result := call.result()):
            await result

    def abandon(self) -> None:
        """Stop waiting for cancelled threads."""
        for wait in self._waits:
            wait.cancel()

    async def _outlast(self, call: Future[Any]) -> bool:
        token, ended = trio.lowlevel.current_trio_token(), trio.Event()

        def announce(_: object) -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(ended.set)  # Behind any verdict that the thread has given.

        call.add_done_callback(announce)
        # The deadline of this shield is `abandon`, `close_timeout` after the drain's.
        with trio.CancelScope(shield=True) as wait:
            self._waits.add(wait)
            await ended.wait()
        self._waits.remove(wait)
        return ended.is_set()

"""Lets a thread or another event loop wait for a send, which runs in a Trio task of its own."""

from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

import sniffio
import trio

from .errors import LifecycleError
from .threads import call_in_trio

T = TypeVar("T")

# Trio cannot wake a thread whose task is cancelled, so a waiting thread asks this often.
CANCEL_CHECK_INTERVAL = 0.05


class PortalCall(Generic[T]):
    """Runs `fn()` in the Trio run of *token*. Call `wait_in_thread` or `wait_in_loop`, once.

    The caller always gets an outcome: Trio runs every callback that it has accepted, and cancels
    its system tasks when it ends. The task is not in the publisher's nursery, because the close
    would then cancel it before it had handed over the results of the final flush.

    Args:
        name: The publisher's name, for errors.
    """

    def __init__(
        self, name: str, token: trio.lowlevel.TrioToken, fn: Callable[[], Awaitable[T]]
    ) -> None:
        self._name = name
        self._token = token
        self._fn = fn
        self._scope = trio.CancelScope()
        self._outcome = Future[T]()

    def wait_in_thread(self) -> T:
        """Block until the result. In a thread of a cancelled Trio task, raise `trio.Cancelled`."""
        is_cancellable = _check_cancelled()
        try:
            self._start()
            while True:
                try:
                    self._outcome.exception(CANCEL_CHECK_INTERVAL if is_cancellable else None)
                except TimeoutError:
                    _check_cancelled()
                else:
                    return self._outcome.result()
        finally:
            self._cancel_if_unfinished()

    async def wait_in_loop(self) -> T:
        """Await the result in asyncio, or in another run of Trio. A cancellation is passed on."""
        if sniffio.current_async_library() == "trio":
            return await trio.to_thread.run_sync(self.wait_in_thread)
        import asyncio  # A program without asyncio code does not pay for this import.

        try:
            self._start()
            return await asyncio.wrap_future(self._outcome, loop=asyncio.get_running_loop())
        finally:
            self._cancel_if_unfinished()

    def _start(self) -> None:
        try:
            self._token.run_sync_soon(self._spawn)
        except trio.RunFinishedError:
            self._fail(self._ended_error())

    def _cancel_if_unfinished(self) -> None:
        if self._outcome.cancel():
            call_in_trio(self._token, self._scope.cancel)

    def _spawn(self) -> None:
        try:
            trio.lowlevel.spawn_system_task(self._run, name=f"{self._name} send")
        except RuntimeError:  # Trio is ending, and starts no more tasks.
            self._fail(self._ended_error())

    async def _run(self) -> None:
        try:
            with self._scope:
                result = await self._fn()
                # This is false if the caller has stopped waiting.
                if self._outcome.set_running_or_notify_cancel():
                    self._outcome.set_result(result)
        except Exception as error:
            self._fail(error)
        except trio.Cancelled:
            self._fail(self._ended_error())
            raise

    def _fail(self, error: Exception) -> None:
        if self._outcome.set_running_or_notify_cancel():
            self._outcome.set_exception(error)

    def _ended_error(self) -> LifecycleError:
        return LifecycleError(f"{self._name} has closed, and Trio has ended")


def _check_cancelled() -> bool:
    """Raise `trio.Cancelled` if this thread's task is cancelled. Return whether it has a task."""
    try:
        trio.from_thread.check_cancelled()
    except RuntimeError:
        return False
    return True

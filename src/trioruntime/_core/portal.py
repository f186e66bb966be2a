"""Lets a thread or another event loop wait for a call that runs in a Trio task of its own."""

import contextvars
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

import sniffio
import trio

from .errors import LifecycleError, flatten_group
from .threads import call_in_trio

T = TypeVar("T")

# Trio cannot wake a thread whose task is cancelled, so a waiting thread asks this often.
CANCEL_CHECK_INTERVAL = 0.05


class PortalCall(Generic[T]):
    """Runs `fn()` in the Trio run of *token*. Call `start` or one of the waits, once.

    The caller always gets an outcome: Trio runs every callback that it has accepted, and cancels
    its system tasks when it ends.

    Args:
        closed_text: The text of the `LifecycleError` for a call that its nursery, or the end of
            Trio, has refused or cancelled.
        name: The task's name, which by default is that of *fn*.
        nursery: Where the task runs. Without one it is a system task.
        context: The context variables of a task in *nursery*.
    """

    def __init__(
        self,
        token: trio.lowlevel.TrioToken,
        fn: Callable[[], Awaitable[T]],
        closed_text: str,
        *,
        name: str | None = None,
        nursery: trio.Nursery | None = None,
        context: contextvars.Context | None = None,
    ) -> None:
        self._token = token
        self._fn = fn
        self._name = name or fn
        self._closed_text = closed_text
        self._start_soon: Callable[..., object] = (
            trio.lowlevel.spawn_system_task if nursery is None else nursery.start_soon
        )
        self._context = contextvars.Context() if context is None else context
        self._scope = trio.CancelScope()
        self._outcome = Future[T]()

    def start(self) -> Future[T]:
        """Start the call and return its outcome. Cancelling that does not cancel the call."""
        try:
            self._token.run_sync_soon(self._spawn)
        except trio.RunFinishedError:
            self._fail(LifecycleError(self._closed_text))
        return self._outcome

    def wait_in_thread(self) -> T:
        """Block until the result. In a thread of a cancelled Trio task, raise `trio.Cancelled`."""
        is_cancellable = _check_cancelled()
        try:
            self.start()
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
            return await asyncio.wrap_future(self.start(), loop=asyncio.get_running_loop())
        finally:
            self._cancel_if_unfinished()

    def _cancel_if_unfinished(self) -> None:
        if self._outcome.cancel():
            call_in_trio(self._token, self._scope.cancel)

    def _spawn(self) -> None:
        try:
            self._context.run(self._start_soon, self._run, name=self._name)
        except RuntimeError:  # The nursery has closed, or Trio is ending.
            self._fail(LifecycleError(self._closed_text))

    async def _run(self) -> None:
        try:
            with self._scope:
                # A nursery that is being cancelled still takes new tasks.
                await trio.lowlevel.checkpoint_if_cancelled()
                result = await self._fn()
                # This is false if the caller has stopped waiting.
                if self._outcome.set_running_or_notify_cancel():
                    self._outcome.set_result(result)
        except BaseException as error:  # noqa: ASYNC103 - a cancellation is raised again below
            if any(
                isinstance(each, trio.Cancelled | KeyboardInterrupt)
                for each in flatten_group(error)
            ):
                self._fail(LifecycleError(self._closed_text))
                raise
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if self._outcome.set_running_or_notify_cancel():
            self._outcome.set_exception(error)


def _check_cancelled() -> bool:
    """Raise `trio.Cancelled` if this thread's task is cancelled. Return whether it has a task."""
    try:
        trio.from_thread.check_cancelled()
    except RuntimeError:
        return False
    return True

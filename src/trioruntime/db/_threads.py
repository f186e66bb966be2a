"""Runs a blocking driver's calls in Trio's threads."""

import contextvars
from collections.abc import Callable

import outcome
import sniffio
import trio

from .._core.trio_threads import ThreadCancellation, attach_thread, counted_as_active, detach_thread
from ..lowlevel import call_in_trio


@trio.lowlevel.enable_ki_protection
async def run_in_thread(fn: Callable[[], None]) -> None:
    """Like `trio.to_thread.run_sync` with `abandon_on_cancel`, but with no limiter.

    That function also takes a turn of the scheduler and renames its thread twice, which adds a
    tenth to the cost of a short transaction.

    The permits already bound the threads: each transaction has one, and a cancelled caller uses one
    more to interrupt it. With a limit, an interrupt could wait for the thread that it must stop.
    """
    await trio.lowlevel.checkpoint_if_cancelled()
    task, token = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()
    cancellation = ThreadCancellation()

    def work() -> None:
        # Libraries would otherwise take this thread to be running an event loop.
        sniffio.current_async_library_cvar.set(None)
        attach_thread(token)
        cancellation.bind_thread()
        try:
            fn()
        finally:
            detach_thread()

    def wake(result: outcome.Outcome[None]) -> None:
        if cancellation.raise_cancel is None:
            trio.lowlevel.reschedule(task, result)

    def abort(raise_cancel: trio.lowlevel.RaiseCancelT) -> trio.lowlevel.Abort:
        cancellation.cancel(raise_cancel)
        return trio.lowlevel.Abort.SUCCEEDED

    context = contextvars.copy_context()
    with counted_as_active():
        trio.lowlevel.start_thread_soon(
            lambda: context.run(work), lambda result: call_in_trio(token, wake, result)
        )
        await trio.lowlevel.wait_task_rescheduled(abort)

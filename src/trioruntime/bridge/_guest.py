"""Running a component inside an asyncio program, which is called the host.

Trio runs in a thread of its own. This is not Trio's guest mode.
"""

import asyncio
import contextvars
import signal
import sys
import threading
import traceback
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

from .. import Component
from .._core.component import lifecycle_of, require_component
from .._core.threads import run_into_future
from ..lowlevel import call_in_trio, get_logger
from ._loops import host_loop

logger = get_logger("trioruntime")

ComponentT = TypeVar("ComponentT", bound=Component)


@asynccontextmanager
async def running_in_asyncio(app: ComponentT) -> AsyncIterator[ComponentT]:
    """Like `app.running()`, from asyncio. Trio runs in a thread, and bridges use this loop.

    If the App fails, the block is cancelled at once and the failure is raised. In the lifespan of
    an ASGI app, the server is also stopped, with SIGTERM. Signals are left to the host.
    """
    require_component("running_in_asyncio", app)
    trio_thread = TrioThread(app)
    task = asyncio.current_task()
    assert task is not None
    # The caller's task may be cancelled for the App's failure only while it is in the block.
    # Before and after the block it is waiting here, and finds the failure by itself.
    in_block = False
    cancelled_for_failure = False
    in_lifespan = _is_in_asgi_lifespan()

    def cancel_block_if_failed(ended: "asyncio.Future[None]") -> None:
        nonlocal cancelled_for_failure
        if ended.exception() and in_block:
            cancelled_for_failure = task.cancel()
            if in_lifespan:
                _stop_the_server(app.name)

    trio_thread.ended.add_done_callback(cancel_block_if_failed)
    try:
        await asyncio.wait(
            [trio_thread.started, trio_thread.ended], return_when=asyncio.FIRST_COMPLETED
        )
        failed_to_start = trio_thread.ended.done() and trio_thread.ended.exception()
        if not failed_to_start:
            in_block = True
            yield app
    except asyncio.CancelledError:  # noqa: ASYNC103 - the App's failure may be raised instead
        # If the cancellation was made above, withdraw it, and the last line raises the failure.
        # The host may have cancelled the task at the same time. `uncancel` returns how many
        # requests remain, and those must still be honoured.
        if not cancelled_for_failure or task.uncancel() > 0:
            trio_thread.cancel()
            raise
    finally:
        in_block = False
        await trio_thread.stop()  # noqa: ASYNC102 - asyncio cancels only once
    trio_thread.ended.result()


def _is_in_asgi_lifespan() -> bool:
    """Say whether one of the callers has the `scope` of a lifespan, as ASGI apps and servers do."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if "scope" in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars):
            scope = frame.f_locals.get("scope")
            if isinstance(scope, dict) and scope.get("type") == "lifespan":
                return True
    return False


def _stop_the_server(name: str) -> None:
    """Ask the ASGI server on this thread to stop. It ignores a lifespan that fails after the start.

    A server that owns its process handles SIGTERM on the main thread. A test client does not, and
    the signal would kill the tests.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and callable(signal.getsignal(signal.SIGTERM)):
        logger.error("%s has failed, so its ASGI server is being stopped with SIGTERM", name)
        signal.raise_signal(signal.SIGTERM)


class TrioThread:
    """A thread in which Trio runs *app*. Making one starts it. Use it from the host's loop.

    Attributes:
        started: Done once *app* is running. It is never done if the start fails.
        ended: Done when `trio.run` has returned, with the exception if it raised one.
    """

    def __init__(self, app: Component) -> None:
        self._app = app
        self._loop = asyncio.get_running_loop()
        self._scope = trio.CancelScope()
        self._token = Future[trio.lowlevel.TrioToken]()
        outcome = Future[None]()
        # Every Trio task inherits this context, which is how a bridge finds the host's loop.
        context = contextvars.copy_context()
        context.run(host_loop.set, self._loop)
        self.started: asyncio.Future[None] = self._loop.create_future()
        self.ended = asyncio.wrap_future(outcome)

        def run_trio() -> None:
            context.run(run_into_future, outcome, trio.run, self._serve)

        threading.Thread(target=run_trio, name="trioruntime", daemon=True).start()

    def cancel(self) -> None:
        """Cancel the App, which then closes without draining. This does not wait."""

        def cancel_in(token: Future[trio.lowlevel.TrioToken]) -> None:
            call_in_trio(token.result(), self._scope.cancel)

        # The thread may not have started Trio yet. In that case the callback runs when it has.
        self._token.add_done_callback(cancel_in)

    async def stop(self) -> None:
        """Stop gracefully and wait. A cancellation skips the drain, and is raised afterwards."""
        self._app.request_stop()
        try:
            await asyncio.wait([self.ended])
        except asyncio.CancelledError:
            self.cancel()
            await asyncio.wait([self.ended])  # noqa: ASYNC102 - the App's timeouts bound it
            raise

    async def _serve(self) -> None:
        self._token.set_result(trio.lowlevel.current_trio_token())
        with self._scope:
            async with self._app.running():
                self._loop.call_soon_threadsafe(self.started.set_result, None)
                await lifecycle_of(self._app).wait_stopped()

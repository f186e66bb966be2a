"""Running a component from an asyncio program."""

import asyncio
import contextvars
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

from .._core.component import Component, require_component
from .._core.threads import call_in_trio, fulfil
from ._loops import host_loop

ComponentT = TypeVar("ComponentT", bound=Component)


@asynccontextmanager
async def running_in_asyncio(app: ComponentT) -> AsyncIterator[ComponentT]:
    """Like `app.running()`, from asyncio. Trio runs in a thread, and bridges use this loop.

    If the App fails, the block is cancelled at once and the failure is raised. Signals are left
    to the host.
    """
    require_component("running_in_asyncio", app)
    guest, task = Guest(app), asyncio.current_task()
    assert task is not None
    inside = interrupted = False

    def interrupt_if_failed(ended: "asyncio.Future[None]") -> None:
        nonlocal interrupted
        if ended.exception() and inside:
            interrupted = task.cancel()

    guest.ended.add_done_callback(interrupt_if_failed)
    try:
        await asyncio.wait([guest.started, guest.ended], return_when=asyncio.FIRST_COMPLETED)
        if inside := not (guest.ended.done() and guest.ended.exception()):
            yield app
    except asyncio.CancelledError:  # noqa: ASYNC103 - unless it was ours, for the failure below
        if not interrupted or task.uncancel():
            guest.cancel()
            raise
    finally:
        inside = False
        await guest.stop()  # noqa: ASYNC102 - asyncio cancels only once
    guest.ended.result()


class Guest:
    """A run of Trio that serves *app*."""

    def __init__(self, app: Component) -> None:
        self._app = app
        self._loop = asyncio.get_running_loop()
        self._scope = trio.CancelScope()
        self._token = Future[trio.lowlevel.TrioToken]()
        run, context = Future[None](), contextvars.copy_context()
        context.run(host_loop.set, self._loop)
        self.started: asyncio.Future[None] = self._loop.create_future()
        self.ended = asyncio.wrap_future(run)
        args = fulfil, run, trio.run, self._serve
        threading.Thread(target=context.run, args=args, name="trioruntime", daemon=True).start()

    def cancel(self) -> None:
        def cancel_in(token: Future[trio.lowlevel.TrioToken]) -> None:
            call_in_trio(token.result(), self._scope.cancel)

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
                await self._app._lifecycle.stopped.wait()

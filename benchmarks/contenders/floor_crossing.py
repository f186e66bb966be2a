"""The least that it takes for a Trio task to wait for another thread. Nothing can be cancelled."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import outcome
import trio
from trio.lowlevel import Abort, current_task, reschedule, wait_task_rescheduled

T = TypeVar("T")


async def wait_for_thread(start: Callable[[Callable[[T], None]], object]) -> T:
    """Call *start* with a function, and return the value that some thread then gives to that."""
    token, task = trio.lowlevel.current_trio_token(), current_task()
    start(lambda value: token.run_sync_soon(reschedule, task, outcome.Value(value)))
    return await wait_task_rescheduled(lambda _: Abort.FAILED)


class LoopThread:
    """An asyncio loop in a thread, which runs until the process ends."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_task_factory(getattr(asyncio, "eager_task_factory", None))  # Python 3.12.
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        def start(wake: Callable[[asyncio.Task[T]], None]) -> None:
            self.loop.create_task(work).add_done_callback(wake)

        task = await wait_for_thread(lambda wake: self.loop.call_soon_threadsafe(start, wake))
        return task.result()

"""Runs many callbacks for each pass through trio-asyncio's queue, which is slow."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context

# A turn runs the callbacks that are ready, then those that they scheduled, and so on for this many
# rounds. Two rounds create a task, run its first step and see whether it has ended.
MAX_ROUNDS = 4

# A turn also ends after this many seconds, so that slow callbacks delay Trio only one at a time.
MAX_TURN_SECONDS = 0.005


class ReadyCallback:
    """What `call_soon` returns. It has the methods of `asyncio.Handle`, and costs less to make."""

    __slots__ = ("args", "callback", "context")

    def __init__(
        self, callback: Callable[..., object], args: tuple[object, ...], context: Context
    ) -> None:
        self.callback: Callable[..., object] | None = callback
        self.args = args
        self.context = context

    def cancel(self) -> None:
        self.callback, self.args = None, ()

    def cancelled(self) -> bool:
        return self.callback is None

    def get_context(self) -> Context:
        return self.context


class ReadyQueue:
    """Replaces the `call_soon` of trio-asyncio's *loop*.

    trio-asyncio passes through Trio's scheduler and a new cancel scope for every callback, and
    each step of an asyncio task is one callback. With this queue it does so once for each turn.
    Callbacks still run in the order in which they were scheduled.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._call_soon_unbatched = loop.call_soon
        self._handles: deque[ReadyCallback] = deque()
        # Invariant: while there are handles, a turn is running or is in trio-asyncio's queue.
        self._has_turn = False
        # A turn must not keep alive the context of the code that happened to schedule it.
        self._context = Context()

    def call_soon(
        self,
        callback: Callable[..., object],
        *args: object,
        context: Context | None = None,
    ) -> ReadyCallback:
        if not self._has_turn:
            self._schedule_turn()
        handle = ReadyCallback(callback, args, copy_context() if context is None else context)
        self._handles.append(handle)
        return handle

    def _schedule_turn(self) -> None:
        # This raises if the loop has closed, so the flag is set afterwards.
        self._call_soon_unbatched(self._run_turn, context=self._context)
        self._has_turn = True

    def _run_turn(self) -> None:
        handles = self._handles
        now = time.perf_counter
        deadline = now() + MAX_TURN_SECONDS
        try:
            for _ in range(MAX_ROUNDS):
                for _ in range(len(handles)):
                    handle = handles.popleft()
                    try:
                        if handle.callback is not None:
                            handle.context.run(handle.callback, *handle.args)
                    except KeyboardInterrupt:
                        raise
                    except BaseException as error:  # noqa: ASYNC103 - asyncio's loop logs it too
                        report = {"message": "a callback failed", "exception": error}
                        self._loop.call_exception_handler(report)
                    if now() > deadline:
                        return
        finally:
            self._has_turn = False
            if handles:
                self._schedule_turn()

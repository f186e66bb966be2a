"""Runs blocking handlers in threads, and crosses to those threads once for many calls.

`trio.to_thread.run_sync` wakes a thread for each call, and then wakes Trio for each result. That
costs several times as much as the rest of a message. Here, calls wait in a queue. A worker runs one
after another until the queue is empty, and hands their results to Trio together.

A handler may block, so a worker never begins one while other calls or results depend on it. It
first makes sure that a spare worker is on its way. The spare gets the GIL as soon as the handler
blocks. It hands over the results, takes the next call, and starts another spare if it has to.

Handlers that compute in Python gain nothing from more threads, and they delay Trio's. So a spare
that was slow to get the GIL checks whether it is crowded, and if so gives the queued calls back to
their tasks. Those calls are held back: they begin one at a time, each when there is room.

Workers come from Trio's thread cache, which keeps an idle thread for some seconds.
"""

import contextlib
import contextvars
import inspect
import itertools
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import outcome
import sniffio
import trio
from trio.lowlevel import Abort, RaiseCancelT, Task, current_task, reschedule, wait_task_rescheduled

from ..._core.threads import Stack, thread_stack
from ..._core.trio_threads import (
    ThreadCancellation,
    attach_thread,
    counted_as_active,
    detach_thread,
    is_cancelled,
)
from ...lowlevel import call_in_trio, record_completion
from . import gil

Waiting = Callable[[], contextlib.AbstractContextManager[object]]

# The result of a call that a worker has given back without running it.
_HELD_BACK = object()

# For this many seconds after the GIL was found crowded, new calls wait behind the held ones. With
# no such limit, a backlog would go on beginning one call at a time, which is slower.
CROWDED_SECONDS = 1.0


class _Call:
    """One call of a handler, and the task that waits for it.

    Attributes:
        thread_id: The thread that is running the handler, while one is.
    """

    __slots__ = ("_argument", "_context", "_handler", "cancellation", "task", "thread_id")

    def __init__(self, task: Task, handler: Callable[[Any], Any], argument: Any) -> None:
        self.task = task
        self.cancellation = ThreadCancellation()
        self.thread_id: int | None = None
        self._handler = handler
        self._argument = argument
        self._context = contextvars.copy_context()
        if sniffio.current_async_library_cvar.get() is not None:
            # Libraries would otherwise take the thread to be running an event loop.
            self._context.run(sniffio.current_async_library_cvar.set, None)

    def run(self) -> outcome.Outcome[Any]:
        self.cancellation.bind_thread()
        self.thread_id = threading.get_ident()
        try:
            return outcome.Value(self._context.run(self._handler, self._argument))
        except BaseException as error:  # noqa: ASYNC103 - the call's task raises it
            return outcome.Error(error)  # noqa: ASYNC104
        finally:
            self.thread_id = None


_Results = list[tuple[_Call, outcome.Outcome[Any]]]


class HandlerThreads:
    """Runs handlers in threads. If there is a `limiter`, the caller of `run` holds a token."""

    def __init__(self, limiter: trio.CapacityLimiter | None) -> None:
        self.limiter = limiter
        # Only Trio's thread uses these. A task is a key until it has been rescheduled.
        self._calls: dict[Task, _Call] = {}
        # What is to be done when the thread ends that a task has stopped waiting for.
        self._abandoned: dict[Task, list[Callable[[], None]]] = {}
        self._counted_as_active = contextlib.ExitStack()
        # The count includes the call that has the turn.
        self._held_back = 0
        self._turn = trio.Semaphore(1)
        # The call that was held back and is about to begin. Workers read this too.
        self._call_with_turn: _Call | None = None
        # Handlers may be using all of Trio's default limiter.
        self._measuring = trio.CapacityLimiter(math.inf)
        # Any thread may assign this.
        self._crowded_until = 0.0
        # The lock guards the three fields below it. Invariant: while there are queued calls or
        # results, a spare is on its way, or some worker is between two handlers.
        self._lock = threading.Lock()
        self._queued: deque[_Call] = deque()
        self._results: _Results = []
        self._has_spare = False

    async def run(
        self,
        handler: Callable[[Any], Any],
        argument: Any,
        waiting: Waiting = contextlib.nullcontext,
    ) -> Any:
        """Call *handler* and return its result, after awaiting that if it is awaitable.

        If cancelled, this waits for the thread all the same. The thread sees the cancellation at
        `trio.from_thread.check_cancelled()`. If it returns without having seen it, its completion
        is recorded.

        Args:
            waiting: Makes a block in which the caller stays for as long as the call is held back.
                A call that is cancelled there never runs. The block must not absorb that.
        """
        task = current_task()
        if is_cancelled(task):
            await trio.lowlevel.checkpoint()
        call = _Call(task, handler, argument)

        def abort(raise_cancel: RaiseCancelT) -> Abort:
            call.cancellation.cancel(raise_cancel)
            # A call that has begun is waited for until `abandon`.
            return Abort.SUCCEEDED if self._withdraw(call) else Abort.FAILED

        result = _HELD_BACK
        if not (self._held_back and time.monotonic() < self._crowded_until):
            self._submit(call)
            result = await wait_task_rescheduled(abort)
        if result is _HELD_BACK:
            await self._wait_for_turn(call, waiting)
            self._submit(call)
            result = await wait_task_rescheduled(abort)
        # A lambda around an async function has done nothing yet, and must not be acknowledged.
        if result is not None and inspect.isawaitable(result):
            return await result
        if is_cancelled(task) and not call.cancellation.was_met:
            record_completion()
        return result

    def stack(self, task: Task) -> Stack:
        """Return the frames of the handler for which *task* waits in `run`, if there is one."""
        if (call := self._calls.get(task)) is None:
            return []
        frames = thread_stack(call.thread_id)
        if call.thread_id is None:
            # The thread may be running another call by now.
            return []
        # The frames before this one belong to the worker.
        outermost = _Call.run.__code__
        return list(itertools.dropwhile(lambda each: each[0].f_code is not outermost, frames))

    def abandon(self) -> None:
        """Stop waiting for cancelled threads. Call this once the stop has given them up."""
        for call in list(self._calls.values()):
            if raise_cancel := call.cancellation.raise_cancel:
                self._forget(call)
                self._abandoned[call.task] = []
                reschedule(call.task, outcome.capture(raise_cancel))

    def after_thread(self, task: Task, action: Callable[[], None]) -> None:
        """Call *action* now or, if *task* has abandoned a thread, once that has ended."""
        if task in self._abandoned:
            self._abandoned[task].append(action)
        else:
            action()

    async def _wait_for_turn(self, call: _Call, waiting: Waiting) -> None:
        """Wait until the calls that were held back earlier have begun, and there is room."""
        self._held_back += 1
        try:
            with waiting():
                await self._turn.acquire()
                self._call_with_turn = call
                await trio.to_thread.run_sync(
                    self._wait_for_room, abandon_on_cancel=True, limiter=self._measuring
                )
                await trio.lowlevel.checkpoint_if_cancelled()
        except BaseException:
            if call is self._call_with_turn:
                self._pass_turn(call)
            else:
                self._held_back -= 1
            raise

    def _pass_turn(self, call: _Call) -> None:
        if call is self._call_with_turn:
            self._call_with_turn = None
            self._held_back -= 1
            self._turn.release()

    def _submit(self, call: _Call) -> None:
        if not self._calls:
            self._counted_as_active.enter_context(counted_as_active())
        self._calls[call.task] = call
        with self._lock:
            self._queued.append(call)
            if self._has_spare:
                return
            self._has_spare = True
        self._start_spare(trio.lowlevel.current_trio_token())

    def _withdraw(self, call: _Call) -> bool:
        """Take *call* back unless a worker has it, and say whether it was taken back."""
        with self._lock:
            if call not in self._queued:
                return False
            self._queued.remove(call)
        self._forget(call)
        return True

    def _forget(self, call: _Call) -> None:
        del self._calls[call.task]
        if call is self._call_with_turn:  # The call has ended without having begun.
            self._pass_turn(call)
        if not self._calls:
            self._counted_as_active.close()

    def _wake_tasks(self, results: _Results) -> None:
        for call, result in results:
            if self._calls.get(call.task) is call:
                self._forget(call)
                reschedule(call.task, result)
            else:
                for action in self._abandoned.pop(call.task, ()):
                    action()

    # The methods from here on run in the workers. Trio's thread also calls `_start_spare`.

    def _is_crowded(self) -> bool:
        if is_crowded := gil.is_crowded(self):
            self._crowded_until = time.monotonic() + CROWDED_SECONDS
        return is_crowded

    def _wait_for_room(self) -> None:
        while self._is_crowded():
            trio.from_thread.check_cancelled()

    def _start_spare(self, token: trio.lowlevel.TrioToken) -> None:
        """Start a worker. The caller has set `_has_spare`."""
        now = time.monotonic()
        try:
            trio.lowlevel.start_thread_soon(lambda: self._work(token, now), _raise_if_failed)
        except RuntimeError as error:
            # The system has no more threads. The queued calls fail, and do not wait without end.
            with self._lock:
                self._has_spare = False
                while self._queued:
                    failure = outcome.Error(RuntimeError(*error.args))
                    self._results.append((self._queued.popleft(), failure))
            self._hand_over_results(token)

    def _work(self, token: trio.lowlevel.TrioToken, started_at: float) -> None:
        was_slow = time.monotonic() - started_at >= sys.getswitchinterval()
        with self._lock:
            self._has_spare = False
            has_calls = bool(self._queued)
        self._hand_over_results(token)
        if not has_calls:
            # The other workers have taken them all. A later call starts a spare of its own.
            return
        if was_slow and self._has_calls_to_hold_back() and self._is_crowded():
            self._hold_back_calls()
        thread = gil.MeasuredThread(self)
        attach_thread(token)
        try:
            while call := self._take_call(token):
                if call is self._call_with_turn:
                    call_in_trio(token, self._pass_turn, call)
                thread.begin_handler()
                result = call.run()
                with self._lock:
                    self._results.append((call, result))
                # A later handler may block for long, and must not keep this message in memory.
                del result
            self._hand_over_results(token)
        finally:
            detach_thread()
            thread.close()

    def _has_calls_to_hold_back(self) -> bool:
        with self._lock:
            return any(call is not self._call_with_turn for call in self._queued)

    def _hold_back_calls(self) -> None:
        """Turn the queued calls into results, except one that has waited for its turn already."""
        with self._lock:
            calls, self._queued = self._queued, deque()
            for call in calls:
                if call is self._call_with_turn:
                    self._queued.append(call)
                else:
                    self._results.append((call, outcome.Value(_HELD_BACK)))

    def _take_call(self, token: trio.lowlevel.TrioToken) -> _Call | None:
        """Return the next call, once nothing else depends on this worker."""
        with self._lock:
            if not self._queued:
                return None
            call = self._queued.popleft()
            if self._has_spare:
                return call
            needs_spare = self._has_spare = bool(self._queued)
        if needs_spare:
            self._start_spare(token)
        else:
            self._hand_over_results(token)
        return call

    def _hand_over_results(self, token: trio.lowlevel.TrioToken) -> None:
        with self._lock:
            results, self._results = self._results, []
        if results:
            with contextlib.suppress(trio.RunFinishedError):
                # Trio runs these calls in order, so one that a handler has queued comes first.
                token.run_sync_soon(self._wake_tasks, results)


def _raise_if_failed(ended: outcome.Outcome[None]) -> None:
    ended.unwrap()

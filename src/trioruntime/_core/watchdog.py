"""A thread that keeps watch while Trio's thread is blocked.

It logs the line that blocks, and it notes the time at which a stop signal arrives. It asks Trio
for one callback at each check and adds nothing to any task, so its cost is the same at any load.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator

import trio

from .context import current_message_id, running_components
from .logs import logger
from .signals import STOP_SIGNALS, StopRequest
from .stacks import walk_tasks
from .threads import ForeignTask

# Trio is checked this many times within `stall_after`, and at least every MAX_INTERVAL seconds.
CHECKS_PER_STALL = 10
MAX_INTERVAL = 0.5

# A forked child shares the wakeup socket, so a signal that is read from it may have been the
# child's. It was if Trio has answered this many checks since, and has not begun to stop.
ANSWERS_TO_DISMISS_SIGNAL = 3

# The seconds to wait for the thread to end. It takes longer only if a log handler blocks it.
JOIN_TIMEOUT = 0.1


@contextlib.contextmanager
def open_watchdog(stall_after: float | None, request: StopRequest) -> Iterator[None]:
    """Run the watchdog during the block. Call this from Trio, on the main thread."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    # Python's own signal handlers wait for the main thread, which may be inside a C call. The
    # wakeup socket is written at once. It was Trio's, so the watchdog passes every byte on.
    trio_wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    watchdog = Watchdog(stall_after, request, trio_wakeup)
    thread = threading.Thread(
        target=watchdog.run, args=(reader,), name="trioruntime watchdog", daemon=True
    )
    try:
        thread.start()
        yield
    finally:
        # This comes first, because a signal must not be written to a socket that is shut.
        signal.set_wakeup_fd(trio_wakeup, warn_on_full_buffer=False)
        writer.shutdown(socket.SHUT_WR)
        writer.close()
        if thread.is_alive():
            thread.join(JOIN_TIMEOUT)


class Watchdog:
    """Create it on Trio's thread, and call `run` in another."""

    def __init__(self, stall_after: float | None, request: StopRequest, trio_wakeup: int) -> None:
        self._stall_after = stall_after
        self._interval = MAX_INTERVAL
        if stall_after is not None:
            self._interval = min(MAX_INTERVAL, stall_after / CHECKS_PER_STALL)
        self._request = request
        self._trio_wakeup = trio_wakeup
        self._token = trio.lowlevel.current_trio_token()
        self._root_task = trio.lowlevel.current_root_task()
        self._trio_thread = threading.get_ident()
        self._answered_at = time.monotonic()
        self._answers_since_signal = ANSWERS_TO_DISMISS_SIGNAL
        self._asked_at = self._answered_at
        # The value of `_answered_at` for which a stall was logged, so that each is logged once.
        self._logged_stall: float | None = None

    def run(self, signals: socket.socket) -> None:
        """Keep watch until the other end of *signals* is closed."""
        signals.settimeout(self._interval)
        with signals, contextlib.suppress(trio.RunFinishedError):
            while self._wait_for_signals(signals):
                self._log_stall()
                if time.monotonic() - self._asked_at >= self._interval:
                    self._asked_at = time.monotonic()
                    # An idempotent call is queued only once, however long the stall lasts.
                    self._token.run_sync_soon(self._answer, idempotent=True)

    def _wait_for_signals(self, signals: socket.socket) -> bool:
        """Wait for one interval or for a signal, and return whether to go on."""
        try:
            numbers = signals.recv(1024)
        except TimeoutError:
            return True
        if any(number in STOP_SIGNALS for number in numbers):
            self._answers_since_signal = 0
            self._request.note()
        # A write fails if Trio's socket is full, and Trio is then about to wake anyway.
        with contextlib.suppress(OSError):
            os.write(self._trio_wakeup, numbers)
        return bool(numbers)

    def _answer(self) -> None:
        """Note that Trio's thread, on which this runs, has turned."""
        self._answered_at = time.monotonic()
        self._answers_since_signal += 1
        if self._answers_since_signal == ANSWERS_TO_DISMISS_SIGNAL:
            self._request.forget()

    def _log_stall(self) -> None:
        answered_at = self._answered_at
        if self._stall_after is None or self._logged_stall == answered_at:
            return
        # For up to one interval after its answer, Trio had not been asked again.
        seconds = time.monotonic() - answered_at - self._interval
        if seconds < self._stall_after:
            return
        frame = sys._current_frames()[self._trio_thread]
        task = self._running_task()
        # With no task running, Trio is idle, and it was the whole process that stood still.
        if task is None:
            return
        self._logged_stall = answered_at
        stack = traceback.extract_stack(frame)
        text = "Trio's thread has been blocked for %.1f s by %s, at %s:%s in %s\n%s"
        at = stack[-1]
        details = (seconds, _name_work(task), at.filename, at.lineno, at.name)
        # In the task's context, log filters add the component and the message id to the record.
        task.context.copy().run(logger.warning, text, *details, "".join(stack.format()).rstrip())

    def _running_task(self) -> trio.lowlevel.Task | None:
        """Return the task whose work is executing on Trio's thread."""
        assert self._root_task is not None
        running = None
        for task in walk_tasks(self._root_task):
            # If asyncio code blocks, Trio's running task is the loop. Only the task that awaits
            # that code knows the component and the message.
            awaited = task.custom_sleep_data
            if isinstance(awaited, ForeignTask) and awaited.running_thread() == self._trio_thread:
                return task
            if getattr(task.coro, "cr_running", False):
                running = task
        return running


def _name_work(task: trio.lowlevel.Task) -> str:
    """Name the component, and the message if there is one, for which *task* works."""
    components = task.context.get(running_components)
    name = components[-1].name if components else f"the task {task.name!r}"
    message_id = task.context.get(current_message_id)
    return f"{name} (message {message_id})" if message_id else name

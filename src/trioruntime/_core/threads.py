"""The ways between threads and Trio: calls into Trio, and the stacks of other threads."""

import abc
import contextlib
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from types import FrameType
from typing import TypeVar, TypeVarTuple

import trio

T = TypeVar("T")
ArgsT = TypeVarTuple("ArgsT")

# Frames with their line numbers, outermost first.
Stack = list[tuple[FrameType, int]]


def call_in_trio(
    token: trio.lowlevel.TrioToken, fn: Callable[[*ArgsT], object], *args: *ArgsT
) -> None:
    """Call *fn* on the thread of *token*: now if that is this one, or else soon.

    It never blocks, and does nothing if that run of Trio is over.
    """
    if trio.lowlevel.in_trio_task() and trio.lowlevel.current_trio_token() is token:
        fn(*args)
    else:
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(fn, *args)


def is_on_event_loop() -> bool:
    """Say whether this thread is running Trio or an asyncio loop, and so must not block."""
    if trio.lowlevel.in_trio_run():
        return True
    asyncio = sys.modules.get("asyncio")
    try:
        return asyncio is not None and asyncio.get_running_loop() is not None
    except RuntimeError:
        return False


def run_into_future(call: Future[T], fn: Callable[[*ArgsT], T], *args: *ArgsT) -> None:
    """Put the outcome of `fn(*args)` in *call*, unless that has been cancelled."""
    if call.set_running_or_notify_cancel():
        try:
            call.set_result(fn(*args))
        except BaseException as error:  # noqa: ASYNC103 - raised again by `call.result()`
            call.set_exception(error)


def thread_stack(thread_id: int | None) -> Stack:
    """Return the stack of a thread, which is empty if there is no such thread."""
    frame = None if thread_id is None else sys._current_frames().get(thread_id)
    return [] if frame is None else list(traceback.walk_stack(frame))[::-1]


class ForeignTask(abc.ABC):
    """A task of another event loop. A Trio task that awaits one has it as `custom_sleep_data`."""

    @abc.abstractmethod
    def running_thread(self) -> int | None:
        """Return the thread that is executing the task, or `None` while the task waits."""

    @abc.abstractmethod
    def stack(self) -> Stack:
        """Return the frames of the task."""

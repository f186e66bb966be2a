"""The line that describes a running handler in the report that SIGUSR1 logs."""

import traceback
from collections.abc import Sequence
from types import FrameType

from trio.lowlevel import Task

from ..._core.stacks import LIBRARY_MODULES
from ..._core.threads import ForeignTask, Stack
from .lease import Lease
from .threads import HandlerThreads

# Frames of these modules are never named, since the user cannot change them.
HIDDEN_MODULES = (*LIBRARY_MODULES, "trioruntime.", "asyncio.", "threading.")

# The most message IDs that the line of one batch lists.
MAX_IDS = 10


def describe_handler(
    batch: Sequence[Lease], seconds: float, task: Task, threads: HandlerThreads
) -> str:
    """Name the messages of the handler that has run in *task* for *seconds*, and its line."""
    ids = ", ".join(lease.received.first_id for lease in batch[:MAX_IDS])
    if len(batch) > MAX_IDS:
        ids += f" and {len(batch) - MAX_IDS} more"
    noun = "message" if len(batch) == 1 else "messages"
    return f"{noun} {ids}: running for {seconds:.1f} s, at {_name_line(_stack(task, threads))}"


def _stack(task: Task, threads: HandlerThreads) -> Stack:
    """Return the frames of a handler, followed into its thread or its asyncio task."""
    stack: Stack = []
    for frame, number in task.iter_await_frames():
        if _module(frame).startswith(f"{__package__}."):
            # Middleware that is only waiting for the handler lies before the last such frame.
            stack.clear()
        stack.append((frame, number))
    if isinstance(task.custom_sleep_data, ForeignTask):
        return stack + task.custom_sleep_data.stack()
    return stack + threads.stack(task)


def _name_line(stack: Stack) -> str:
    """Name the handler's own line, and the innermost one if that is another."""
    frames = traceback.StackSummary.extract(
        (frame, number) for frame, number in stack if not _module(frame).startswith(HIDDEN_MODULES)
    )
    ends = frames[:1] + frames[1:][-1:]
    lines = [f"{at.filename}:{at.lineno} in {at.name} ({at.line})" for at in ends]
    return ", and within that at ".join(lines) or "an unknown line"


def _module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."

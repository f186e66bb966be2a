"""Where a task is waiting, for the errors and log lines that name a culprit."""

import itertools
import traceback
from collections.abc import Iterator

from trio.lowlevel import Task

PLUMBING = ("trio.", "anyio.", "contextlib.", "trioruntime._core.")
MOST_STACKS = 20


def waiting_line(task: Task) -> str:
    """Name the line of the component's own code at which *task* waits, and the innermost one."""
    frames = traceback.StackSummary.extract(
        (frame, number)
        for frame, number in task.iter_await_frames()
        if not f"{frame.f_globals.get('__name__')}.".startswith(PLUMBING)
    )
    lines = [f"{at.filename}:{at.lineno} in {at.name} ({at.line})" for at in frames]
    return ", and within that at ".join(lines[:1] + lines[1:][-1:]) or "an unknown line"


def format_stacks(task: Task) -> str:
    """Return the name and stack of *task* and of the tasks under it."""
    return "".join(
        f"Task {each.name!r}:\n"
        + "".join(traceback.StackSummary.extract(each.iter_await_frames()).format())
        for each in itertools.islice(family(task), MOST_STACKS)
    )


def family(task: Task) -> Iterator[Task]:
    yield task
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from family(child)

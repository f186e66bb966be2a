"""Where a task is waiting, for the errors and log lines that name a culprit."""

import itertools
import traceback
from collections.abc import Iterator

from trio.lowlevel import Task

# Frames of these modules are left out when a line is named, since the user cannot change them.
LIBRARY_MODULES = ("trio.", "anyio.", "contextlib.", "trioruntime._core.")
# The most tasks whose stacks go into one log record.
MAX_STACKS = 20


def waiting_line(task: Task) -> str:
    """Name the line of the component's own code at which *task* waits, and the innermost one."""
    frames = traceback.StackSummary.extract(
        (frame, number)
        for frame, number in task.iter_await_frames()
        if not f"{frame.f_globals.get('__name__')}.".startswith(LIBRARY_MODULES)
    )
    lines = [f"{at.filename}:{at.lineno} in {at.name} ({at.line})" for at in frames]
    if len(lines) > 1:
        return f"{lines[0]}, and within that at {lines[-1]}"
    return lines[0] if lines else "an unknown line"


def format_stacks(task: Task) -> str:
    """Return the name and stack of *task* and of the tasks under it."""
    return "".join(
        f"Task {each.name!r}:\n"
        + "".join(traceback.StackSummary.extract(each.iter_await_frames()).format())
        for each in itertools.islice(walk_tasks(task), MAX_STACKS)
    )


def walk_tasks(task: Task) -> Iterator[Task]:
    """Yield *task*, and every task under it."""
    yield task
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from walk_tasks(child)

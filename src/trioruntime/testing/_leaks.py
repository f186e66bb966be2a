"""Finding the tasks that a test has left behind."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from trio.lowlevel import Task

from .._core.host import enclosing
from .._core.stacks import family, format_stacks
from .._core.states import State


@asynccontextmanager
async def finding_leaks() -> AsyncIterator[None]:
    """Fail, with their names and stacks, if tasks from the block outlive it."""
    before = all_tasks()
    await trio.lowlevel.checkpoint()
    yield
    if leaked := leaked_since(before):
        raise AssertionError(f"The test leaked tasks:\n{''.join(map(format_stacks, leaked))}")


def all_tasks() -> set[Task]:
    root = trio.lowlevel.current_root_task()
    return set(family(root)) if root else set()


def leaked_since(before: set[Task]) -> list[Task]:
    """Return the new system tasks, and those that a stopped component left in a nursery.

    Any other task belongs to a fixture, which will end it.
    """
    main = trio.lowlevel.current_task()
    while main.parent_nursery and main.parent_nursery.parent_task.parent_nursery:
        main = main.parent_nursery.parent_task
    owned = set(family(main))
    return [task for task in all_tasks() - before if task not in owned or _has_outlived(task)]


def _has_outlived(task: Task) -> bool:
    components = task.context.get(enclosing) or ()
    return any(component.state is State.STOPPED for component in components)

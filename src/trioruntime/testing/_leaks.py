"""Finding the tasks that a test has left behind."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from trio.lowlevel import Task

from .. import State
from .._core.context import running_components
from .._core.stacks import format_stacks, walk_tasks


@asynccontextmanager
async def check_for_leaks() -> AsyncIterator[None]:
    """Fail, with their names and stacks, if tasks from the block outlive it."""
    before = all_tasks()
    await trio.lowlevel.checkpoint()
    yield
    if leaked := leaked_since(before):
        raise AssertionError(f"The test leaked tasks:\n{''.join(map(format_stacks, leaked))}")


def all_tasks() -> set[Task]:
    root = trio.lowlevel.current_root_task()
    return set(walk_tasks(root)) if root else set()


def leaked_since(before: set[Task]) -> list[Task]:
    """Return the new system tasks, and those that a stopped component left in a nursery.

    Any other task belongs to a fixture, which will end it.
    """
    main_task_tree = set(walk_tasks(_main_task()))
    new_tasks = all_tasks() - before
    return [task for task in new_tasks if task not in main_task_tree or _outlived_component(task)]


def _main_task() -> Task:
    """Return the current task's ancestor that is a direct child of Trio's root task."""
    task = trio.lowlevel.current_task()
    # Only the root task has no parent nursery.
    while task.parent_nursery and task.parent_nursery.parent_task.parent_nursery:
        task = task.parent_nursery.parent_task
    return task


def _outlived_component(task: Task) -> bool:
    """Say whether *task* was started by a component that has since stopped."""
    components = task.context.get(running_components) or ()
    return any(component.state is State.STOPPED for component in components)

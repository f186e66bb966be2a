"""Finding the tasks that a test has left behind."""

import trio
from trio.lowlevel import Task

from .._core.host import enclosing
from .._core.stacks import family


def all_tasks() -> set[Task]:
    root = trio.lowlevel.current_root_task()
    return set(family(root)) if root else set()


def leaked_since(before: set[Task]) -> list[Task]:
    """Return the new system tasks, and those that a component started in someone else's nursery.

    Any other task belongs to a fixture, which will end it.
    """
    main = trio.lowlevel.current_task()
    while main.parent_nursery and main.parent_nursery.parent_task.parent_nursery:
        main = main.parent_nursery.parent_task
    owned = set(family(main))
    return [task for task in all_tasks() - before if task not in owned or enclosing in task.context]

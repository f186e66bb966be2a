"""Makes a run on a virtual clock depend on a seed alone, so that a failure replays."""

import random
from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .._core.trio_threads import scheduling_by

# This is true in the task that entered `seeded`, and in the tasks that descend from it.
_is_seeded: ContextVar[bool] = ContextVar("is_seeded", default=False)


class TaskOrder(random.Random):
    """Shuffles the seeded tasks in the same way, whichever other tasks are in their turn.

    The garbage collector wakes some of Trio's own tasks, at times that no seed fixes.
    """

    def shuffle(self, tasks: MutableSequence[Any]) -> None:
        if len(tasks) > 1:
            ours = [task for task in tasks if task.context.get(_is_seeded)]
            super().shuffle(ours)
            if len(ours) < len(tasks):
                ours += [task for task in tasks if not task.context.get(_is_seeded)]
            tasks[:] = ours


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the order of tasks, and `random`, from which every `Backoff` draws its jitter."""
    state, token = random.getstate(), _is_seeded.set(True)
    random.seed(seed)
    try:
        with scheduling_by(TaskOrder(seed)):
            yield
    finally:
        random.setstate(state)
        _is_seeded.reset(token)

"""Run the tasks of a Celery app in a `Consumer`."""

from .._core.extras import needing_extra

with needing_extra("celery", "trioruntime.celery"):
    from ._tasks import CeleryTasks

__all__ = ["CeleryTasks"]

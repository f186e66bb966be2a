"""Django's databases and tasks. Add `"trioruntime.django"` to `INSTALLED_APPS`, and migrate."""

from .._core.extras import needing_extra

with needing_extra("django", "trioruntime.django"):
    from ._backend import TaskBackend
    from ._database import DjangoDatabase
    from ._testing import enqueued_tasks, run_enqueued_tasks
    from ._worker import create_app

__all__ = ["DjangoDatabase", "TaskBackend", "create_app", "enqueued_tasks", "run_enqueued_tasks"]

"""For tests: read and run the tasks in the outbox, on the test's own connection."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any

from django.apps import apps
from django.db import transaction
from django.utils import timezone

from ._backend import HAS_TASKS, configured_backends
from ._rollbacks import refusing_silent_rollbacks
from ._task_message import decode_task_message

if TYPE_CHECKING or HAS_TASKS:
    from django.tasks import TaskResult

    from ._task_run import TaskRun, result_of


def enqueued_tasks() -> list[TaskResult[Any, Any]]:
    """Return the tasks that wait in the outbox, oldest first. Each has `task`, `args` and `kwargs`.

    This sees the test's own transaction, so it works under `django_db` and in a `TestCase`.
    """
    return [result for _, result in _waiting()]


def run_enqueued_tasks(*, until: datetime | None = None) -> list[TaskResult[Any, Any]]:
    """Run the waiting tasks in this thread, and those that they enqueue, and return their results.

    As in a worker, each runs in an `atomic` block, and its `on_commit` callbacks follow. A task's
    error is raised here, and the task stays enqueued.

    Args:
        until: A task with a later `run_after` is left waiting. The default is the present.
    """
    results: list[TaskResult[Any, Any]] = []
    while due := [(row, each) for row, each in _waiting() if _is_due(each, until)]:
        results += [_run(row, result) for row, result in due]
    return results


def _waiting() -> Iterator[tuple[Any, TaskResult[Any, Any]]]:
    for backend in configured_backends():
        queues = backend._queues()
        rows = apps.get_model("trioruntime.OutboxRow").objects.using(queues.database_alias)
        names = [publisher.name for publisher in queues.publishers.values()]
        for row in rows.filter(destination__in=names).order_by("id"):
            yield row, result_of(decode_task_message(row.body), backend.alias)


def _is_due(result: TaskResult[Any, Any], until: datetime | None) -> bool:
    return result.task.run_after is None or result.task.run_after <= (until or timezone.now())


def _run(row: Any, result: TaskResult[Any, Any]) -> TaskResult[Any, Any]:
    from django.test import TestCase  # A program that is not a test does not pay for this import.

    alias, run = row._state.db, TaskRun(result)
    try:
        with (
            TestCase.captureOnCommitCallbacks(using=alias, execute=True),
            refusing_silent_rollbacks(),
            transaction.atomic(alias),
        ):
            transaction.on_commit(run.succeed, using=alias)
            row.delete()
            with refusing_silent_rollbacks():
                run.call(attempt=1)
    except Exception as error:
        if run.is_running:
            run.fail(error)
        raise
    return run.result

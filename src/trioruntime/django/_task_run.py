"""Finds the task that a message names, and runs it. This module needs Django 6."""

import importlib
import os
import socket
import traceback
from dataclasses import replace
from datetime import datetime
from typing import Any

from django.apps import apps
from django.conf import settings
from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.tasks.exceptions import InvalidTask
from django.tasks.signals import task_finished, task_started
from django.utils import timezone

from .._core.unawaited import raise_if_unfinished
from ._task_message import TaskMessage


def find_task(path: str, backend: str) -> "Task[Any, Any]":
    """Return the task of *backend* at *path*, or raise `InvalidTask`.

    An import runs code, and anyone who can send to the queue chooses *path*. So only the modules of
    installed apps are imported, and never a `__main__`.
    """
    module_name, _, name = path.rpartition(".")
    if not all(part.isidentifier() and not part.startswith("__") for part in path.split(".")):
        raise InvalidTask("the task's name is not an import path")
    if apps.get_containing_app_config(module_name) is None:
        raise InvalidTask(f"the task {path!r:.200} is not in an app of INSTALLED_APPS")
    try:
        task = vars(importlib.import_module(module_name)).get(name)
    except ModuleNotFoundError as error:
        # If the module is there and one of its own imports is not, the message is not at fault.
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        task = None
    if not isinstance(task, Task) or task.module_path != path:
        raise InvalidTask(f"there is no function {path!r:.200} with the decorator @task")
    if task.backend != backend:
        raise InvalidTask(f"the task {path!r} is for the backend {task.backend!r}, not {backend!r}")
    return task


def result_of(message: TaskMessage, backend: str) -> "TaskResult[Any, Any]":
    """Return the `TaskResult` of a task that is ready to run, or raise `InvalidTask`."""
    task = find_task(message.task, backend)
    if message.queue_name not in task.get_backend().queues:
        raise InvalidTask(f"the queue {message.queue_name!r:.200} is not one of QUEUES")
    run_after = message.run_after and _as_configured(message.run_after)
    return TaskResult(
        task=task.using(queue_name=message.queue_name, run_after=run_after),
        id=message.id,
        status=TaskResultStatus.READY,
        enqueued_at=_as_configured(message.enqueued_at),
        started_at=None,
        finished_at=None,
        last_attempted_at=None,
        args=message.args,
        kwargs=message.kwargs,
        backend=backend,
        errors=[],
        worker_ids=[],
    )


class TaskRun:
    """One try of a task, with Django's signals. An error of a receiver is only logged."""

    def __init__(self, result: "TaskResult[Any, Any]") -> None:
        self.result = result
        self._sender = type(result.task.get_backend())
        self._return_value: object = None

    @property
    def is_running(self) -> bool:
        return self.result.status == TaskResultStatus.RUNNING

    def call(self, attempt: int) -> None:
        now = timezone.now()
        # Django counts the tries by the workers. Nothing records which made the earlier ones.
        worker_ids = ["unknown"] * (attempt - 1) + [f"{socket.gethostname()}:{os.getpid()}"]
        result = self.result = replace(
            self.result,
            status=TaskResultStatus.RUNNING,
            started_at=now,
            last_attempted_at=now,
            worker_ids=worker_ids,
        )
        task_started.send_robust(self._sender, task_result=result)
        context: list[Any] = [TaskContext(task_result=result)] if result.task.takes_context else []
        self._return_value = result.task.call(*context, *result.args, **result.kwargs)
        raise_if_unfinished(self._return_value, "the task")

    def succeed(self) -> None:
        self._finish(TaskResultStatus.SUCCESSFUL, [])

    def fail(self, error: BaseException) -> None:
        kind = type(error)
        report = TaskError(
            exception_class_path=f"{kind.__module__}.{kind.__qualname__}",
            traceback="".join(traceback.format_exception(error)),
        )
        # Receivers, and Django's own log, read the error from `sys.exc_info`.
        try:
            raise error
        except kind:
            self._finish(TaskResultStatus.FAILED, [report])

    def _finish(self, status: TaskResultStatus, errors: list[TaskError]) -> None:
        self.result = replace(self.result, status=status, errors=errors, finished_at=timezone.now())
        # Django's own backends set this frozen field in the same way.
        object.__setattr__(self.result, "_return_value", self._return_value)
        task_finished.send_robust(self._sender, task_result=self.result)


def _as_configured(time: datetime) -> datetime:
    return time if settings.USE_TZ else timezone.make_naive(time, timezone.get_default_timezone())

"""`TaskBackend`, which adds the tasks of `django.tasks` to the outbox."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import django
import sniffio
import trio
from django.apps import apps
from django.core import checks
from django.db import connections
from django.utils import timezone
from msgspec.structs import replace

from .. import ConfigError
from ._connections import MIGRATE
from ._queues import Queues, queue_names, queues_of
from ._task_message import TaskMessage

HAS_TASKS = django.VERSION >= (6, 0)

if TYPE_CHECKING or HAS_TASKS:
    from django.tasks import Task, TaskResult, task_backends
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.signals import task_enqueued

    from ._task_run import result_of
else:
    BaseTaskBackend = object


class TaskBackend(BaseTaskBackend):
    """A backend for Django 6's `TASKS` that enqueues a task if and only if its transaction commits.

    `enqueue` adds a row to the outbox, and needs no AWS. `python manage.py trioruntime` sends the
    rows to SQS and runs the tasks. A task runs in one `atomic` block together with an inbox's
    record, so its writes happen once, and a duplicate of a finished task is skipped. A task that
    raises is rolled back and tried again, like any message.

    A task must be in a module of an installed app, and its decorator must name this backend. There
    are no priorities and no stored results. On a FIFO queue, the tasks of a queue name run one at a
    time and in order, and take no `run_after`.

    These are the keys of `OPTIONS`:

    - `queues`: The SQS queue, as a name, URL or ARN, for each of `QUEUES`. By default it has the
      same name. A value may be a dict of `"queue"` and the options of that queue's `Consumer`.
    - `consumer`: The options of every `Consumer`. A `dead_letter` may be just a queue's name.
    - `database`: The alias of the database that holds the outbox and the inbox.
    """

    supports_defer = True
    supports_async_task = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        _require_tasks()
        super().__init__(alias, {**params, "QUEUES": queue_names(params)})
        self._params = params

    def enqueue(
        self, task: Task[Any, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> TaskResult[Any, Any]:
        """Add *task* to the current transaction, or save it at once if there is none.

        Raises:
            InvalidTask: A worker would not find the task, or it asks for what this backend lacks.
            TypeError: An argument is not plain JSON.
            InvalidMessage: SQS would refuse the message.
        """
        self.validate_task(task)
        run_after = task.run_after
        if run_after is not None and timezone.is_naive(run_after):
            run_after = timezone.make_aware(run_after, timezone.get_default_timezone())
        message = TaskMessage(
            id=str(uuid.uuid4()),
            task=task.module_path,
            queue_name=task.queue_name,
            args=list(args),
            kwargs=dict(kwargs),
            enqueued_at=datetime.now(UTC),
            run_after=run_after,
        )
        # This makes the worker's checks, so that the caller learns of a mistake.
        result = result_of(message, self.alias)
        message = replace(message, args=result.args, kwargs=result.kwargs)
        queues, name = self._queues(), task.queue_name
        group = name if queues.addresses[name].endswith(".fifo") else None
        connection = connections[queues.database_alias]
        queues.outbox.add(connection, queues.publishers[name], message, group=group, at=run_after)
        task_enqueued.send(type(self), task_result=result)
        return result

    async def aenqueue(
        self, task: Task[Any, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> TaskResult[Any, Any]:
        """Like `enqueue`, for asyncio or Trio. Under Trio the task is saved at once."""
        if sniffio.current_async_library() != "trio":
            return await super().aenqueue(task, list(args), dict(kwargs))
        enqueue = self._queues().db.wrap(self.enqueue)
        return await trio.to_thread.run_sync(enqueue, task, args, kwargs)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        """Report a bad option, for `manage.py check`."""
        if not apps.is_installed("trioruntime.django"):
            text = f"TASKS[{self.alias!r}] has no tables; {MIGRATE}"
            return [checks.Error(text, id="trioruntime.E001")]
        try:
            self._queues()
        except ConfigError as error:
            return [checks.Error(str(error), id="trioruntime.E002")]
        return []

    def _queues(self, *, new: bool = False) -> Queues:
        return queues_of(self.alias, self._params, new=new)


def configured_backends() -> list[TaskBackend]:
    """Return the entries of `TASKS` that use `TaskBackend`, or raise if there is none."""
    _require_tasks()
    backends = [each for each in task_backends.all() if isinstance(each, TaskBackend)]
    if not backends:
        raise ConfigError("no entry of TASKS has the BACKEND 'trioruntime.django.TaskBackend'")
    return backends


def _require_tasks() -> None:
    if not HAS_TASKS:
        raise ConfigError(f"django.tasks needs Django 6, and this is {django.get_version()}")

"""The App that sends and runs the tasks of `django.tasks`."""

import math
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

import msgspec
import trio
from django.db import transaction

from .. import App, Component
from ..outbox import Inbox
from ..sqs import Consumer, Message
from ._backend import HAS_TASKS, TaskBackend, configured_backends
from ._queues import Queues
from ._task_message import decode_task_message

if TYPE_CHECKING or HAS_TASKS:
    from django.tasks.exceptions import InvalidTask

    from ._task_run import TaskRun, result_of

# The inbox stores this. All queues share it, so a task is known after a move to another queue.
SCOPE = "django.tasks"

_current_run: "ContextVar[TaskRun]" = ContextVar("current_run")


def create_app() -> App:
    """Return the App that `manage.py trioruntime` runs, for each `TaskBackend` in `TASKS`.

    It has an outbox, an inbox, and a consumer for each queue. To run more in the same process, such
    as an `HttpServer` for probes, put it in an App of your own.
    """
    first, *others = backends = configured_backends()
    if not others:
        return App(*_components(first), name="tasks")
    return App(*[App(*_components(each), name=each.alias) for each in backends], name="tasks")


def _components(backend: TaskBackend) -> list[Component]:
    queues = backend._queues(new=True)
    inbox = Inbox(queues.db)
    handler = _handler(backend.alias, queues, inbox)
    consumers = [
        Consumer(address, handler, **{"requires": [queues.db], **options})
        for address, options in queues.consumer_options.items()
    ]
    return [queues.db, *queues.publishers.values(), queues.outbox, inbox, *consumers]


def _handler(alias: str, queues: Queues, inbox: Inbox) -> Callable[[Message[str]], Awaitable[None]]:
    # The consumers bound these threads, and other code may be using all of the default limiter.
    limiter = trio.CapacityLimiter(math.inf)

    def call(message: Message[str]) -> None:
        run = _current_run.get()
        transaction.on_commit(run.succeed, using=queues.database_alias)
        run.call(message.attempt)

    call_once = inbox.once(call, name=SCOPE, key=lambda _: _current_run.get().result.id)

    async def run_task(message: Message[str]) -> None:
        try:
            body = decode_task_message(message.body)
            # The task's module may have to be imported, which blocks.
            result = await trio.to_thread.run_sync(result_of, body, alias, limiter=limiter)
        except msgspec.DecodeError as error:
            message.reject(f"the body is not a task of django.tasks: {error}")
            return
        except InvalidTask as error:
            message.reject(str(error))
            return
        _current_run.set(run := TaskRun(result))
        try:
            await call_once(message)
        except (Exception, SystemExit) as error:
            # The signal follows the rollback, so that what its receivers write is kept.
            if run.is_running:
                fail = queues.db.wrap(run.fail)
                await trio.to_thread.run_sync(fail, error, limiter=limiter)  # noqa: ASYNC120
            raise

    return run_task

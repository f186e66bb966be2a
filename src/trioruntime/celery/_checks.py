"""Finds what a Celery app asks for that cannot work here, and names it."""

import re
from collections.abc import Iterator
from typing import Any

from .. import ConfigError

# Settings of Celery's own worker that change what tasks can count on, and what to do instead.
IGNORED_SETTINGS = {
    "worker_concurrency": "give the Consumer concurrency=",
    "worker_max_tasks_per_child": "tasks run in threads of a process that is not replaced",
    "worker_max_memory_per_child": "tasks run in threads of a process that is not replaced",
    "worker_send_task_events": "no events are sent, so use an observer",
}

NO_TIME_LIMIT = "a time limit cannot stop a thread, so these tasks run without theirs"

CELERY_REQUEST = "celery.worker.request:Request"
CELERY_STRATEGY = "celery.worker.strategy:default"


def refuse_default_serializer(app: Any) -> None:
    """Raise `ConfigError` unless *app* sends its tasks as JSON by default."""
    if app.conf.task_serializer != "json":
        raise ConfigError(
            f"CeleryTasks: task_serializer is {app.conf.task_serializer!r}, but only JSON is "
            "loaded, never pickle; set it to 'json', and give serializer= to the tasks that stay "
            "on Celery's workers"
        )


def refuse_serializers(app: Any, queue: str) -> None:
    """Raise `ConfigError` if a task that is routed to the SQS *queue* is not sent as JSON."""
    refuse_default_serializer(app)
    names = [
        f"{name} ({task.serializer})"
        for name, task in sorted(app.tasks.items())
        if task.serializer != "json" and _sqs_queue_of(app, task) == queue
    ]
    if names:
        raise ConfigError(
            f"CeleryTasks: only JSON is loaded, never pickle, so {', '.join(names)} cannot run; "
            f"give each serializer='json', or route it to another queue than {queue!r}"
        )


def tasks_with_time_limit(app: Any) -> list[str]:
    has_default = app.conf.task_time_limit or app.conf.task_soft_time_limit
    return [
        name
        for name, task in sorted(app.tasks.items())
        if not name.startswith("celery.")
        and (has_default or task.time_limit or task.soft_time_limit)
    ]


def shortcomings(app: Any) -> Iterator[str]:
    """Yield a sentence for each thing that *app* asks for and does not get."""
    if names := tasks_with_time_limit(app):
        yield f"{NO_TIME_LIMIT}: {', '.join(names)}"
    if names := [
        name
        for name, task in sorted(app.tasks.items())
        if (task.Request, task.Strategy) != (CELERY_REQUEST, CELERY_STRATEGY)
    ]:
        yield f"these tasks' own Request or Strategy is not used: {', '.join(names)}"
    for setting, advice in IGNORED_SETTINGS.items():
        if app.conf.get(setting):
            yield f"{setting} has no effect; {advice}"
    if app.conf.broker_transport_options.get("supports_fanout"):
        yield "remote control, such as revoke(), reaches only Celery's own workers"
    # Celery keeps its optional steps here too, and each of those is off by default.
    steps = (step for steps in app.steps.values() for step in steps)
    if names := sorted(
        name for step in steps if not (name := _name_of(step)).startswith("celery.")
    ):
        yield f"these bootsteps are not run: {', '.join(names)}"


def _name_of(step: Any) -> str:
    return step if isinstance(step, str) else f"{step.__module__}.{step.__qualname__}"


def _sqs_queue_of(app: Any, task: Any) -> str | None:
    """Return the SQS queue to which *task* is sent by default, if that can be known."""
    try:
        options = {"queue": task.queue} if getattr(task, "queue", None) else {}
        name = app.amqp.router.route(options, task.name, (), {}, task)["queue"].name
    except Exception:
        # The user's router may need the arguments of a call.
        return None
    name = app.conf.broker_transport_options.get("queue_name_prefix", "") + name
    stem = name.removesuffix(".fifo")
    return re.sub(r"[^\w-]", "_", stem.replace(".", "-")) + str(name[len(stem) :])

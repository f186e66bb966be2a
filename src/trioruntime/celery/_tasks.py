"""The handler that reads the Celery task in each message, and runs it once it is due."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import trio
from celery import Celery, signals
from celery.exceptions import InvalidTaskError, NotRegistered
from celery.local import Proxy
from celery.worker.request import Request

from .._messaging.decoders import DecodeError
from .._messaging.hooks import HandlerHooks, set_hooks
from .._messaging.message import Message, Postpone
from .._messaging.wire import MAX_DELAY
from ..lowlevel import Validator
from ._checks import refuse_default_serializer
from ._envelope import Unreadable, read_task
from ._needs import broker_needs
from ._outcomes import run_task
from ._redaction import current_request
from ._worker import Runnable, Worker

# Celery's worker has no heartbeat, so its queues hide a message for half an hour or more. The tasks
# of a process that is killed would wait for that long.
MAX_VISIBILITY = 60


class CeleryTasks:
    """A handler for a `Consumer` that runs the tasks of the Celery *app*, each in a thread.

    It reads what Celery's clients send through SQS, and Celery's workers may share the queue.
    Celery's own code runs each task, and sends its retries, callbacks and results with the app's
    settings. The consumer's start imports the app's tasks, and sends the worker's signals.

    A message is deleted after its task has ended, as with `acks_late`. So the tasks of a process
    that is killed run again, within a minute unless the consumer has a `visibility_timeout`.

    - A task that fails is not run again. Its message is rejected if there is a dead-letter queue,
      and otherwise logged and deleted. With `acks_late` and no `acks_on_failure_or_timeout`, it
      comes back as the consumer's `retry` says.
    - A task that is early, for its `eta` or its `rate_limit`, is deferred. On a FIFO queue it is
      held under the heartbeat. Neither takes a thread or counts as a try.
    - A task that the app does not know fails as any message does, so a newer release can run it.
    - Only JSON is loaded. Any other message is rejected, and so is one of over 64 MiB once it is
      decompressed. Brotli needs version 1.2 of its library.
    - Time limits, remote control, events and bootsteps do not work, and the start names those that
      the app has.

    Raises:
        ConfigError: The app's `task_serializer` is not JSON. The start fails if a task that is
            routed to the queue has another serializer.
    """

    def __init__(self, app: Celery) -> None:
        if isinstance(app, Proxy):
            app = app._get_current_object()
        self._app: Any = Validator("CeleryTasks").instance("app", app, Celery)
        refuse_default_serializer(app)
        self._worker: Worker | None = None
        hooks = HandlerHooks(
            open=self._open,
            max_visibility=MAX_VISIBILITY,
            postpones=True,
            needs=partial(broker_needs, app),
        )
        set_hooks(self, hooks)

    @asynccontextmanager
    async def _open(self, queue: str) -> AsyncIterator[None]:
        worker = self._worker = await trio.to_thread.run_sync(
            Worker.acquire, self._app, queue, abandon_on_cancel=True
        )
        try:
            yield
        finally:
            await trio.to_thread.run_sync(worker.release, abandon_on_cancel=True)  # noqa: ASYNC102

    def __call__(self, message: Message[str]) -> None:
        """Run the task in *message*. This blocks."""
        if (worker := self._worker) is None:
            # A function of the user's calls this handler, so no consumer has opened it.
            worker = self._worker = Worker.acquire(self._app)
        self._app.set_current()
        try:
            runnable, request = self._read(worker, message)
        except Unreadable as error:
            message.reject(str(error))
            return
        if runnable is not None and request.revoked():
            return
        if wait := _seconds_to_eta(request) or _wait_for_turn(runnable):
            message._delivery.submit(Postpone(delay=min(wait, MAX_DELAY)))
            return
        name = request.type
        if runnable is None:
            signals.task_unknown.send(
                worker, message=request.message, exc=NotRegistered(name), name=name, id=request.id
            )
            raise DecodeError(f"the Celery app has no task named {name!r:.200}")
        if any(request.time_limits):
            worker.note_time_limit(name)
        signals.task_received.send(worker, request=request)
        token = current_request.set(request)
        try:
            if (failure := run_task(runnable.trace, request, message)) is not None:
                # The consumer, its middleware and any transaction around this call must see it.
                raise failure
        finally:
            current_request.reset(token)
            # The traceback refers to this frame. The cycle would keep the message in memory.
            failure = None

    def _read(self, worker: Worker, message: Message[str]) -> tuple[Runnable | None, Any]:
        """Return the task that *message* names, if the app has it, and Celery's `Request`."""
        envelope, headers, body = read_task(message.body)
        runnable = worker.find(headers["task"])
        try:
            envelope.delivery_info["redelivered"] = message.receive_count > 1
            request: Any = Request(
                envelope,
                app=self._app,
                hostname=worker.hostname,
                task=runnable.task if runnable else self._app.Task,
                headers=headers,
                body=body,
                decoded=True,
            )
            _hard, _soft = request.time_limits
        except (InvalidTaskError, OverflowError, TypeError, ValueError):
            raise Unreadable("the task's eta, expires or timelimit is malformed") from None
        request.request_dict.update(body[2] or {}, is_eager=False)
        return runnable, request


def _seconds_to_eta(request: Any) -> float:
    return 0 if request.eta is None else max(0, float(request.eta.timestamp()) - time.time())


def _wait_for_turn(runnable: Runnable | None) -> float:
    """Return 0 once the task's rate limit lets it start, or else the seconds to postpone it."""
    if runnable is None or runnable.rate_limit is None:
        return 0
    has_turn, wait = runnable.rate_limit.take_turn(time.monotonic())
    if not has_turn:
        return wait
    time.sleep(wait)
    return 0

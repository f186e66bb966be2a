"""Runs a task through Celery's tracer, and turns how it ended into its message's verdict.

A task that has begun is not run again unless it asks for that. The tracer records most outcomes
itself, and returns a failure instead of raising it.
"""

import itertools
import traceback
from collections.abc import Callable
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Task, signals, states
from celery.exceptions import Reject, WorkerLostError
from kombu.exceptions import EncodeError

from .._messaging.message import GiveUp, Message
from ..lowlevel import describe_error
from ._redaction import TaskFailed, without_arguments

# The seconds after which a task returns that has raised `Reject(requeue=True)`.
REQUEUE_DELAY = 1


def run_task(
    trace: Callable[..., Any], request: Any, message: Message[str]
) -> BaseException | None:
    """Run the task, and give *message* any verdict. Return the error to report, if there is one."""
    try:
        _, info, _, _ = trace(request.id, request.args, request.kwargs, request.request_dict)
    except (Reject, SystemExit, MemoryError) as raised:
        return _after_unrecorded_failure(raised, request, message)
    except Exception as raised:
        # Celery could not record the outcome, as when the result backend is down.
        return _after_failure(raised, request, message)
    # A task that retries has sent its next message by now.
    if info is None or info.state in (states.RETRY, states.IGNORED):
        return None
    if info.state == states.REJECTED:
        return _after_unrecorded_failure(info.retval, request, message)
    error = _after_failure(info.retval, request, message)
    # Celery has logged an error that the task declares in `throws`, with no traceback.
    is_expected = isinstance(info.retval, tuple(request.task.throws))
    return None if is_expected and message.verdict is not None else error


def _after_failure(raised: BaseException, request: Any, message: Message[str]) -> BaseException:
    task = request.task
    error = without_arguments(raised, request)
    # Celery 5.7 has split this setting in two.
    acks_on_failure = getattr(task, "acks_on_failure", task.acks_on_failure_or_timeout)
    asks_to_return = task.acks_late and not acks_on_failure and not isinstance(raised, Reject)
    if not (asks_to_return or _kept_task_from_starting(raised)):
        what = str(error) if isinstance(error, TaskFailed) else describe_error(error)
        reason = f"the task {request.type}[{request.id:.100}] raised {what}"
        message._delivery.submit(GiveUp(reason=reason))
    return error


def _after_unrecorded_failure(
    raised: BaseException, request: Any, message: Message[str]
) -> BaseException | None:
    """Deal with an error that the tracer leaves to Celery's worker."""
    if isinstance(raised, Reject) and raised.requeue:  # type: ignore[attr-defined]
        message.retry(REQUEUE_DELAY)
        return None
    if _is_unsent_retry(raised):
        return without_arguments(raised, request)
    # A `SystemExit` in the result would end the program that asks for it.
    recorded = raised if isinstance(raised, Exception) else WorkerLostError("the task has exited")
    try:
        request.task.backend.mark_as_failure(
            request.id, recorded, request=request._context, store_result=request.store_errors
        )
    except Exception as backend_error:
        return _after_failure(backend_error, request, message)
    signals.task_failure.send(
        request.task,
        task_id=request.id,
        exception=recorded,
        args=request.args,
        kwargs=request.kwargs,
        traceback=raised.__traceback__,
        einfo=ExceptionInfo((type(raised), raised, raised.__traceback__)),
    )
    return _after_failure(raised, request, message)


def _is_unsent_retry(error: BaseException) -> bool:
    """Say whether *error* comes from a call of `retry` that could not reach SQS."""
    if not isinstance(error, Reject) or isinstance(error.__context__, EncodeError):
        return False
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is Task.retry.__code__ for frame, _ in frames)


def _kept_task_from_starting(error: BaseException | None) -> bool:
    """Say whether *error* began when the tracer could not store the state STARTED."""
    while error is not None:
        frames = itertools.islice(traceback.walk_tb(error.__traceback__), 2)
        match [(frame.f_code.co_name, frame.f_globals.get("__name__")) for frame, _ in frames]:
            case [("trace_task", "celery.app.trace"), ("store_result", "celery.backends.base")]:
                return True
        error = error.__context__
    return False

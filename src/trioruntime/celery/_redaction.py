"""Keeps a task's arguments out of logs, errors and the reasons of dead letters."""

import logging
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from celery.exceptions import MaxRetriesExceededError

WITHHELD = "<withheld, as it may quote an argument>"

# A text is searched for this much of the start of each argument. A shorter argument is not
# searched for, because it would turn up by chance.
MIN_QUOTE_LENGTH = 6
MAX_QUOTE_LENGTH = 32

# The `celery.worker.request.Request` that this thread is running.
current_request: ContextVar[Any] = ContextVar("current_request", default=None)


class TaskFailed(Exception):
    """Takes the place of a task's error, if that quotes an argument."""


def without_arguments(error: BaseException, request: Any) -> BaseException:
    """Return *error* or, if it quotes an argument of *request*, only its type and its frames."""
    # Celery writes all the arguments into a `MaxRetriesExceededError`.
    if not isinstance(error, MaxRetriesExceededError):
        text = "".join(traceback.format_exception(error, limit=0))
        if not _quotes_argument(text, request):
            return error
    return TaskFailed(f"{type(error).__name__}: {WITHHELD}").with_traceback(error.__traceback__)


def filter_trace_record(record: logging.LogRecord) -> bool:
    """Filter the lines that Celery's tracer logs for a task of ours."""
    request = current_request.get()
    # Celery passes one dict both as the arguments of the line and as its extra field.
    data = getattr(record, "data", None)
    if request is None or not isinstance(data, dict):
        return True
    if record.exc_info and data.get("id") == request.id:
        # The consumer logs the failure.
        return False
    for key in data.keys() & {"args", "kwargs", "return_value"}:
        # In a chain, one task's result is the next one's argument.
        data[key] = "<withheld>"
    for key in data.keys() & {"exc", "traceback"}:
        if _quotes_argument(str(data[key]), request):
            data[key] = WITHHELD
    return True


def _quotes_argument(text: str, request: Any) -> bool:
    for value in _leaves([request.args, request.kwargs]):
        start = (repr(value)[2:-1] if isinstance(value, bytes) else str(value))[:MAX_QUOTE_LENGTH]
        if len(start) >= MIN_QUOTE_LENGTH and (start in text or repr(start)[1:-1] in text):
            return True
    return False


def _leaves(root: object) -> Iterator[object]:
    # A task may have changed its arguments, and so they may contain themselves.
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if not isinstance(value, dict | list | tuple):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            pending.extend(value.values() if isinstance(value, dict) else value)
